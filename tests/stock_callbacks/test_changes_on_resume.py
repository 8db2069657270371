"""A run that goes on with other callbacks loses no best result, and has one final model."""

import csv
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Rate, crash, fit, sgd, trainer, weights
from pytest import approx

from callbacks import BestCheckpoint, BestModel, CSVLog, EarlyStopping, Histograms, Lambda, ReduceOnPlateau
from trainer import TrainerWarning

pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint has state for the callback")
OPTIONS = {"run_dir": "run", "optimizer": sgd(), "checkpoint_every": 1, "keep_checkpoints": 1}


class Scored(Rate):
    """w counts the steps. Validation after step n gives the n-th loss and the n-th error."""

    def __init__(self):
        super().__init__(1, [0.0])

    def build(self):
        return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])

    def loss(self, batch, training):
        w = self.model(tf.ones([1, 1]))
        step = tf.cast(w, "int32")
        loss, error = tf.gather([0.0, 5, 1, 2, 3, 4, 3, 3], step), tf.gather([0.0, 9, 5, 8, 6, 4, 7, 7], step)
        return {"loss": -w if training else loss, "error": error}


def best_steps(run_dir="run"):
    """Of best.keras and of the checkpoint named "best"."""
    trainer(run_dir=run_dir).restore(module := Scored(), "best")
    return keras.saving.load_model(f"{run_dir}/best.keras").get_weights()[0].item(), weights(module).item()


def keepers(monitor):
    return [BestModel(monitor), BestCheckpoint(monitor)]


def test_the_best_by_an_earlier_monitor_is_kept_and_competes():
    fit(Scored(), callbacks=keepers("val_loss"), max_steps=3, **OPTIONS)
    fit(Scored(), callbacks=keepers("val_error"), max_steps=4, **OPTIONS)
    assert best_steps() == (2, 2)  # Step 4 is the first by the new monitor, and worse by it than step 2.
    fit(Scored(), callbacks=keepers("val_error"), max_steps=6, **OPTIONS)
    assert best_steps() == (5, 5)
    assert keras.saving.load_model("run/best-step-2.keras").get_weights()[0] == 2
    fit(Scored(), callbacks=keepers("val_loss"), max_steps=7, **OPTIONS)
    assert best_steps() == (2, 2)
    assert {"step-000000002", "step-000000005"} <= set(os.listdir("run/checkpoints"))


def test_a_kill_just_after_a_change_of_monitor_loses_no_best():
    options = OPTIONS | {"checkpoint_every": 100}
    fit(Scored(), callbacks=[BestModel()], max_steps=3, **options)
    crash(Scored(), 6, [BestModel("val_error")], max_steps=7, **options)
    fit(Scored(), callbacks=[BestModel("val_error")], max_steps=7, **options)
    assert [keras.saving.load_model(f"run/{name}.keras").get_weights()[0] for name in ("best-step-2", "best")] == [2, 5]


@pytest.mark.parametrize("between", [[], [BestModel(name="other"), BestCheckpoint(name="other")]])
def test_the_best_outlives_a_resume_without_its_callback(between):
    for steps, callbacks in [(3, keepers("val_loss")), (4, between), (6, keepers("val_loss"))]:
        fit(Scored(), callbacks=callbacks, max_steps=steps, **OPTIONS)
    assert best_steps() == (2, 2)


def test_a_branch_keeps_a_best_of_its_own():
    fit(Scored(), callbacks=keepers("val_loss"), max_steps=4, **OPTIONS)
    fit(Scored(), callbacks=keepers("val_loss"), max_steps=7, start_from="run", **OPTIONS | {"run_dir": "branch"})
    assert (best_steps(), best_steps("branch")) == ((2, 2), (6, 6))


def test_every_verb_gets_the_weights_that_fit_left():
    run = trainer(callbacks=[EarlyStopping(patience=2, restore_best_weights=True)], max_steps=7, **OPTIONS)
    run.fit(Scored())
    assert run.evaluate(Scored())["loss"] == 1
    assert run.predict(Scored(), [[1.0]]) == 2
    assert tf.saved_model.load(*run.export(Scored(), "out")).serve([[1.0]]) == 2
    for checkpoint, w in [(None, 2), (4, 4)]:
        run.restore(module := Scored(), checkpoint)
        assert weights(module) == w


def test_a_cut_of_the_rate_goes_with_its_callback():
    cut = fit(Scored(), callbacks=[ReduceOnPlateau("val_error", 1, mode="max")], max_steps=3, **OPTIONS)
    assert cut.history["learning_rate"] == approx([1, 1, 0.1])
    with pytest.warns(TrainerWarning):
        plain = fit(Scored(), max_steps=4, schedule=0.02, **OPTIONS)
    assert plain.history["learning_rate"][-1] == approx(0.02)


def test_no_group_of_weights_goes_under_the_floor():
    class Two(Rate):
        def build(self):
            layers = keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")
            return keras.Sequential(layers)

        def loss(self, batch, training):
            return {"loss": -self.model(tf.ones([1, 1])), "error": 0.0}

    def groups():
        return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(sgd(1.0), {".*bias": sgd(0.1)}))

    seen = [np.zeros(2)]
    watch = Lambda(on_step=lambda run: seen.append(weights(run.module)))
    fit(Two(), optimizer=groups, callbacks=[ReduceOnPlateau("error", 1, min_rate=0.01), watch], max_epochs=5)
    kernel_rates, bias_rates = np.diff(seen, axis=0).T
    assert kernel_rates == approx([1, 1, 0.1, 0.01, 0.01], rel=1e-3)
    assert bias_rates == approx([0.1, 0.1, 0.01, 0.01, 0.01], rel=1e-3)


def test_a_name_is_no_formula_in_the_csv():
    fit(Rate(), run_dir="run", callbacks=[Lambda(on_validation=lambda run: run.log("=1+1", -3)), CSVLog()])
    with open("run/history.csv") as file:
        assert next(csv.DictReader(file))["'=1+1"] == "-3.0"


@pytest.mark.parametrize(
    ("kind", "name", "hint"),
    [
        (ReduceOnPlateau, "min_lr", "Here that is min_rate"),
        (BestModel, "filepath", "Give name="),
        (CSVLog, "filename", "Here that is path"),
        (BestCheckpoint, "save_top_k", "Here that is keep"),
        (Histograms, "histogram_freq", "Here that is every"),
        (Lambda, "on_train_end", "Here that is on_end"),
        (EarlyStopping, "verbose", "progress="),
        (EarlyStopping, "patiense", "Did you mean 'patience'"),
        (EarlyStopping, "baseline", "Keras's own callbacks"),
    ],
)
def test_kerass_names_get_an_error_that_names_ours(kind, name, hint):
    with pytest.raises(TypeError, match=hint):
        kind(**{name: 1})
