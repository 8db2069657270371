"""A recurrent layer's weights, read once before its loop.

Keras reads them at each time step, and XLA then keeps a copy of every reading for the backward pass.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from trainer.backend import internals, patching

_STOCK_RNNS = (keras.layers.RNN, keras.layers.SimpleRNN, keras.layers.GRU, keras.layers.LSTM)
_STOCK_CELLS = (keras.layers.SimpleRNNCell, keras.layers.GRUCell, keras.layers.LSTMCell, keras.layers.StackedRNNCells)


@contextlib.contextmanager
def recurrent_weights_read_once(layers: Iterable[keras.Layer]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if type(layer) in _STOCK_RNNS and "inner_loop" not in vars(layer) and _has_no_effects(layer.cell):
                stack.enter_context(patching.wrapped(layer, "inner_loop", functools.partial(_recur, layer)))
        yield


def _has_no_effects(cell: Any) -> bool:
    """A stateless scope would drop an assignment or an added loss. A stock cell's dropout is drawn before the loop."""
    if type(cell) not in _STOCK_CELLS or "call" in vars(cell) or cell.activity_regularizer:
        return False
    if isinstance(cell, keras.layers.StackedRNNCells):
        return all(map(_has_no_effects, cell.cells))
    activations = [cell.activation, getattr(cell, "recurrent_activation", cell.activation)]
    return all(getattr(keras.activations, getattr(each, "__name__", ""), None) is each for each in activations)


def _recur(layer: Any, inner_loop: Callable, *arguments: Any, **options: Any) -> Any:
    casts_at_each_step = layer.compute_dtype != layer.variable_dtype  # Which is a copy all the same.
    if casts_at_each_step or not internals.is_tracing_for_xla():
        return inner_loop(*arguments, **options)
    readings = [(weight, tf.convert_to_tensor(weight)) for weight in layer.cell.weights]
    with keras.StatelessScope(readings, initialize_variables=False):
        return inner_loop(*arguments, **options)
