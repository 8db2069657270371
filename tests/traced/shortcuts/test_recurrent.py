"""A recurrent layer whose weights are read once trains as Keras's own does."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from eager_loop import Penalized, Stack, assert_trains_as_by_hand
from helpers import fit, sgd, weights
from keras import layers

from trainer.traced import shortcuts

SHAPE = (4, 3, 2)


class Counting(layers.SimpleRNNCell):
    def build(self, shape):
        super().build(shape)
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, sequence, states, training=False):
        self.calls.assign_add(1.0)
        return super().call(sequence, states, training)


def with_dropout():
    cells = [layers.GRUCell(3, dropout=0.3, seed=1), layers.SimpleRNNCell(2, recurrent_dropout=0.3, seed=2)]
    return [layers.LSTM(3, dropout=0.3, recurrent_dropout=0.3, seed=3, return_sequences=True), layers.RNN(cells)]


def both_ways():
    gru = layers.GRU(2, recurrent_regularizer="l2", return_sequences=True)
    return [layers.Masking(), layers.Bidirectional(gru), layers.GlobalAveragePooling1D()]


RECURRENT = {
    "stacked cells": lambda: [layers.RNN([layers.GRUCell(3), layers.SimpleRNNCell(2)])],
    "masked, both ways": both_ways,
    "frozen": lambda: [layers.Dense(2), layers.SimpleRNN(2, trainable=False)],
    "a cell that assigns": lambda: [layers.RNN(Counting(2), unroll=True)],
    "a cell with a loss": lambda: [layers.RNN(layers.GRUCell(2, activity_regularizer="l2"), unroll=True)],
}


@pytest.mark.parametrize("case", RECURRENT)
def test_recurrent_layers(case):
    assert_trains_as_by_hand(Stack(RECURRENT[case], SHAPE), compile="xla")


def test_dropout_in_a_graph():
    assert_trains_as_by_hand(Stack(with_dropout, SHAPE), compile="graph")


def test_dropout_is_that_of_the_plain_layers(monkeypatch):
    """XLA draws other numbers than an eager loop does."""

    def trained():
        module = Stack(with_dropout, SHAPE)
        fit(module, optimizer=sgd(0.1), max_steps=3, batch_size=4, shuffle=False, seed=0, compile="xla")
        return weights(module)

    quick = trained()
    monkeypatch.setattr(shortcuts, "recurrent_weights_read_once", lambda layers: contextlib.nullcontext())
    np.testing.assert_allclose(quick, trained(), atol=2e-5)


def test_on_replicas():
    assert_trains_as_by_hand(Stack(lambda: [layers.LSTM(2)], SHAPE), compile="xla", devices=2)


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_a_kernel_of_one_row(mode):
    assert_trains_as_by_hand(Stack(lambda: [layers.GRU(1)], (4, 3, 1)), compile=mode)


def test_a_kernel_of_one_row_where_auto_turns_to_a_graph():
    class Asserting(Stack):
        def loss(self, batch, training):
            tf.debugging.assert_less(batch[0], 100.0)
            return super().loss(batch, training)

    assert_trains_as_by_hand(Asserting(lambda: [layers.GRU(1)], (4, 3, 1)), compile="auto")


def test_the_second_derivative():
    assert_trains_as_by_hand(Penalized(lambda: [layers.SimpleRNN(2)], SHAPE), rate=0.01, compile="xla")


def test_a_stateful_layer_carries_its_state():
    class Stateful(Stack):
        def build(self):
            keras.utils.set_random_seed(0)
            return keras.Sequential([keras.Input(batch_shape=SHAPE), layers.SimpleRNN(2, stateful=True)])

    assert_trains_as_by_hand(Stateful(None, SHAPE), compile="xla")


def test_half_precision():
    module = Stack(lambda: [layers.SimpleRNN(2, dtype="mixed_float16")], SHAPE)
    assert_trains_as_by_hand(module, tolerance=5e-3, compile="xla")


@pytest.mark.parametrize("kind", [layers.SimpleRNN, layers.GRU, layers.LSTM])
def test_fit_reads_no_weight_in_the_loop_over_time(kind):
    """Keras's insides decide that, so a change there must not lose the gain unseen."""
    in_loops = set()

    class Watched(Stack):
        def loss(self, batch, training):
            losses = super().loss(batch, training)
            loops = [op for op in tf.compat.v1.get_default_graph().get_operations() if "While" in op.type]
            in_loops.add(frozenset(each.dtype for loop in loops for each in loop.inputs))
            return losses

    fit(Watched(lambda: [kind(2)], SHAPE), max_steps=1, compile="xla")
    assert any(tf.float32 in dtypes and tf.resource not in dtypes for dtypes in in_loops)
