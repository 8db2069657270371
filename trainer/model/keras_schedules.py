"""Evaluates a Keras schedule for many steps at once: one eager call costs more than several small steps."""

import numbers
from typing import Any

import keras
import numpy as np
import tensorflow as tf

KerasSchedule = keras.optimizers.schedules.LearningRateSchedule
_PAGE = 4096


class PagedSchedule:
    """Pages start at fixed steps, so a rate is bit-identical wherever a run resumes."""

    def __init__(self, schedule: Any, steps: int | None) -> None:
        self._schedule, self._last = schedule, (steps or 2**62) - 1
        self._page: tuple[int, list[float]] = (-1, [])
        self._values: list[bytes] = []
        try:
            schedule(tf.constant(0, tf.int64))
            self._dtype = tf.int64
        except (TypeError, ValueError, tf.errors.OpError):
            self._dtype = tf.float32  # The schedule does float arithmetic on the step without a cast.
        self._trace()

    def refresh(self) -> None:
        """Drops the cached rates if a callback has changed the schedule's attributes or variables."""
        if _settings(self._schedule) != self._settings:
            self._trace()
        values = [variable.numpy().tobytes() for variable in self._many.variables] if self._many else []
        if values != self._values:
            self._page, self._values = (-1, []), values

    def _trace(self) -> None:
        self._settings, self._page = _settings(self._schedule), (-1, [])
        try:
            self._many = tf.function(
                lambda steps: tf.vectorized_map(self._schedule, steps, warn=False), autograph=False
            ).get_concrete_function(tf.TensorSpec([_PAGE], self._dtype))
        except Exception:
            self._many = None  # The schedule cannot be traced, so it is called for each step.

    def __call__(self, step: int, epoch: int) -> Any:
        if self._many is None or step > self._last:  # A PyDataset may grow, and the run with it.
            return self._schedule(tf.constant(step, self._dtype))
        page, offset = divmod(step, _PAGE)
        if page != self._page[0]:
            steps = np.minimum(np.arange(page * _PAGE, (page + 1) * _PAGE), self._last)
            self._page = page, self._many(tf.constant(steps, self._dtype)).numpy().reshape(_PAGE).tolist()
        return self._page[1][offset]


def _settings(value: Any) -> Any:
    """The Python attributes that a trace of the schedule captures, in a form that can be compared."""
    if isinstance(value, KerasSchedule):
        return _settings(list(vars(value).values()))
    if isinstance(value, list | tuple):
        return [_settings(member) for member in value]
    return value if isinstance(value, numbers.Number | str) else id(value)
