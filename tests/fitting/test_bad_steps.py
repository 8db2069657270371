"""Bad steps are skipped without a trace, or stop the run with their cause."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, Net, curves, fit, regression, sgd, trainer, weights
from pytest import approx

from trainer import Weighted

ONE_BY_ONE = {"batch_size": 1, "shuffle": False, "optimizer": sgd(0.25), "run_dir": "run"}


class Stateful(Net):
    def __init__(self, data):
        super().__init__(data, middle=lambda: [keras.layers.BatchNormalization()])

    def build(self):
        self.rmse = keras.metrics.RootMeanSquaredError()
        return super().build()

    def loss(self, batch, training):
        prediction = self.model(batch[0], training=training)
        self.rmse.update_state(batch[1], prediction)
        return (prediction - batch[1]) ** 2


@pytest.mark.parametrize(
    "options",
    [{"compile": "eager"}, {"compile": "xla"}, {"devices": 2}, {"accumulate": 2}, {"precision": "mixed_float16"}],
    ids=str,
)
def test_a_skipped_step_changes_nothing(options):
    x, y = regression(24)
    size = 4 // options.get("accumulate", 1)
    clean = np.delete(x, range(8, 16), 0), np.delete(y, range(8, 16), 0)
    x[[8, 15]] = np.inf
    options = {"batch_size": size, "shuffle": False, "max_bad_steps": 2, **options}
    history = fit(module := Stateful((x, y)), **options)
    expected = fit(spared := Stateful(clean), **options)
    assert (history.steps, history.history) == ([6], expected.history)
    assert (weights(module) == weights(spared)).all()
    skipped = [curves(f"{each.run_dir}/train")["skipped_steps"][-1][1] for each in (history, expected)]
    assert skipped[0] == skipped[1] + 2


@pytest.mark.parametrize("as_dataset", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_run_stops_before_the_bad_step_and_goes_on_once_more_are_allowed(accumulate, as_dataset):
    y = np.repeat(np.float32([1] * 20 + [np.inf] * 2 + [1, np.inf, 5]), accumulate)
    options = ONE_BY_ONE | {"accumulate": accumulate, "batch_size": None if as_dataset else 1}

    def module():
        return Mean(tf.data.Dataset.from_tensor_slices(y).batch(1) if as_dataset else y)

    for allowed, step in ((0, 21), (1, 22)):
        with pytest.raises(FloatingPointError, match=f"loss is inf at step {step} "):
            fit(module(), max_bad_steps=allowed, **options)
        assert max(os.listdir("run/checkpoints")) == f"step-{step - 1:09d}"
    history = fit(resumed := module(), max_bad_steps=2, **options)
    assert (history.steps, resumed.w) == ([25], approx(3))
    assert curves("run/train")["skipped_steps"] == [(25, 3)]


@pytest.mark.parametrize("options", [{}, {"compile": "xla"}, {"devices": 2}], ids=str)
def test_a_spike_is_bad_once_the_usual_norm_is_known(options):
    class Slope(Mean):
        def loss(self, batch, training):
            return -batch * self.model(batch)

    y = np.float32([1, 50, *[1] * 28, 50, 4, 1])  # The first 50 comes too early to be told.
    options = ONE_BY_ONE | {"optimizer": sgd(), "spike_factor": 5, **options}
    with pytest.raises(FloatingPointError, match=r"norm is 50, over spike_factor times the usual 1.14, at step 31"):
        fit(Slope(y), **options)
    fit(module := Slope(y), max_bad_steps=1, **options)
    assert module.w == y.sum() - 50


def poisoned(rows, value=np.inf):
    x, y = regression(40)
    x[rows, 1] = value
    return np.abs(x) if value == np.inf else np.where(x == value, x, np.abs(x)), y


class Labelled(Net):
    def loss(self, batch, training):
        x, labels = batch
        logits = tf.tile(self.model(x), [1, 2])
        return Weighted(keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True), labels >= 0)


class Rooted(Net):
    def loss(self, batch, training):
        return tf.sqrt(batch[0][:, 1:2] * self.model(batch[0]) ** 2)


class Logged(Net):
    def build(self):
        return keras.Sequential(
            [keras.Input((3,)), keras.layers.Lambda(tf.math.log, name="log"), keras.layers.Dense(1)]
        )


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (Net(poisoned([7, 33])), {}, r"input batch\[0\] is not finite, in rows 7, 33 of data\('train'\)"),
        (Net(poisoned([33])), {"accumulate": 4, "batch_size": 10, "devices": 2}, r"in row 33 of data\('train'\)"),
        (Logged(poisoned([21], -1.0)), {}, r"first layer whose output is not is log, in row 21 of"),
        (Rooted(poisoned([21], 0.0)), {}, r"loss is finite, but its gradient is not, in row 21 of.*root"),
        (Labelled((regression(40)[0], -100 * np.eye(40, dtype=int)[9])), {"compile": "xla"}, "-100.*row 9 .*masked"),
    ],
)
def test_the_rows_and_the_cause_are_named(module, options, message):
    with pytest.raises(FloatingPointError, match=message) as caught:
        fit(module, **{"run_dir": "run", "batch_size": 40, **options})
    assert "Lower the rate" not in str(caught.value)
    with np.load("run/diverged/step-1.npz") as batch:
        assert sorted(batch["rows"]) == list(range(40))
        np.testing.assert_array_equal(batch["batch/0"], module.data("train")[0][batch["rows"]])


def test_a_lower_rate_is_advised_where_the_weights_have_blown_up():
    with pytest.raises(FloatingPointError, match=r"Lower the rate.*a new run_dir(?!.*max_bad_steps)"):
        fit(Mean([1.0, 2.0]), optimizer=sgd(10.0), max_steps=99, run_dir="run")
    trainer(run_dir="run").restore(module := Mean())
    assert 1e6 < abs(module.w) < np.inf


@pytest.mark.parametrize("options", [{"compile": "xla"}, {"devices": 3}, {"accumulate": 2, "batch_size": 3}], ids=str)
def test_under_float16_no_step_is_lost_to_an_overflow(options):
    class Far(Mean):
        def build(self):
            self.rows = keras.metrics.Sum()
            dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
            return keras.Sequential([keras.Input((1,)), dense])

        def loss(self, batch, training):
            self.rows.update_state(batch)
            return (tf.cast(self.model(batch), tf.float32) - 500) ** 2

    history = fit(module := Far(np.ones((6, 1))), precision="mixed_float16", optimizer=sgd(0.1), max_steps=6, **options)
    assert weights(module) == approx(500 * (1 - 0.8**6), 2e-3)
    assert history.history["loss"] == approx((500 * 0.8 ** np.arange(6)) ** 2, 1e-2)
    assert history.history["rows"] == [6] * 6


def test_a_gradient_that_is_not_finite_at_any_scale_makes_a_bad_step_and_leaves_the_scale():
    class Root(Mean):
        def loss(self, batch, training):
            return tf.sqrt(batch * self.model(batch))

    optimizer = keras.optimizers.LossScaleOptimizer(sgd(0.5), initial_scale=8.0)
    fit(module := Root([0.0, 4.0], start=1.0), **ONE_BY_ONE | {"optimizer": optimizer, "max_bad_steps": 1})
    logged = curves("run/train")
    assert (module.w, logged["skipped_steps"], logged["loss_scale"]) == (approx(0.5), [(2, 1)], [(2, 8)])
