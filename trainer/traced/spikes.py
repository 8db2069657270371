"""Detects a gradient norm that is far above the usual one."""

from collections.abc import Sequence

import tensorflow as tf

from trainer.backend.variables import sum_dtype, zeros

_WARM_UP, _MEMORY = 10, 50  # In good steps.


class Spikes:
    """The usual norm is a running geometric mean, so that the large norms at a run's start soon fade from it."""

    def __init__(self, factor: float, keys: Sequence[str]) -> None:
        self._factor = factor
        self._mean_logs = {key: zeros([], sum_dtype()) for key in keys}
        self._counts = {key: zeros([], sum_dtype()) for key in keys}

    def variables(self) -> dict[str, tf.Variable]:
        """The variables by checkpoint name."""
        found = {f"spikes/mean_log/{key}": variable for key, variable in self._mean_logs.items()}
        return found | {f"spikes/count/{key}": variable for key, variable in self._counts.items()}

    def usual(self, key: str) -> tf.Tensor:
        return tf.exp(self._mean_logs[key])

    def is_spike(self, key: str, norm: tf.Tensor) -> tf.Tensor:
        return (self._counts[key] >= _WARM_UP) & (norm > self._factor * self.usual(key))

    def learn(self, key: str, norm: tf.Tensor, is_good: tf.Tensor) -> None:
        counts = is_good & (norm > 0)
        mean_log = self._mean_logs[key]
        count = tf.minimum(self._counts[key] + 1, _MEMORY)
        mean_log.assign(tf.where(counts, mean_log + (tf.math.log(norm) - mean_log) / count, mean_log))
        self._counts[key].assign(tf.where(counts, count, self._counts[key]))
