"""The flat gradient of a matrix is the one that TensorFlow gives, also beside the fused batch normalization."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from eager_loop import Stack, assert_trains_as_by_hand, by_hand
from helpers import Mean, fit, sgd, weights
from keras import layers

from trainer.traced import shortcuts

BatchNorm = layers.BatchNormalization


class Product(keras.Layer):
    def __init__(self, shape, function):
        super().__init__()
        self.w, self.function = self.add_weight(shape=shape, regularizer="l2"), function

    def call(self, x):
        return self.function(x, tf.convert_to_tensor(self.w))


class Attention(keras.Layer):
    def build(self, shape):
        self.attention = layers.MultiHeadAttention(2, 3)
        self.attention.build(shape, shape)

    def call(self, x):
        return self.attention(x, x)


PRODUCTS = {  # Square matrices, where a transpose too many would go unnoticed by the shapes.
    "attention": (lambda: [Attention()], (2, 3, 6)),
    "right": (lambda: [Product((3, 3), tf.matmul)], (2, 2, 3, 3)),
    "right, transposed": (lambda: [Product((3, 3), lambda x, w: tf.matmul(x, w, adjoint_b=True))], (3, 3, 3)),
    "transposed input": (lambda: [Product((3, 3), lambda x, w: tf.matmul(x, w, adjoint_a=True))], (3, 3, 3)),
    "left": (lambda: [Product((3, 3), lambda x, w: w @ x)], (3, 3, 3)),
    "tied": (lambda: [Product((3, 3), lambda x, w: tf.tanh(x @ w) @ tf.transpose(w))], (3, 3, 3)),
    "a row": (lambda: [Product((1, 3), lambda x, w: tf.tanh(x) @ tf.broadcast_to(w, tf.shape(x)))], (3, 3, 3)),
    "a column": (lambda: [Product((3, 1), lambda x, w: tf.tanh(x) @ tf.broadcast_to(w, tf.shape(x)))], (3, 3, 3)),
    "one for each head": (lambda: [Product((2, 3, 3), tf.matmul)], (3, 2, 3, 3)),
}


@pytest.mark.parametrize("case", PRODUCTS)
def test_the_gradients_of_matrices(case):
    assert_trains_as_by_hand(Stack(*PRODUCTS[case]))


@pytest.mark.parametrize("options", [{"compile": "xla"}, {"devices": 2}, {"compile": "xla", "devices": 2}], ids=str)
def test_the_gradients_of_matrices_under_xla_and_on_replicas(options):
    module = Stack(lambda: [Attention(), layers.Dense(1)], (5, 4, 6))
    assert_trains_as_by_hand(module, rate=0.005, **options)  # At 0.1 it diverges.


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_fit_trains_each_matrix_of_attention_with_the_flat_gradient(mode, monkeypatch):
    """Keras's einsum decides what the gradient looks like, so a change there must not lose the gain unseen."""
    flatten = shortcuts.weight_gradient

    def zero_if_flattened(gradient):
        return gradient if flatten(gradient) is gradient else tf.zeros_like(gradient)

    monkeypatch.setattr(shortcuts, "weight_gradient", zero_if_flattened)
    module = Stack(*PRODUCTS["attention"])
    start = module.build().get_weights()
    fit(module, optimizer=sgd(0.1), max_steps=1, compile=mode)
    unmoved = [np.array_equal(old, new) for old, new in zip(start, module.model.get_weights(), strict=True)]
    assert unmoved[::2] == [True] * 4  # The kernels of the query, key, value and output.
    assert not unmoved[-1]


class Rivals(Mean):
    """Two models with a loss each. The maker's gradient passes through the judge, which is called twice."""

    def __init__(self):
        super().__init__(np.random.default_rng(0).normal(1, 2, (3, 4, 6)).astype("float32"))

    def build(self):
        keras.utils.set_random_seed(0)
        return {
            name: keras.Sequential([keras.Input((4, 6)), Attention(), BatchNorm(momentum=0.5), layers.Dense(width)])
            for name, width in (("maker", 6), ("judge", 1))
        }

    def loss(self, batch, training):
        made = self.model["maker"](batch, training=training)
        real, fake = (self.model["judge"](each, training=training) for each in (batch, made))
        return {"maker": (fake - 1) ** 2, "judge": (real - 1) ** 2 + fake**2}


class Ragged(Mean):
    """The layers see the values of all rows together, so their number is unknown to the trace."""

    def __init__(self):
        values = np.random.default_rng(0).normal(1, 2, (6, 4, 6)).astype("float32")
        self.rows = tf.RaggedTensor.from_row_lengths(values, [1, 3, 2])
        super().__init__(tf.data.Dataset.from_tensors(self.rows))

    def build(self):
        keras.utils.set_random_seed(0)
        return keras.Sequential([keras.Input((4, 6)), Attention(), BatchNorm(momentum=0.5), layers.Dense(1)])

    def loss(self, batch, training):
        errors = (self.model(batch.flat_values, training=training) - batch.flat_values[..., :1]) ** 2
        return tf.reduce_mean(batch.with_flat_values(tf.reduce_mean(errors, (1, 2))), 1)


def test_two_models_with_a_loss_each():
    expected, rates = Rivals(), {"maker": 0.05, "judge": 0.02}
    expected.model = expected.build()
    for _ in range(3):
        with tf.GradientTape(persistent=True) as tape:
            losses = {name: tf.reduce_mean(each) for name, each in expected.loss(expected.data("train"), True).items()}
        variables = {name: model.trainable_weights for name, model in expected.model.items()}
        for name, gradients in {name: tape.gradient(losses[name], variables[name]) for name in rates}.items():
            for variable, gradient in zip(variables[name], gradients, strict=True):
                variable.assign_sub(rates[name] * gradient)
    optimizers = {name: sgd(rate) for name, rate in rates.items()}
    fit(module := Rivals(), optimizer=optimizers, batch_size=3, max_steps=3, shuffle=False)
    np.testing.assert_allclose(weights(module), weights(expected), atol=2e-5, rtol=2e-5)


def test_ragged_batches():
    expected = Ragged()
    by_hand(expected, expected.rows, 0.05)
    fit(module := Ragged(), optimizer=sgd(0.05), max_steps=3)
    np.testing.assert_allclose(weights(module), weights(expected), atol=2e-5, rtol=2e-5)
