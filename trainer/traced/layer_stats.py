"""Measures each layer's gradient and update inside the compiled step, for `callbacks.LayerStats`."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from trainer.backend.variables import is_statistic, read, sum_dtype, zeros
from trainer.model import layer_names


class LayerMeter:
    def __init__(self, models: dict[str, keras.Model], turns: int) -> None:
        """A measurement is reported for this many steps, as optimizers that take `turns` are measured one by one."""
        self._layers = layer_names.weights_by_layer(models)
        weights = [weight for each in self._layers.values() for weight in each]
        self._places, self._turns = {id(weight): place for place, weight in enumerate(weights)}, turns
        # For each weight, half the squared norms of its gradient, of its change and of its old value.
        self._squares = zeros([len(weights), 3], sum_dtype())
        self._steps_left = zeros([len(weights)], sum_dtype())

    def variables(self) -> dict[str, tf.Variable]:
        """Under their names in a checkpoint, as a run may stop between a step and its hooks."""
        return {"layer_stats/squares": self._squares, "layer_stats/steps_left": self._steps_left}

    @contextlib.contextmanager
    def measuring(self, weights: Sequence[Any], gradients: Sequence[Any]) -> Iterator[None]:
        """Traced, around an update."""
        pairs = zip(weights, gradients, strict=True)
        measured = [(w, gradient, read(w)) for w, gradient in pairs if gradient is not None and not is_statistic(w)]
        yield
        if not measured:
            return
        places = [[self._places[id(weight)]] for weight, _, _ in measured]
        squares = [
            [tf.nn.l2_loss(tf.cast(each, sum_dtype())) for each in (gradient, read(weight) - old, old)]
            for weight, gradient, old in measured
        ]
        fresh = tf.constant(self._turns + 1, sum_dtype(), [len(places)])
        self._squares.assign(tf.tensor_scatter_nd_update(read(self._squares), places, squares))
        self._steps_left.assign(tf.tensor_scatter_nd_update(read(self._steps_left), places, fresh))

    def count_step(self, has_ended: tf.Tensor) -> None:
        """Traced, after each batch."""
        self._steps_left.assign(tf.nn.relu(read(self._steps_left) - tf.cast(has_ended, sum_dtype())))

    def results(self) -> dict[str, float]:
        """By tag. A layer that the step did not update has none, and one whose weights were all 0 has no ratio."""
        squares, is_fresh = self._squares.numpy().astype(float), self._steps_left.numpy() > 0
        found = {}
        for name, weights in self._layers.items():
            places = [place for place in (self._places[id(weight)] for weight in weights) if is_fresh[place]]
            if places:
                gradient, change, size = squares[places].sum(0)
                found[f"gradient_norm/{name}"] = math.sqrt(2 * gradient)
                if size:
                    found[f"update_ratio/{name}"] = math.sqrt(change / size)
        return found
