"""Gives a weight that is unfrozen mid-run its own step count, as bias correction needs.

Weights unfrozen at the same step form a cohort. The optimizer's update runs once for each cohort, which sees
its own count and its own copy of any other scalar state, such as Nadam's product of momenta.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.backend import optimizer_internals
from trainer.backend.variables import raw, read


class Cohorts:
    def __init__(self, optimizer: keras.Optimizer, weights: Sequence[Any], scalars: Sequence[Any]) -> None:
        """`scalars` are the optimizer's scalar state besides its count and rate, still at their initial values."""
        self._optimizer, self._scalars = optimizer, scalars
        self._places = {id(weight): place for place, weight in enumerate(weights)}
        self._joined_at = tf.Variable(np.zeros(len(weights), np.int64), trainable=False)
        self._copies = [tf.Variable(tf.fill([len(weights)], read(each)), trainable=False) for each in scalars]
        self.variables = [self._joined_at, *self._copies]
        """One entry per weight in each. The first variable holds the iteration at which the weight joined."""

    def carry_over(self, count: int, kept: Sequence[Any], old: "Cohorts | None") -> None:
        """The `kept` weights stay in their cohorts, and the others form a new one at iteration `count`."""
        values = [variable.numpy() for variable in self.variables]
        places = [self._places[id(weight)] for weight in kept]
        values[0][:] = count
        values[0][places] = 0
        if old is not None:
            old_places = [old._places[id(weight)] for weight in kept]
            for value, variable in zip(values, old.variables, strict=True):
                value[places] = variable.numpy()[old_places]
        for variable, value in zip(self.variables, values, strict=True):
            variable.assign(value)

    def in_effect(self) -> contextlib.AbstractContextManager:
        """Wraps the optimizer's `apply` inside the trace. Cohort membership is baked into the trace."""
        with tf.init_scope():
            joined_at = raw(self._joined_at).numpy()

        def by_cohort(update: Callable, gradients: Sequence[Any], weights: Sequence[Any], rate: Any) -> None:
            cohorts: dict[int, list[tuple[Any, Any]]] = {}
            for gradient, weight in zip(gradients, weights, strict=True):
                cohorts.setdefault(int(joined_at[self._places[id(weight)]]), []).append((gradient, weight))
            for start, pairs in cohorts.items():
                with self._as_cohort(start, joined_at == start) if start else contextlib.nullcontext():
                    update(*map(list, zip(*pairs, strict=True)), rate)

        return optimizer_internals.around_update(self._optimizer, by_cohort)

    @contextlib.contextmanager
    def _as_cohort(self, start: int, is_member: np.ndarray) -> Any:
        count = self._optimizer.iterations
        with contextlib.ExitStack() as stack:
            stack.enter_context(optimizer_internals.viewed_as(count, read(count) - start))
            views = [
                stack.enter_context(optimizer_internals.viewed_as(scalar, read(copy)[int(is_member.argmax())]))
                for scalar, copy in zip(self._scalars, self._copies, strict=True)
            ]
            yield
        for copy, view in zip(self._copies, views, strict=True):
            copy.assign(tf.where(is_member, view.tensor, read(copy)))
