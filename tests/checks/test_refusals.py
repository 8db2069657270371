"""Warnings and refusals of the manual that need no more than a step to show."""

import itertools
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, Net, Rate, fit, regression, sgd, trainer

from callbacks import BestCheckpoint, ExportSavedModel, Lambda, LayerStats, Profiler
from trainer import Callback, History, Module, TrainerWarning, Weighted
from trainer.cli.command import main

QUICK = {"compile": "eager", "log_every": None}
CALLS = itertools.count()


def returning(make):
    class Returning(Rate):
        def loss(self, batch, training):
            return make(self.model(batch))

    return Returning()


def logging(name, value):
    return fit(Rate(), callbacks=[Lambda(on_validation=lambda run: run.log(name, value))], **QUICK)


def trained(**options):
    fit(module := Net(), run_dir="run", **QUICK | options)
    return module


def with_its_own_step():
    class Own(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    model = Own([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return Module.from_keras(model, regression())


def frozen():
    class Frozen(Rate):
        def build(self):
            return keras.Sequential([keras.Input(()), keras.layers.Identity()])

    return Frozen()


def groups_around_a_rate_of_0():
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(sgd(0.0), {".*bias": sgd(0.1)}))


REFUSALS = {
    "would replace a value that the Trainer reports": lambda: logging("loss", 1),
    "needs one number": lambda: logging("score", [1, 2]),
    "printable name": lambda: logging("step", 1),
    "only a scalar factor": lambda: fit(returning(lambda w: Weighted(w, 1.0) * tf.ones([2])), **QUICK),
    "not by another Weighted": lambda: Weighted(1, 1) * Weighted(1, 1),
    "drop tf.nn.compute_average_loss": lambda: fit(returning(lambda w: tf.nn.compute_average_loss(w)), devices=2),
    "no trainable weights": lambda: fit(frozen(), **QUICK),
    "no ratio to it": lambda: fit(Net(), optimizer=groups_around_a_rate_of_0, schedule=0.1, **QUICK),
    "LayerStats cannot be used here": lambda: fit(with_its_own_step(), callbacks=[LayerStats()]),
    "BestCheckpoint needs checkpoints": lambda: trained(callbacks=[BestCheckpoint("loss")], checkpoint_every=None),
    "name a module's method": lambda: trained(callbacks=[ExportSavedModel(call="serv")]),
    "first <= last": lambda: Profiler(3, 2),
    "There is no run in nowhere": lambda: History.load("nowhere"),
    "its variables cannot move": lambda: fit(trained(), precision="mixed_bfloat16"),
    "keeps no checkpoint under the name 'best'": lambda: trainer(run_dir="run").restore(trained(), "best"),
    "is no method of Net. Did you mean 'loss'": lambda: trainer().export(trained(), "served", call="los"),
    "must hold specs": lambda: trainer().export(trained(), "served", input_signature=[(None, 3)]),
    "runs Python code": lambda: trainer().export(
        trained(), "served", call=lambda x: tf.ensure_shape(tf.numpy_function(np.sin, [x], x.dtype), x.shape)
    ),
    "differs from the model's on the same batch": lambda: trainer().export(
        trained(), "served", call=lambda x: x + next(CALLS)
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refused(message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        REFUSALS[message]()
    assert not Path("served").exists()


def test_hooks_that_would_never_run_are_told():
    class Mistaken(Callback):
        def on_step(self, run): ...

        def on_batch_end(self, run): ...

    with pytest.warns(TrainerWarning) as caught:
        fit(Rate(), callbacks=[Mistaken()], **QUICK)
    told = " ".join(str(each.message) for each in caught)
    assert "on_step will not run while `every` is None" in told and "on_batch_end is not a hook" in told


def test_a_precision_for_a_module_that_is_built_is_told():
    with pytest.warns(TrainerWarning, match="has no effect on a module that was built in float32"):
        trainer(precision="mixed_bfloat16", **QUICK).evaluate(trained(), "train")


def test_columns_that_training_lacked_are_told():
    pd = pytest.importorskip("pandas")
    x, y = regression()
    fit(module := Net((pd.DataFrame(x, columns=list("abc")), y)), **QUICK)
    with pytest.warns(TrainerWarning, match=r"columns that training lacked, \['d'\]"):
        trainer(**QUICK).predict(module, pd.DataFrame(x, columns=list("abd")))


def test_runs_shows_the_others_beside_a_damaged_one_and_names_its_columns(capsys):
    for name in ("a", "b"):
        fit(Mean([1.0]), run_dir=f"runs/{name}", **QUICK)
    for file in ("runs/a/settings.json", *Path("runs/a/checkpoints").glob("step-*/*")):
        Path(file).write_text("{")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert (main(["runs"]), main(["runs", "--sort", "los"])) == (0, 2)
    told, printed = " ".join(str(each.message) for each in caught), capsys.readouterr()
    assert "is not valid JSON" in told and "The run in runs/a cannot be read" in told
    assert "runs/b" in printed.out and "Did you mean 'loss'?" in printed.err
