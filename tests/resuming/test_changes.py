"""A run that goes on with something changed, and what it keeps of the way that it was."""

import random
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Ids, Mean, Net, Rate, assert_same_run, crash, files, fit, regression, sgd, trainer
from pytest import approx

from callbacks import BestCheckpoint, EarlyStopping, Lambda, ReduceOnPlateau
from trainer import Callback, History, TrainerWarning, schedules


def test_half_the_batch_and_twice_the_accumulation_is_the_same_run():
    options = {"max_epochs": 3, "schedule": schedules.Cosine(0.1), "checkpoint_every": 4}
    expected = fit(unbroken := Net(), batch_size=8, **options)
    crash(Net(), 5, run_dir="run", batch_size=8, **options)
    history = fit(resumed := Net(), run_dir="run", batch_size=4, accumulate=2, **options)
    assert_same_run(resumed, history, unbroken, expected, 1e-5)
    changes = [change for change in History.load("run").settings["changes"] if change["setting"] != "trainer.callbacks"]
    assert changes == [
        {"step": 4, "setting": "trainer.batch_size", "from": 8, "to": 4},
        {"step": 4, "setting": "trainer.accumulate", "from": 1, "to": 2},
    ]


def test_a_schedule_still_ends_with_the_run_after_its_steps_have_grown():
    options = {"run_dir": "run", "max_epochs": 3, "shuffle": False, "validate_every": 1, "checkpoint_every": 1}
    options["schedule"] = schedules.Linear(1.0)
    crash(Ids(np.arange(8)), 11, batch_size=1, **options)
    with pytest.warns(TrainerWarning, match="examples in a step was 1 and is now 2"):
        crash(Ids(np.arange(8)), 14, batch_size=2, **options)
    history = fit(Ids(np.arange(8)), batch_size=2, **options)
    assert history.history["id"][10:] == [2.5, 4.5, 6.5, 0.5, 2.5, 4.5, 6.5]
    assert history.history["learning_rate"][10:] == approx([1 - step / 17 for step in range(10, 17)])


def test_a_cut_rate_goes_and_comes_back_with_its_callback():
    def last_rate(steps, *callbacks):
        history = fit(Rate(), run_dir="run", schedule=0.02, max_steps=steps, callbacks=callbacks)
        return history.history["learning_rate"][-1]

    def plateau():
        return ReduceOnPlateau("loss", patience=1, factor=0.1, min_delta=99)

    assert last_rate(3, plateau()) == approx(0.002)
    with pytest.warns(TrainerWarning, match="ReduceOnPlateau-0, which this run lacks"):
        assert last_rate(4) == 0.02
    assert last_rate(5) == 0.02
    assert last_rate(6, plateau()) == approx(0.0002)


class Drawing(Callback):
    every = 2

    def __init__(self):
        self.drawn = []

    def on_step(self, run):
        self.drawn += [
            np.random.random(),
            random.random(),
            float(tf.random.uniform([])),
            float(keras.random.normal([])),
        ]

    def get_state(self):
        return {"drawn": self.drawn}

    def set_state(self, state):
        self.drawn = state["drawn"]


def test_a_hook_draws_the_same_numbers_after_a_resume():
    other = Lambda(on_step=lambda run: np.random.random())
    fit(Rate(), max_steps=8, callbacks=[other, unbroken := Drawing()])
    fit(Rate(), run_dir="run", max_steps=5, callbacks=[Drawing()])
    fit(Rate(), run_dir="run", max_steps=8, callbacks=[resumed := Drawing()])
    assert resumed.drawn == unbroken.drawn
    assert len(set(resumed.drawn)) == 16


def overshooting():
    """At the rate 0.125, w goes 1, 1.75, 2.3125, ... towards 4. Validation is best at the first row."""
    return Mean(np.full(1, 4.0), np.ones(1))


def test_a_run_has_one_final_model_and_still_goes_on_from_its_last_weights():
    options = {"run_dir": "run", "optimizer": sgd(0.125)}
    stopping = EarlyStopping(patience=9, restore_best_weights=True)
    fit(module := overshooting(), max_epochs=2, callbacks=[stopping], **options)
    assert (module.w, trainer(run_dir="run").evaluate(overshooting())["loss"]) == (1, 0)
    before = files("run")
    for callbacks in ([stopping], []):
        with pytest.warns(TrainerWarning):
            fit(opened := overshooting(), max_epochs=2, callbacks=callbacks, **options)
        assert opened.w == 1
    assert files("run") == before
    history = fit(overshooting(), max_epochs=3, callbacks=[stopping], **options)
    assert history.history["val_loss"] == [0, 0.75**2, 1.3125**2]


def test_the_best_checkpoint_has_the_weights_that_scored():
    spoil = Lambda(on_epoch_end=lambda run: run.module.model.w.assign_add(10.0))
    fit(overshooting(), run_dir="run", optimizer=sgd(0.125), max_epochs=2, callbacks=[BestCheckpoint(), spoil])
    trainer(run_dir="run").restore(best := overshooting(), "best")
    assert best.w == 1


def test_a_finished_run_gives_the_settings_that_made_its_rows():
    fit(Rate(), run_dir="run", schedule=0.5)
    with pytest.warns(TrainerWarning, match="already finished"):
        assert fit(Rate(), run_dir="run", schedule=0.1).settings["trainer"]["schedule"] == 0.5


class Scaled(Net):
    def __init__(self, factor=1.0, table=range(100)):
        super().__init__(val=regression)
        self.factor, self.table = factor, list(table)


def test_every_verb_tells_of_a_module_that_differs_from_its_checkpoint():
    fit(Scaled(), run_dir="run")
    reader, x = trainer(run_dir="run"), regression()[0]
    for verb in (reader.evaluate, reader.restore, lambda module: reader.predict(module, x)):
        with pytest.raises(TrainerWarning, match=r"factor was 1\.0 and is now 2\.0"):
            verb(Scaled(2.0))
    with pytest.raises(TrainerWarning, match="module's table"):
        fit(Scaled(table=range(1, 101)), run_dir="run", max_epochs=2)


def test_a_disk_without_room_for_the_kept_checkpoints_is_told_before_the_first_step():
    class Large(Rate):
        def build(self):
            self.ballast = tf.Variable(tf.zeros([250_000]), trainable=False)
            return super().build()

    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=2.5e6)):
        with pytest.raises(OSError, match="up to 4 at a time"):
            fit(module := Large(), max_steps=9, checkpoint_every=1)
        assert module.w == 0
        with pytest.raises(TrainerWarning, match="lower keep_checkpoints"):
            fit(Large(), max_steps=9)
        assert fit(Large(), max_steps=3, checkpoint_every=1, keep_checkpoints=1).steps == [1, 2, 3]
