"""`predict` on a split gives the model what `loss` gives it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, OneWeight, fit, sgd, trainer

from trainer import TrainerWarning

X = np.arange(5, dtype="float32")[:, None]


def predict(prepare, test):
    class Identity(Mean):
        def build(self):
            return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])

        def loss(self, batch, training):
            x, _ = batch
            return self.model(prepare(x))

    module = Identity((X, X))
    module.splits["test"] = test
    fit(module, optimizer=sgd(0.0), compile="eager", log_every=None, checkpoint_every=None)
    return trainer().predict(module, "test")


@pytest.mark.parametrize(
    ("prepare", "test", "expected"),
    [
        (lambda x: x / 4, (X, X), X / 4),
        (lambda x: x / 4, X, X / 4),
        (lambda x: tf.cast(x, tf.float64), X, X),
        (lambda x: x + tf.random.normal(tf.shape(x)), (X, X), X),
        (lambda x: tf.clip_by_value(x + keras.random.normal(tf.shape(x)), 0, 4), X, X),
        (lambda x: tf.where(tf.random.uniform(tf.shape(x)) < 0.3, -1.0, x), X.repeat(6, 0), X.repeat(6, 0)),
        (lambda x: tf.concat([x, -x], 0), (X, X), X),
    ],
    ids=["scaled", "no targets", "only a cast", "noise", "clipped noise", "a mask", "two views"],
)
def test_the_inputs_are_prepared_as_in_loss_unless_that_adds_noise_or_rows(prepare, test, expected):
    np.testing.assert_allclose(predict(prepare, test), expected)


@pytest.mark.parametrize(
    ("prepare", "test"),
    [
        (lambda x: x / 4 + tf.random.normal(tf.shape(x)), (X, X)),
        (lambda x: (x + tf.random.uniform(tf.shape(x))) / 4, X),
        (lambda x: tf.concat([x, -x], 0) / 4, (X, X)),
        (lambda x: tf.where(x > 1, x / 5, x) + tf.random.normal(tf.shape(x)), (X, X)),
    ],
    ids=["noise", "no targets", "two views", "only some values"],
)
def test_scaling_that_cannot_be_had_without_the_noise_or_rows_is_refused(prepare, test):
    with pytest.raises(ValueError, match="cannot tell what the model should get"):
        predict(prepare, test)


def test_a_loss_that_reads_the_missing_targets_first_is_told():
    class Scaled(Mean):
        def loss(self, batch, training):
            x, y = batch
            return (y / 4 - self.model(x / 4)) ** 2

    fit(module := Scaled((X, X)), compile="eager")
    module.splits["test"] = X
    with pytest.warns(TrainerWarning, match="gets them unchanged"):
        trainer().predict(module, "test")


def test_a_split_that_shuffles_is_told():
    fit(module := Mean([1.0], val=lambda: tf.data.Dataset.range(6, output_type=tf.float32).shuffle(6).batch(2)))
    with pytest.warns(TrainerWarning, match="predictions are in an order"):
        trainer().predict(module, "val")


@pytest.mark.parametrize(
    ("train", "test", "prepare"),
    [
        ({"x": X, "y": X}, {"x": X}, lambda batch: (batch.pop("y"), batch["x"] / 4)[1]),
        ((X, X, X), (X, X), lambda batch: (batch[2], (batch[0] + batch[1]) / 8)[1]),
        ((X, X), X, lambda batch: (batch[1], batch[0] / 4)[1]),
        ((X, X), X.repeat(5, 1), lambda batch: batch[0] / 4),
    ],
    ids=["a dict", "a flat tuple", "by index", "as many columns as rows"],
)
def test_inputs_are_prepared_wherever_the_targets_are_missing(train, test, prepare):
    class Shifted(OneWeight):
        def call(self, x):
            return x + self.w

    class Prepared(Mean):
        def build(self):
            return Shifted()

        def loss(self, batch, training):
            return self.model(prepare(batch))

    fit(module := Prepared(train), optimizer=sgd(0.0), compile="eager")
    module.splits["test"] = test
    np.testing.assert_allclose(trainer().predict(module, "test")[:, :1], X / 4)
