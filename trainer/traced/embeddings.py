"""Makes an out-of-range `Embedding` id give NaN. XLA would silently clamp it to the last row, and a GPU give zeros."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from trainer.backend import internals, patching
from trainer.model import tables

HINT = 'An Embedding id out of range gives NaN; compile="graph" on a CPU names it.'


@contextlib.contextmanager
def checked(layers: Iterable[keras.Layer]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in filter(tables.is_plain, layers):
            stack.enter_context(patching.wrapped(layer, "call", functools.partial(_look_up, layer)))
        yield


def _look_up(layer: keras.Layer, call: Callable, inputs: Any) -> Any:
    if not isinstance(inputs, tf.Tensor):
        return call(inputs)
    ids = tf.cast(inputs, tf.int64)
    table = tables.table_of(layer)
    if table is not None and tables.is_large(table):
        # Keras reads the whole variable first, which copies it once it has had a sparse update.
        vectors = internals.read_rows(table.value, tf.where(ids < 0, ids + layer.input_dim, ids))
        vectors = tf.cast(vectors, layer.compute_dtype)
    else:
        vectors = call(inputs)
    poison = tf.where((-layer.input_dim <= ids) & (ids < layer.input_dim), 0.0, float("nan"))
    return vectors + tf.cast(poison, vectors.dtype)[..., None]
