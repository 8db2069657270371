"""Modules made of any layers, and a plain eager loop that gives the weights that `fit` must reach with them."""

import keras
import numpy as np
import tensorflow as tf
from helpers import Mean, fit, sgd, weights


class Stack(Mean):
    """Fits the layers' output to noise."""

    def __init__(self, make, shape):
        random = np.random.default_rng(0)
        self.make, self.x = make, random.normal(1, 2, shape).astype("float32")
        self.x[0, -1] = 0  # For Masking.
        self.y = random.normal(size=self.build()(self.x).shape).astype("float32")
        super().__init__((self.x, self.y))

    def build(self):
        keras.utils.set_random_seed(0)
        return keras.Sequential([keras.Input(self.x.shape[1:]), *self.make()])

    def loss(self, batch, training):
        return (tf.cast(self.model(batch[0], training=training), tf.float32) - batch[1]) ** 2


class Penalized(Stack):
    """Needs a gradient of a gradient."""

    def loss(self, batch, training):
        with tf.GradientTape() as tape:
            tape.watch(batch[0])
            total = tf.reduce_sum(super().loss(batch, training))
        return tape.gradient(total, batch[0]) ** 2


class ForwardMode(Stack):
    def loss(self, batch, training):
        with tf.autodiff.ForwardAccumulator(batch[0], tf.sin(batch[0])) as accumulator:
            output = self.model(batch[0], training=training)
        return (accumulator.jvp(output) - batch[1]) ** 2


def by_hand(module, batch, rate):
    """The weights before and after three steps."""
    module.model = module.build()
    start, variables = weights(module), module.model.trainable_weights
    for _ in range(3):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(module.loss(batch, True)) + sum(module.model.losses)
        for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
            variable.assign_sub(rate * gradient)
    return start, weights(module)


def assert_trains_as_by_hand(module, rate=0.1, tolerance=2e-5, **options):
    start, expected = by_hand(module, (tf.constant(module.x), module.y), rate)
    del module.model
    fit(module, optimizer=sgd(rate), batch_size=len(module.x), max_steps=3, shuffle=False, **options)
    assert np.abs(expected - start).max() > 10 * tolerance
    np.testing.assert_allclose(weights(module), expected, atol=tolerance, rtol=tolerance)
