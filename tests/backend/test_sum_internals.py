"""A sum in a graph is taken in the order in which it was written, whatever else reads its terms."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import fit

from trainer import Module
from trainer.backend import sum_internals

TERMS = np.float32([1e8, -1e8, 1])  # In this order they add up to 1. With the last one first, to 0.
SUMS = {
    "plus": lambda a, b, c: a + b + c,
    "add_n": lambda *terms: tf.add_n(terms),
    "add_n of one row": lambda *terms: tf.add_n([term[None] for term in terms])[0],
}


class Summing(Module):
    """It reports the first two terms too, so they are still in use when the sum is taken."""

    def __init__(self, add):
        self.add = add

    def build(self):
        return keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])

    def loss(self, batch, training):
        a, b, c = (tf.nn.relu(batch[:, index]) - tf.nn.relu(-batch[:, index]) for index in range(3))
        total = self.add(a, b, c)
        return {"loss": self.model(batch * 0)[:, 0], "sum": total, "a": a * total, "b": b * total}

    def data(self, split):
        return np.tile(TERMS, (4, 1))


@pytest.mark.parametrize("own_function", [False, True])
@pytest.mark.parametrize("name", SUMS)
def test_a_sum_in_a_loss(name, own_function):
    add = tf.function(SUMS[name], autograph=False) if own_function else SUMS[name]
    history = fit(Summing(add), compile="graph", batch_size=2).history
    assert history["sum"] == history["val_sum"] == [1]


def test_a_sum_of_gradients():
    @tf.function
    def gradient(x, terms):
        with sum_internals.in_written_order():
            with tf.GradientTape() as tape:
                tape.watch(x)
                products = [x * term for term in tf.unstack(terms)]
            return tape.gradient(products, x)

    graph = gradient.get_concrete_function(tf.constant(1.0), TERMS).graph
    assert "AddN" not in {op.type for op in graph.get_operations()}
    assert gradient(tf.constant(1.0), np.float32([1, 2, 4])) == 7


def test_terms_of_different_shapes_are_still_refused():
    with sum_internals.in_written_order(), pytest.raises(ValueError, match="Shapes"):
        tf.function(lambda: tf.add_n([tf.ones((2, 1)), tf.ones((2, 2)), tf.ones((2, 2))]), autograph=False)()
