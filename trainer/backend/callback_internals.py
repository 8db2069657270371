"""The private names through which Keras's stock callbacks and `fit` talk to each other."""

from typing import Any

import keras


def restored_epoch(model: keras.Model) -> int | None:
    """Returns and clears the epoch from which `BackupAndRestore` told `fit` to resume."""
    epoch, model._initial_epoch = model._initial_epoch, None
    return epoch


def direction(metric: keras.Metric) -> str | None:
    """Which way is better, "up" or "down", if the metric says."""
    return getattr(metric, "_direction", None)


TENSORBOARD_PROFILER_STATE = ("_profiler_started", "_is_tracing")
"""Attributes of the `TensorBoard` callback that describe this process, and so must not be restored."""


def profiles(tensorboard: keras.callbacks.TensorBoard) -> bool:
    """Whether `profile_batch` is on. The callback has no public attribute for that."""
    return tensorboard._should_trace


def settle_monitor(callback: Any) -> None:
    """Resolves a monitoring callback's mode to min or max now, rather than at the end of its first epoch."""
    if callback.monitor_op is None:
        callback._set_monitor_op()
