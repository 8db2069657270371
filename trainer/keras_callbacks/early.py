"""The hooks that `fit` calls before it traces the step or reads the data, so that all that they change counts.

`fit_keras` calls them before the run is set up, also in a run that will resume, whose trace must be the same.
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
    """What the run needs of an early `on_epoch_begin` when it gets to its first step."""

    callbacks: list[keras.callbacks.Callback]
    """These must not get it again, nor the first `on_train_batch_begin`."""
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
    """Also begins its first batch. Keras's own `on_epoch_begin` hooks alone can wait, as none affects a trace."""
    begins_batch = any(map(stock.begins_batches, callbacks))
    if not begins_batch and all(is_stock(callback.on_epoch_begin) for callback in callbacks):
        return None
    rates = optimizer_internals.rate_variables(held_parts(model))
    with Backup(rates), contextlib.nullcontext() if seed is None else seeds.borrowed(seed):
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
