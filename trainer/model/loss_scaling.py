"""Multiplies the loss so that float16 gradients do not underflow. Keras's own sees an overflow on one replica only."""

import math

import tensorflow as tf

from trainer.backend.variables import sum_dtype, zeros

_LOWEST, _HIGHEST = 2.0**-14, 2.0**40


class LossScaling:
    """A step that overflows runs again at half the scale, until it fits."""

    def __init__(self, initial: float = 2.0**15, growth_steps: float = 2000) -> None:
        """The scale doubles after `growth_steps` steps with no overflow. With inf it is fixed."""
        self._growth_steps = growth_steps
        self.scale = tf.Variable(initial, dtype=sum_dtype(), trainable=False)
        self.streak = zeros([], sum_dtype())
        self._before_overflow = zeros([], sum_dtype())  # The scale of this step's first try, once that has failed.

    def variables(self) -> dict[str, tf.Variable]:
        """Under their names in a checkpoint."""
        return {"loss_scale/scale": self.scale, "loss_scale/streak": self.streak}

    def can_shrink(self) -> tf.Tensor:
        """If not, a gradient that is not finite makes a bad step."""
        return (self.scale > _LOWEST) & (self._growth_steps < math.inf)

    def adapt(self, applied: tf.Tensor, overflowed: tf.Tensor, bad: tf.Tensor) -> None:
        """At most one is true. A bad step restores the scale, or later gradients would underflow."""
        scale, streak, before = map(tf.convert_to_tensor, (self.scale, self.streak, self._before_overflow))
        zero, first_try = tf.zeros_like(streak), tf.maximum(before, scale)
        streak = tf.where(applied, tf.where(before > 0, zero, streak) + 1, streak)
        grows = streak >= self._growth_steps
        scale = tf.where(grows, tf.minimum(scale * 2, _HIGHEST), scale)
        self.scale.assign(tf.where(overflowed, scale / 2, tf.where(bad, first_try, scale)))
        self.streak.assign(tf.where(grows, zero, streak))
        self._before_overflow.assign(tf.where(overflowed, first_try, tf.where(applied | bad, zero, before)))
