"""What a run shows of itself: its time and memory, matrices, and whether it can learn a few batches."""

import functools
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Ids, Mean, Rate, curves, events, fit, sgd
from pytest import approx

from callbacks import Lambda
from trainer import History, TrainerWarning, Weighted
from trainer.fitting.timing import PARTS, Stopwatch
from trainer.traced.blocks import Blocks

HOUR = 3600


@pytest.fixture
def waste(monkeypatch):
    """Moves the clock on by an hour, so that no test depends on the machine's speed."""
    real, wasted = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real() + HOUR * len(wasted))
    return lambda *_: wasted.append(None)


class Slow(keras.utils.PyDataset):
    def __init__(self, waste):
        super().__init__()
        self.waste = waste

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index > 5:
            time.sleep(0.2)  # So that the steps are waiting by now.
            self.waste()
        return np.zeros(1)


@pytest.mark.parametrize(
    ("part", "advice"),
    [("input", "wait for input"), ("validation", "Raise validate_every"), ("hooks", "above all Lambda.on_step")],
)
def test_the_closing_line_names_the_part_that_takes_most_of_the_time(part, advice, waste, capsys):
    module = Rate(Slow(waste)) if part == "input" else Rate(3, Slow(waste) if part == "validation" else None)
    callbacks = [Lambda(on_step=waste)] if part == "hooks" else []
    history = fit(module, run_dir="run", progress=True, checkpoint_every=999, callbacks=callbacks)
    assert list(history.timing) == ["total", *PARTS]
    assert history.timing[part] > 0.6 * history.timing["total"] > 0.6 * HOUR
    assert capsys.readouterr().out.count(advice) == 1
    assert (curves("run/train")["input_wait"][-1][1] > 0.9) == (part == "input")


def test_time_is_summed_over_restarts_and_is_no_part_of_the_rows(waste, capsys):
    for steps in (2, 3):
        history = fit(Rate(), run_dir="run", max_steps=steps, callbacks=[Lambda(on_step=waste)])
    assert history.timing["hooks"] // HOUR == History.load("run").timing["hooks"] // HOUR == 3
    assert list(history.history) == ["loss", "learning_rate"]


def test_compiling_is_blamed_on_new_shapes_only_where_there_are_many(waste, capsys, monkeypatch):
    run = Blocks.function
    monkeypatch.setattr(Blocks, "function", lambda *arguments: functools.partial(slowly, run(*arguments)))

    def slowly(function, *arguments):
        waste()
        return function(*arguments)

    widths = tf.data.Dataset.range(1, 7).map(lambda width: tf.zeros([1, width]))
    with pytest.warns(TrainerWarning, match="each new shape"):
        fit(Rate(widths), compile="xla", progress=True)
    assert "Pad the batches to a few fixed lengths" in capsys.readouterr().out
    fit(Mean(np.zeros(3), np.zeros(3)), batch_size=2, progress=True)
    assert "Pad the batches" not in capsys.readouterr().out


def test_a_straggler_is_named():
    quick = dict.fromkeys(PARTS, 0.0) | {"steps": 99.0, "input": 1.0}
    slow = quick | {"steps": 10.0, "input": 90.0}
    assert "wait for worker 1" in Stopwatch().closing_line({"worker 0": quick, "worker 1": slow, "worker 2": quick})
    assert "wait for worker" not in Stopwatch().closing_line({"worker 0": slow, "worker 1": slow})


def test_tokens_are_counted_without_padding_and_memory_is_logged():
    class Tokens(Mean):
        def loss(self, batch, training):
            return Weighted(self.model(batch) ** 2, batch != 0)

    fit(Tokens(np.array([[1, 2, 3, 0], [1, 2, 0, 0]])), run_dir="tokens", max_epochs=3)
    fit(Rate(), run_dir="rows")
    last = {tag: points[-1][1] for tag, points in curves("tokens/train").items()}
    assert last["tokens_per_second"] / last["examples_per_second"] == approx(2.5)
    assert 1e8 < last["memory"] < 1e12
    assert "tokens_per_second" not in curves("rows/train")


