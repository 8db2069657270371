"""`start_from`: a new run that goes on from another's checkpoint."""

import re
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Everything, Ids, Net, OneWeight, Rate, assert_same_run, crash, files, fit, sgd, trainer
from pytest import approx

from callbacks import BestCheckpoint, Lambda
from trainer import History, schedules

PARENT = {"batch_size": 4, "max_epochs": 3, "schedule": schedules.Cosine(0.1), "checkpoint_every": 4}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    path = tmp_path_factory.mktemp("parent")
    history = fit(module := Everything(), run_dir=path, keep_checkpoints=9, **PARENT)
    return path, module, history


@pytest.mark.parametrize("form", ["step", "folder"])
def test_a_branch_with_the_same_settings_is_the_same_run_and_only_reads_its_parent(parent, form):
    path, expected_module, expected = parent
    before = files(path)
    start = (path, 8) if form == "step" else path / "checkpoints/step-000000008"
    history = fit(module := Everything(), run_dir="branch", start_from=start, **PARENT | {"seed": None})
    assert_same_run(module, history, expected_module, expected)
    assert files(path) == before


def test_a_branch_needs_its_parent_no_more_once_it_has_begun():
    options = {"optimizer": sgd(), "batch_size": 1, "run_dir": "b", "start_from": "a", "schedule": 0.5, "max_steps": 9}
    fit(Rate(9), run_dir="a", optimizer=sgd(), batch_size=1, max_steps=3)
    crash(Rate(9), 4, **options)
    shutil.rmtree("a")
    history = fit(module := Rate(9), **options)
    assert (module.w, history.steps) == (3 + 6 * 0.5, [3, 9])
    assert {"step": 3, "setting": "trainer.schedule", "from": None, "to": 0.5} in History.load("b").settings["changes"]


def as_dataset(ids):
    return tf.data.Dataset.from_tensor_slices(ids).batch(1)


def as_generator(ids):
    return lambda: (np.array([each]) for each in ids)


@pytest.mark.parametrize("form", [np.array, as_dataset, as_generator])
def test_other_data_is_read_from_its_start(form):
    options = {"validate_every": 1, "shuffle": False, "batch_size": 1 if form is np.array else None}
    fit(Ids(form([0, 1, 2, 3])), run_dir="a", max_steps=2, **options)
    same = fit(Ids(form([0, 1, 2, 3])), run_dir="b", start_from="a", max_steps=5, **options)
    other = fit(Ids(form([10, 11, 12, 13])), run_dir="c", start_from="a", max_steps=5, **options)
    assert (same.history["id"], other.history["id"]) == ([0, 1, 2, 3, 0], [0, 1, 10, 11, 12])


def test_a_branch_from_the_best_of_a_stopped_run_keeps_a_best_of_its_own():
    def module():
        return Rate(1, np.zeros(1))

    def best():
        return BestCheckpoint("val_loss", mode="max")  # The loss is -w, so the first row is the best.

    stop = Lambda(on_validation=lambda run: run.step == 3 and run.stop())
    fit(module(), run_dir="a", optimizer=sgd(), max_epochs=9, callbacks=[best(), stop])
    fit(branch := module(), run_dir="b", start_from=("a", "best"), optimizer=sgd(2.0), max_epochs=3, callbacks=[best()])
    assert branch.w == 1 + 2 * 2
    trainer(run_dir="b").restore(restored := module(), "best")
    assert restored.w == 1 + 2


def test_the_optimizer_goes_on_unless_it_is_of_another_kind():
    fit(Rate(), run_dir="a", optimizer=sgd(momentum=0.5), max_steps=2)  # The velocity is 1, and then 1.5.
    fit(same := Rate(), run_dir="b", start_from="a", optimizer=sgd(momentum=0.5), max_steps=3)
    fit(other := Rate(), run_dir="c", start_from="a", optimizer=keras.optimizers.Adam(0.25), max_steps=3)
    assert (same.w, other.w) == (2.5 + 1.75, approx(2.5 + 0.25, rel=1e-4))


def test_a_branch_keeps_trainable_flags_only_with_the_hook_that_set_them():
    class Two(Rate):
        def build(self):
            return {"a": OneWeight(), "b": OneWeight()}

        def loss(self, batch, training):
            return -self.model["a"](batch) - self.model["b"](batch)

    def freeze(run):
        run.models["a"].trainable = run.step == 0

    def run(name, steps, parent, *callbacks):
        options = {"optimizer": sgd(), "compile": "eager", "log_every": None, "callbacks": callbacks}
        fit(module := Two(), run_dir=name, max_steps=steps, start_from=parent, **options)
        return [float(model.w) for model in module.model.values()]

    hook = Lambda(on_start=lambda run: setattr(run.models["a"], "trainable", True), on_step=freeze)
    assert run("parent", 2, None, hook) == [1, 2]
    assert run("same", 3, "parent", hook) == [1, 3]
    assert run("without", 3, "parent", Lambda(on_step=lambda run: None)) == [2, 3]
    assert run("without", 4, "parent") == [3, 4]


def test_what_cannot_be_a_branch_is_refused():
    fit(Rate(), run_dir="a", max_steps=2)
    before = files("a")
    for module, options, message in [
        (Rate(), {"start_from": "nowhere"}, "holds no checkpoint"),
        (Rate(), {"start_from": ("a", 7)}, "keeps the steps 2"),
        (Rate(), {"start_from": ("a", "best")}, "BestCheckpoint"),
        (Rate(), {"start_from": "a", "max_steps": 2}, "count from the parent's start"),
        (Net(), {"start_from": "a"}, "from another run: the model was"),
        (Rate(), {"run_dir": "a/checkpoints/step-000000002"}, "give its folder as start_from"),
        (Rate(), {"run_dir": "a/checkpoints"}, "give its folder as start_from"),
        (Rate(), {"run_dir": "a", "seed": 1}, "start_from='.*a'"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            fit(module, **{"run_dir": "b", "max_steps": 5} | options)
    assert files("a") == before


def test_a_fit_does_not_drop_the_weights_that_restore_chose():
    options = {"run_dir": "run", "optimizer": sgd(), "checkpoint_every": 2}
    fit(Rate(), max_steps=6, **options)
    trainer(run_dir="run").restore(module := Rate(), 4)
    with pytest.raises(ValueError, match=r"start_from=.*step-000000004"):
        fit(module, max_steps=8, **options)
    assert module.w == 4


def test_a_branch_names_its_parent_and_what_it_changes(capsys):
    fit(Rate(), run_dir="a", max_steps=1, clip_norm=5, compile="eager")
    fit(Rate(), run_dir="b", start_from="a", max_steps=2, compile="eager", progress=True)
    assert re.search(r"Branching from a\. These differ .*trainer\.clip_norm", capsys.readouterr().out)
