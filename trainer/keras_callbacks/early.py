"""The hooks that `model.fit` calls before it traces the step or reads data, so that their changes take effect.

`fit_keras` calls them before the run is set up, even for a resumed run, whose trace must be the same.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras

from trainer.backend import optimizer_internals, seeds
from trainer.backend.held_optimizers import held_parts
from trainer.backend.subclassing import is_stock
from trainer.backend.variables import Backup
from trainer.keras_callbacks import stock


class BegunEpoch(NamedTuple):
    """The effects of an early `on_epoch_begin`, which the run applies at its first step."""

    callbacks: list[keras.callbacks.Callback]
    """The callbacks that already got the first `on_epoch_begin` and `on_train_batch_begin`."""
    rates: Backup
    """The learning rates as the hooks left them. The run assigns them, and so saves them like any other hook's."""


def begin_training(
    wrappers: Sequence[stock.Wrapper], model: keras.Model, params: dict[str, Any]
) -> list[keras.callbacks.Callback]:
    """Calls `on_train_begin` on the callbacks that need no run, and returns them."""
    ahead = list(itertools.takewhile(lambda each: not _restores(each), wrappers))  # The rest see the restored model.
    early = [each for each in wrappers if (each in ahead and not each.needs_a_run) or each.affects_the_trace(model)]
    for each in early:
        each.connect(model, params)
    for each in early:
        each.begin()
    return [each.callback for each in early]


def begin_epoch(
    callbacks: list[keras.callbacks.Callback], model: keras.Model, epoch: int, seed: int | None
) -> BegunEpoch | None:
    """Begins the first epoch and batch. None if only stock hooks would run, as those cannot affect the trace."""
    begins_batch = any(map(stock.begins_batches, callbacks))
    if not begins_batch and all(is_stock(callback.on_epoch_begin) for callback in callbacks):
        return None
    rates = optimizer_internals.rate_variables(held_parts(model))
    with Backup(rates), contextlib.nullcontext() if seed is None else seeds.temporarily_seeded(seed):
        logs: dict[str, Any] = {}
        for callback in callbacks:
            callback.on_epoch_begin(epoch, logs)
        logs = {}
        for callback in callbacks:
            callback.on_train_batch_begin(0, logs=logs)
        return BegunEpoch(callbacks, Backup(rates))


def knows_first_epoch(wrappers: Sequence[stock.Wrapper]) -> bool:
    return not any(map(_restores, wrappers))


def _restores(wrapper: stock.Wrapper) -> bool:
    return isinstance(wrapper.callback, keras.callbacks.BackupAndRestore)