@pytest.mark.parametrize("form", ["arrays", "dataset"])
def test_overfit_batches_trains_and_validates_on_the_same_ones_also_after_a_resume(form):
    def module():
        train = np.arange(50) if form == "arrays" else lambda: tf.data.Dataset.range(50).shuffle(50).batch(2)
        return Ids(train, np.full(4, -1))

    options = {"run_dir": "run", "overfit_batches": 2, "batch_size": 2 if form == "arrays" else None}
    fit(module(), max_epochs=2, **options)
    history = fit(module(), max_epochs=3, **options)
    assert history.steps == [2, 4, 6]
    assert len({*history.history["id"], *history.history["val_id"]}) == 1
    assert form == "dataset" or history.history["id"][0] == 1.5


def test_overfit_batches_tells_of_data_that_cannot_be_read_twice():
    with pytest.warns(TrainerWarning, match="other batches when it was read again"):
        fit(Ids(np.float32([row]) for row in range(50)), overfit_batches=2)


def test_endless_data_is_validated_every_thousand_steps():
    history = fit(Rate(tf.data.Dataset.range(1).repeat().batch(1), np.zeros(1)), max_steps=2100)
    assert history.steps == [1000, 2000, 2100]


def test_a_value_logged_in_on_log_lands_at_that_points_step():
    double = Lambda(on_log=lambda run, step, values: "loss" in values and run.log("double", 2 * step))
    fit(Rate(40), run_dir="run", batch_size=1, log_every=5, callbacks=[double])
    assert curves("run/train")["double"] == [(step, 2 * step) for step in range(5, 41, 5)]


class Confusion(keras.Metric):
    def __init__(self):
        super().__init__()
        self.counts = self.add_variable((2, 2), "zeros")

    def update_state(self, labels, guesses):
        self.counts.assign_add(tf.matmul(tf.one_hot(labels, 2), tf.one_hot(guesses, 2), transpose_a=True))

    def result(self):
        return tf.convert_to_tensor(self.counts)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_matrix_is_a_picture_and_can_be_read_in_on_validation(devices):
    class Guessing(Rate):
        def build(self):
            self.confusion = Confusion()
            return super().build()

        def loss(self, batch, training):
            self.confusion.update_state(batch[:, 0], batch[:, 1])
            return super().loss(batch, training)

    def read(run):
        seen.append({name: matrix.tolist() for name, matrix in run.matrices.items()})
        assert run.module.confusion.result().numpy().tolist() == seen[-1]["val_confusion"]

    seen, module = [], Guessing(np.array([[0, 0], [0, 1], [0, 1]]), np.array([[1, 0], [1, 1]]))
    options = {"run_dir": "run", "max_epochs": 2, "devices": devices, "optimizer": sgd()}
    history = fit(module, callbacks=[Lambda(on_validation=read)], **options)
    assert seen == 2 * [{"confusion": [[1, 2], [0, 0]], "val_confusion": [[0, 0], [1, 1]]}]
    assert list(history.history) == ["loss", "val_loss", "learning_rate"]
    values = [(event.step, value) for event in events("run/val") for value in event.summary.value]
    assert [step for step, value in values if value.metadata.plugin_data.plugin_name == "images"] == [1, 2]


def test_running_out_of_memory_saves_and_says_how_the_same_run_goes_on():
    class Hungry(Rate):
        def loss(self, batch, training):
            too_much = (tf.size(batch) > 2) & (tf.reduce_max(batch) > 11)
            ballast = tf.ones(tf.where(too_much, [2**26, 2**26], [1, 1]))
            return super().loss(batch, training) + 0 * tf.math.cumsum(ballast)[-1, -1]

    options = {"run_dir": "run", "shuffle": False, "optimizer": sgd()}
    advice = r"last good checkpoint is .*weights 4 B, optimizer slots.*batch_size=2 and accumulate=2"
    with pytest.raises(MemoryError, match=advice) as caught:
        fit(Hungry(np.arange(16)), batch_size=4, **options)
    assert isinstance(caught.value, tf.errors.ResourceExhaustedError)
    history = fit(module := Hungry(np.arange(16)), batch_size=2, accumulate=2, **options)
    assert (module.w, history.steps) == (4, [4])
