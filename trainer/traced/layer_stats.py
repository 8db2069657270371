"""Measures each layer's gradient and update inside the compiled step, for `callbacks.LayerStats`.

The numbers reach the host in the step's record, so no block has to end for them.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.backend.variables import is_statistic, raw, read, sum_dtype, zeros
from trainer.model import layer_names


class LayerMeter:
    def __init__(self, models: dict[str, keras.Model]) -> None:
        layers = layer_names.weights_by_layer(models)
        self._names = list(layers)
        self._places = {id(weight): place for place, weights in enumerate(layers.values()) for weight in weights}
        # For each layer: how many weights were measured, and their squared norms of gradient, change and old value.
        self._sums = zeros([len(layers), 4], sum_dtype())
        self.width = 4 * len(layers)

    @contextlib.contextmanager
    def measuring(self, weights: Sequence[Any], gradients: Sequence[Any]) -> Iterator[None]:
        """Wraps an optimizer update inside the trace, and adds its squared norms to the sums."""
        pairs = zip(weights, gradients, strict=True)
        measured = [(w, gradient, read(w)) for w, gradient in pairs if gradient is not None and not is_statistic(w)]
        yield
        if measured:
            places = [[self._places[id(weight)]] for weight, _, _ in measured]
            sums = [[1, *map(_squared_norm, (gradient, read(w) - old, old))] for w, gradient, old in measured]
            self._sums.assign(tf.tensor_scatter_nd_add(read(self._sums), places, sums))
            for (w, _, old), (_, _, change, size) in zip(measured, sums, strict=True):
                # This changes no value. It puts the last write after all reads of `old`, and without that order XLA
                # would copy the weights at every step, also at those that measure nothing.
                raw(w).assign(tf.where(change + size < 0, old, read(w)))

    def take(self) -> tf.Tensor:
        """Returns and resets the sums, for a batch's record. They are all zeros if nothing was measured."""
        sums = read(self._sums)
        self._sums.assign(tf.zeros_like(sums))
        return sums

    def values(self, column: np.ndarray) -> dict[str, float]:
        """Statistics by tag. Layers that were not updated have none, and those with all-zero weights have no ratio."""
        found = {}
        for name, (count, gradient, change, size) in zip(self._names, column.reshape(-1, 4).tolist(), strict=True):
            if count:
                found[f"gradient_norm/{name}"] = math.sqrt(gradient)
            if size:
                found[f"update_ratio/{name}"] = math.sqrt(change / size)
        return found


def _squared_norm(tensor: tf.Tensor) -> tf.Tensor:
    return 2 * tf.nn.l2_loss(tf.cast(tensor, sum_dtype()))
