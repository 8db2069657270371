"""The fused kernel gives what Keras's batch normalization does."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from eager_loop import ForwardMode, Penalized, Stack, assert_trains_as_by_hand
from helpers import Mean, fit, weights
from keras import layers
from tensorflow.python.eager import context

BatchNorm = layers.BatchNormalization


class Doubled(BatchNorm):
    def call(self, inputs, training=None, mask=None):
        return 2 * super().call(inputs, training=training, mask=mask)


NORMS = {  # The layers, the batch's shape, and whether the fused kernel serves.
    "images": (lambda: [layers.Conv2D(3, 2), BatchNorm(momentum=0.5), layers.ReLU()], (3, 4, 3, 2), True),
    "sequences": (lambda: [layers.Dense(3), BatchNorm(axis=2, epsilon=1e-7, momentum=0.5)], (2, 3, 2), True),
    "videos": (lambda: [BatchNorm(gamma_regularizer="l2", epsilon=0.5)], (2, 2, 3, 2, 2), True),
    "no scale": (lambda: [layers.Dense(3), BatchNorm(scale=False), BatchNorm(center=False)], (2, 3, 2), True),
    "one value": (lambda: [BatchNorm(momentum=0.5)], (1, 1, 1, 2), True),
    "shared": (lambda: [Twice(BatchNorm(momentum=0.5))], (2, 3, 2), True),
    "one channel": (lambda: [BatchNorm()], (2, 3, 1), False),
    "first axis": (lambda: [BatchNorm(axis=1)], (3, 2, 2, 2), False),
    "masked": (lambda: [layers.Masking(), BatchNorm(momentum=0.5), layers.GlobalAveragePooling1D()], (2, 3, 2), False),
    "frozen": (lambda: [layers.Dense(2), BatchNorm(trainable=False)], (2, 3, 2), False),
    "renorm": (lambda: [BatchNorm(renorm=True)], (2, 3, 2), False),
    "subclass": (lambda: [Doubled()], (2, 3, 2), False),
    "float64": (lambda: [BatchNorm(dtype="float64")], (2, 3, 2), False),
}


class Twice(keras.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x, training=None):
        return self.inner(tf.tanh(self.inner(x, training=training)), training=training)


@contextlib.contextmanager
def executed_ops():
    """Gives a set, which on leaving holds the type of each op that the runtime was given to execute."""
    found = set()
    context.enable_run_metadata()
    try:
        yield found
        for function in context.export_run_metadata().function_graphs:
            found.update(node.op for graph in function.partition_graphs for node in graph.node)
    finally:
        context.disable_run_metadata()


@pytest.mark.parametrize("case", NORMS)
def test_batch_normalization(case):
    make, shape, fused = NORMS[case]
    with executed_ops() as ops:
        assert_trains_as_by_hand(Stack(make, shape))
    assert any("FusedBatchNormGrad" in op for op in ops) == fused


@pytest.mark.parametrize("kind", [Penalized, ForwardMode])
def test_the_second_derivative_of_batch_normalization(kind, monkeypatch):
    def moments(x, axes, **_):
        mean = tf.reduce_mean(x, axes)
        return mean, tf.reduce_mean((x - mean) ** 2, axes)

    monkeypatch.setattr(keras.src.ops, "moments", moments)  # TensorFlow 2.19's has a wrong second derivative.
    assert_trains_as_by_hand(kind(*NORMS["images"][:2]), rate=0.01, tolerance=1e-4)


@pytest.mark.parametrize("channels", [1, 3])
def test_batch_normalization_of_many_values_far_from_zero(channels):
    module = Stack(lambda: [BatchNorm(momentum=0.0)], (16, 256, 256, channels))
    module.x += 1000
    fit(module, batch_size=16, max_steps=1, compile="graph")
    exact = module.x.astype("float64")
    np.testing.assert_allclose(weights(module)[2 * channels : -channels], exact.mean((0, 1, 2)), atol=1e-3)
    np.testing.assert_allclose(weights(module)[-channels:], exact.var((0, 1, 2)), rtol=1e-3)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_batch_normalization_of_half_precision(policy):
    module = Stack(lambda: [layers.Activation(None, dtype=policy), BatchNorm(momentum=0.5, dtype=policy)], (4, 3, 2))
    assert_trains_as_by_hand(module, tolerance=5e-3)


def test_batch_normalization_of_batches_that_differ_in_length():
    random = np.random.default_rng(0)
    batches = [random.normal(size=(2, length, 2)).astype("float32") for length in (2, 5)]

    class Lengths(Mean):
        def build(self):
            return keras.Sequential([keras.Input((None, 2)), BatchNorm(momentum=0.5)])

        def loss(self, batch, training):
            return self.model(batch, training=training)

    spec = tf.TensorSpec((None, None, 2))
    fit(module := Lengths(tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=spec)))
    first, second = (batch.reshape(-1, 2) for batch in batches)
    expected = [*(first.mean(0) / 4 + second.mean(0) / 2), *(1 / 4 + first.var(0) / 4 + second.var(0) / 2)]
    np.testing.assert_allclose(weights(module)[4:], expected, rtol=1e-5)
