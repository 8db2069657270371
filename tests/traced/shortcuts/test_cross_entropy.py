"""Cross-entropy over many classes under XLA gives what TensorFlow's own op does."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from eager_loop import assert_trains_as_by_hand, by_hand
from helpers import Mean, fit, sgd, weights

from trainer import TrainerWarning
from trainer.traced.shortcuts import cross_entropy

CLASSES = 1000


@pytest.fixture(autouse=True)
def takes_the_shortcut(monkeypatch):
    calls, of_rows = [], cross_entropy._of_rows
    monkeypatch.setattr(cross_entropy, "_of_rows", lambda *arguments: calls.append(1) or of_rows(*arguments))
    yield
    assert calls


class Words(Mean):
    def __init__(self, shape=(5, 3), dtype="int64"):
        random = np.random.default_rng(0)
        self.x = random.normal(size=(*shape, 2)).astype("float32")
        self.y = random.integers(CLASSES, size=shape).astype(dtype)
        self.y.flat[:2] = 0, CLASSES - 1
        super().__init__((self.x, self.y))

    def build(self):
        keras.utils.set_random_seed(0)
        return keras.Sequential([keras.Input((None,) * (self.x.ndim - 2) + (2,)), keras.layers.Dense(CLASSES)])

    def loss(self, batch, training):
        return keras.losses.sparse_categorical_crossentropy(batch[1], self.model(batch[0]), from_logits=True)


class Extreme(Words):
    """Large logits, and classes that are ruled out."""

    def loss(self, batch, training):
        logits = self.model(batch[0]) + 100 + np.where(np.arange(CLASSES) % 2, -np.inf, 0).astype("float32")
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels=batch[1] // 2 * 2, logits=logits)


class Padded(Words):
    def __init__(self):
        super().__init__()
        self.y[:, -1] = -100

    def loss(self, batch, training):
        logits = self.model(batch[0])
        return keras.losses.sparse_categorical_crossentropy(batch[1], logits, from_logits=True, ignore_class=-100)


class Penalized(Words):
    def loss(self, batch, training):
        with tf.GradientTape() as tape:
            tape.watch(batch[0])
            total = tf.reduce_sum(super().loss(batch, training) ** 2)
        return tape.gradient(total, batch[0]) ** 2


MODULES = {"rows": lambda: Words((5,), "int32"), "extreme": Extreme, "second derivative": Penalized}


@pytest.mark.parametrize("case", MODULES)
def test_the_weights(case):
    assert_trains_as_by_hand(MODULES[case](), compile="xla")


def test_padding_is_ignored():
    module = Padded()
    _, expected = by_hand(Words(), (module.x[:, :-1], module.y[:, :-1]), 0.1)
    fit(module, optimizer=sgd(0.1), max_steps=3, compile="xla")
    np.testing.assert_allclose(weights(module), expected, atol=1e-6)


def test_on_replicas():
    assert_trains_as_by_hand(Words(), compile="xla", devices=2)


def test_the_loss_of_batches_that_differ_in_length():
    module = Words()
    batches = [(module.x[:, :length], module.y[:, :length]) for length in (3, 1)]
    spec = (tf.TensorSpec((None, None, 2)), tf.TensorSpec((None, None), tf.int64))
    module.splits["train"] = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=spec)
    with pytest.warns(TrainerWarning, match="XLA compiles again"):
        history = fit(module, optimizer=sgd(0.0), compile="xla")
    kernel = module.model.get_weights()[0].astype("float64")
    logits = np.concatenate([x for x, _ in batches], 1) @ kernel
    labels = np.concatenate([y for _, y in batches], 1)
    losses = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, labels[..., None], -1)[..., 0]
    np.testing.assert_allclose(history.history["loss"], [losses.mean()], rtol=1e-6)


@pytest.mark.parametrize("label", [-1, CLASSES])
def test_a_label_out_of_range_is_named(label):
    module = Words()
    module.y[2, 1] = label
    with pytest.raises(FloatingPointError, match=f"label value of {label}"):
        fit(module, compile="xla", max_steps=1)
