"""Continues the schedule of a compiled model's optimizer that took steps before the run."""

from typing import Any

import keras
import tensorflow as tf


class OffsetSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """A schedule that is offset by `steps`, and advances by `stride` at each step of the run."""

    def __init__(self, schedule: keras.optimizers.schedules.LearningRateSchedule, steps: Any, stride: int = 1) -> None:
        self.schedule, self.steps, self.stride = schedule, steps, stride

    def __call__(self, step: Any) -> Any:
        return self.schedule(step * self.stride + tf.cast(self.steps, step.dtype))
