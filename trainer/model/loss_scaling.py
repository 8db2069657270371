"""Dynamic loss scaling against float16 underflow. Keras's version detects an overflow on one replica only."""

import math

import tensorflow as tf

from trainer.backend.variables import sum_dtype, zeros

_LOWEST, _HIGHEST = 2.0**-14, 2.0**40


class LossScaling:
    """A step that overflows is rerun at half the scale, until its gradients are finite."""

    def __init__(self, initial: float = 2.0**15, growth_steps: float = 2000) -> None:
        """The scale doubles after `growth_steps` steps with no overflow. With inf it is fixed."""
        self._growth_steps = growth_steps
        self.scale = tf.Variable(initial, dtype=sum_dtype(), trainable=False)
        self.streak = zeros([], sum_dtype())
        self._before_overflow = zeros([], sum_dtype())  # The scale before this step's first overflow, or 0.

    def variables(self) -> dict[str, tf.Variable]:
        """The variables by checkpoint name."""
        return {"loss_scale/scale": self.scale, "loss_scale/streak": self.streak}

    def can_shrink(self) -> tf.Tensor:
        """Whether the scale can be halved. If not, a non-finite gradient makes a bad step."""
        return (self.scale > _LOWEST) & (self._growth_steps < math.inf)

    def adapt(self, applied: tf.Tensor, overflowed: tf.Tensor, bad: tf.Tensor) -> None:
        """At most one flag is true. A bad step undoes its halvings, or later gradients would underflow."""
        scale, streak, before = map(tf.convert_to_tensor, (self.scale, self.streak, self._before_overflow))
        zero, first_try = tf.zeros_like(streak), tf.maximum(before, scale)
        streak = tf.where(applied, tf.where(before > 0, zero, streak) + 1, streak)
        grows = streak >= self._growth_steps
        scale = tf.where(grows, tf.minimum(scale * 2, _HIGHEST), scale)
        self.scale.assign(tf.where(overflowed, scale / 2, tf.where(bad, first_try, scale)))
        self.streak.assign(tf.where(grows, zero, streak))
        self._before_overflow.assign(tf.where(overflowed, first_try, tf.where(applied | bad, zero, before)))
