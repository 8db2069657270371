"""The parts of the averaged model that Keras's optimizers do not keep.

- Under `use_ema`: the statistics of BatchNormalization, and the average of a weight that a hook has frozen.
- Under `ScheduleFreeAdamW`: the averaged sequence x. The model holds y, where the gradients are taken.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import keras
import tensorflow as tf

from trainer.backend import internals, optimizer_internals
from trainer.backend.variables import is_statistic, read, unique, zeros
from trainer.messages import warn
from trainer.model.members import Member

_SETTLING_LAGS = 3  # A moving statistic has forgotten 95% of its initial value after this many times its lag.


class Averages:
    """The extra averages of one `Group`. They survive freezing and unfreezing."""

    def __init__(
        self, name: str, models: Sequence[keras.Model], choose: Callable[[Any], keras.Optimizer], accumulate: int
    ) -> None:
        """`choose` maps a weight to the user's optimizer for it."""
        self._name, self._choose, self._accumulate = name, choose, accumulate
        self._weights = unique(weight for model in models for weight in model.weights)
        self._places = {id(weight): place for place, weight in enumerate(self._weights)}
        layers = unique(layer for model in models for layer in internals.all_layers(model))
        normalizations = [each for each in layers if isinstance(each, keras.layers.BatchNormalization) and each.built]
        self._normalizations = {id(weight): layer for layer in normalizations for weight in _statistics(layer)}
        self._averages: dict[int, tf.Variable] = {}  # By the weight's index in `_weights`.
        self._schedule_free: dict[int, keras.Optimizer] = {}
        self._steps: Any = None  # While it is 0 the averages are invalid, as after loading a checkpoint without them.

    def variables(self) -> dict[str, Any]:
        """The variables by checkpoint name."""
        found = {f"{self._name}/{place}": average for place, average in sorted(self._averages.items())}
        return found if self._steps is None else found | {f"{self._name}/steps": self._steps}

    def pairs(self) -> list[tuple[Any, Any]]:
        """Each weight with its average."""
        if self._steps is None or not self._steps.numpy():
            return []
        return [(self._weights[place], average) for place, average in sorted(self._averages.items())]

    def expect(self, saved_names: Collection[str]) -> None:
        """Creates the averages that the checkpoint to be loaded has. Call `follow` afterwards."""
        for place, weight in enumerate(self._weights):
            if f"{self._name}/{place}" in saved_names:
                self._add(weight)

    def follow(self, members: Sequence[Member], old_members: Sequence[Member] = ()) -> None:
        """Takes over the averages of newly frozen weights, and returns those of unfrozen ones to their optimizer."""
        trained = {id(weight) for member in members for weight in member.variables}
        for weight, average in (pair for member in old_members for pair in member.averages()):
            if id(weight) not in trained:
                self._add(weight)
                self._start()
                self._averages[self._places[id(weight)]].assign(read(average))
        for weight, average in (pair for member in members for pair in member.averages()):
            if (own := self._averages.pop(self._places[id(weight)], None)) is not None:
                average.assign(read(own))

        normalizing = [layer for layer in unique(self._normalizations.values()) if layer.trainable]
        for layer in normalizing:
            for statistic in _statistics(layer):
                self._keep(statistic, self._choose(layer.weights[0]).use_ema)
        self._schedule_free = {}
        for member in members:
            optimizer, weights = member.optimizer, member.variables
            is_schedule_free = isinstance(optimizer, keras.optimizers.ScheduleFreeAdamW) and not optimizer.use_ema
            if is_schedule_free and normalizing:
                warn(
                    "The statistics of BatchNormalization do not fit ScheduleFreeAdamW's averaged weights, so "
                    "validation and the final model use the weights that train. Give it use_ema=True to average both."
                )
            elif is_schedule_free:
                self._schedule_free |= {id(weight): optimizer for weight in weights if not is_statistic(weight)}
            for weight in weights:
                self._keep(weight, id(weight) in self._schedule_free)

    def update(self) -> None:
        """Updates the averages inside the trace, after the optimizer's update."""
        if self._steps is None:
            return
        steps = read(self._steps)
        for place, average in self._averages.items():
            weight = self._weights[place]
            value = read(weight)
            if optimizer := self._schedule_free.get(id(weight)):
                beta = tf.cast(optimizer.beta_1, value.dtype)
                z = read(optimizer_internals.schedule_free_iterate(optimizer, weight))
                average.assign(z + (value - z) / beta)
            else:
                momentum, settling_steps = self._rule(weight)
                moved = value + momentum * (read(average) - value)
                average.assign(tf.where(steps <= settling_steps, value, moved))
        self._steps.assign(steps + 1)

    def _rule(self, weight: Any) -> tuple[float, int]:
        """The momentum of a weight's average, and the warm-up steps in which the average only copies the weight.

        An average with momentum m lags by m / (1 - m) steps. A moving statistic lags already, and is measured one
        step before the matching weights. Its average adds just enough lag to match the weights' average.
        """
        layer = self._normalizations.get(id(weight))
        optimizer = self._choose(weight if layer is None else layer.weights[0])
        momentum = optimizer.ema_momentum if optimizer.use_ema else 1.0
        if layer is None or momentum == 1:
            return momentum, 0
        if layer.momentum == 1:
            return 0.0, 0
        own_lag = _lag(layer.momentum) / self._accumulate
        missing = max(_lag(momentum) - own_lag - 1, 0)
        return missing / (1 + missing), int(_SETTLING_LAGS * own_lag)

    def _keep(self, weight: Any, is_averaged: bool) -> None:
        """Adds or drops an average. A stale one, as from another optimizer's checkpoint, would mask trained weights."""
        if is_averaged:
            self._add(weight)
        else:
            self._averages.pop(self._places[id(weight)], None)

    def _add(self, weight: Any) -> None:
        if self._steps is None:
            self._steps = zeros([], tf.int64)
        if self._places[id(weight)] not in self._averages:
            self._averages[self._places[id(weight)]] = tf.Variable(read(weight), trainable=False)

    def _start(self) -> None:
        if not self._steps.numpy():
            for place, average in self._averages.items():
                average.assign(read(self._weights[place]))
            self._steps.assign(1)


def _statistics(layer: keras.layers.BatchNormalization) -> list[keras.Variable]:
    return [layer.moving_mean, layer.moving_variance]


def _lag(momentum: float) -> float:
    return momentum / (1 - momentum)
