"""Whatever raises, the last whole state is saved, and the run goes on from it as if nothing had happened."""

import contextlib
import os
import signal
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Crash, Mean, Rate, curves, fit, sgd
from pytest import approx

from callbacks import CSVLog, Lambda
from trainer import Callback, TrainerWarning


class Counting(Mean):
    """Has a metric and a counter, which a step that is half done would move."""

    def build(self):
        self.total, self.batches = keras.metrics.Sum(), tf.Variable(0.0, trainable=False)
        return super().build()

    def loss(self, batch, training):
        self.total.update_state(batch)
        self.batches.assign_add(1.0)
        return super().loss(batch, training)


class Meddling(Callback):
    """Changes its own state, the rate and a weight in each hook, and only then may raise."""

    every = 5

    def __init__(self, failing):
        self.failing, self.calls = failing, []

    def act(self, hook, run):
        self.calls.append([hook, run.step])
        run.rate_scale *= 0.9
        run.module.model.w.assign_add(1.0)
        if hook == self.failing and run.step == 10:
            raise Crash

    def on_step(self, run):
        self.act("on_step", run)

    def on_validation(self, run):
        run.log("extra", len(self.calls))
        self.act("on_validation", run)

    def on_epoch_end(self, run):
        self.act("on_epoch_end", run)

    def on_log(self, run, step, values):
        if self.failing == "on_log" and step == 10:
            raise Crash

    def get_state(self):
        return {"calls": self.calls}

    def set_state(self, state):
        self.calls = state["calls"]


def run(directory, failing=None):
    def generated(split, rows, fails_at):
        def numbers():
            passes.append(split)
            for row in range(rows):
                if failing == split and (passes.count(split), row) == fails_at:
                    raise Crash
                yield [row]

        return lambda: tf.data.Dataset.from_generator(numbers, output_signature=tf.TensorSpec([1]))

    def schedule(step):
        if failing == "schedule" and step == 12:
            raise Crash
        return 0.1

    passes, meddling = [], Meddling(failing)
    module = Counting(generated("train", 10, (3, 5)), generated("val", 3, (2, 2)))
    options = {"accumulate": 2, "max_epochs": 3, "log_every": 2, "optimizer": sgd(momentum=0.5), "schedule": schedule}
    history = fit(module, run_dir=directory, callbacks=[CSVLog(), meddling], **options)
    with open(f"{directory}/history.csv") as file:
        logs = [
            file.read(),
            curves(f"{directory}/val"),
            *(curves(f"{directory}/train")[tag] for tag in ("loss", "extra")),
        ]
    return module.w, module.batches.numpy(), history.history, meddling.calls, logs


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.parametrize(
    ("failing", "note"),
    [
        ("train", r"after step 12, while training on data\('train'\).*step-000000012"),
        ("val", r"after step 10, while validating on data\('val'\).*step-000000010"),
        ("schedule", r"for step 12.*\n.*after step 1[012].*step-00000001[012]"),
        *[(hook, f"after step 10, in a callback's {hook}") for hook in ("on_step", "on_validation", "on_epoch_end")],
        ("on_log", "after step 10, in a callback's on_log"),
    ],
)
def test_an_error_saves_a_state_that_resumes_exactly(failing, note, unbroken):
    with pytest.raises(Crash, match=note):
        run("run", failing)
    assert run("run") == unbroken


def test_an_error_inside_a_step_saves_an_earlier_state_that_is_whole():
    class Asserting(Counting):
        def loss(self, batch, training):
            losses = super().loss(batch, training)
            tf.debugging.assert_less(batch, 5.0)
            return losses

    options = {"run_dir": "run", "batch_size": 1, "shuffle": False}
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"last good checkpoint is .*step-00000000[1-5]"):
        fit(Asserting(np.arange(9.0)), **options)
    fit(module := Counting(np.arange(9.0)), **options)
    assert module.batches.numpy() == 9


@contextlib.contextmanager
def handled(number):
    heard = []
    previous = signal.signal(number, lambda *_: heard.append(number))
    try:
        yield heard
    finally:
        signal.signal(number, previous)


def test_sighup_saves_and_closes_before_it_takes_effect():
    closed = []
    hang_up = Lambda(on_step=lambda run: signal.raise_signal(signal.SIGHUP), every=3)
    with handled(signal.SIGHUP) as heard, pytest.raises(SystemExit, match="129"):
        close = Lambda(on_close=lambda run, error: closed.append((error, list(heard))))
        fit(Rate(9), run_dir="run", batch_size=1, callbacks=[hang_up, close])
    assert (heard, closed, os.listdir("run/checkpoints")) == ([signal.SIGHUP], [(None, [])], ["step-000000003"])


def test_a_stalled_input_does_not_make_the_run_deaf(monkeypatch):
    monkeypatch.setattr("trainer.fitting.signals._PATIENCE", 0.1)
    monkeypatch.setattr("trainer.backend.seeds._STUCK_SECONDS", 1.0)
    released = threading.Event()

    def numbers():
        yield from ([1.0] for _ in range(5))
        released.wait(300)

    press = Lambda(on_step=lambda run: threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGTERM]).start(), every=3)
    dataset = tf.data.Dataset.from_generator(numbers, output_signature=tf.TensorSpec([1]))
    try:
        with handled(signal.SIGTERM) as heard, pytest.raises(SystemExit, match="143"):
            fit(module := Rate(dataset), run_dir="run", optimizer=sgd(), callbacks=[press])
    finally:
        released.set()
    assert heard and os.listdir("run/checkpoints") == [f"step-{int(module.w):09d}"]


def test_on_close_follows_on_start_whatever_happens():
    closed = []

    def fail(*arguments):
        raise Crash

    def noting(name, **hooks):
        return Lambda(on_close=lambda run, error: closed.append((name, type(error))), **hooks)

    with pytest.raises(Crash, match="on_close then raised ZeroDivisionError"):
        fit(Rate(), callbacks=[Lambda(on_close=lambda *_: 1 / 0), noting("a"), noting("b", on_start=fail), noting("c")])
    assert closed == [("a", Crash), ("b", Crash)]


def test_endless_data_that_would_never_save_is_told():
    with pytest.raises(TrainerWarning, match="no epoch ends to save at"):
        fit(Rate(tf.data.Dataset.counter().batch(1)), max_steps=3, checkpoint_every="1 epoch")


def test_a_warm_start_from_steps_that_were_never_saved_is_told():
    options = {"run_dir": "run", "checkpoint_every": None, "log_every": None, "optimizer": sgd()}
    fit(module := Rate(), **options)
    with pytest.raises(TrainerWarning, match="that no checkpoint holds"):
        fit(module, **options)
    assert module.w == approx(1)
