"""An optimizer that a model brings along. A run goes on from its state, and leaves its own state in it."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from trainer.backend import compile_internals


class Later(keras.optimizers.schedules.LearningRateSchedule):
    """A schedule that is `steps` in already, and that moves on by `stride` at each step of the run."""

    def __init__(self, schedule: keras.optimizers.schedules.LearningRateSchedule, steps: Any, stride: int = 1) -> None:
        self.schedule, self.steps, self.stride = schedule, steps, stride

    def __call__(self, step: Any) -> Any:
        return self.schedule(step * self.stride + tf.cast(self.steps, step.dtype))


def rest_of_schedule(schedule: Any, steps_before: Any) -> Any:
    if isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
        return Later(schedule, steps_before)
    return schedule


def share_state(
    own: keras.Optimizer, members: Sequence[tuple[keras.Optimizer, keras.Optimizer]], weights: list[keras.Variable]
) -> None:
    """Makes `own` hold the variables of the clones that train, so that it is current with no copying.

    `members` pairs each optimizer inside `own` with its clone. Each keeps its own learning rate.
    """
    for member, clone in members:
        compile_internals.adopt_state(member, clone)
    if not any(own is member for member, _ in members):
        compile_internals.build_wrapper(own, weights)
