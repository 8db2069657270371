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
    """These must not get the hook again."""
    rates: Backup
    """The learning rates as the hook left them. The run assigns them, and so saves them like any other hook's."""


def begin_training(
    wrappers: Sequence[stock.Wrapper], model: keras.Model, params: dict[str, Any]
) -> list[keras.callbacks.Callback]:
    """Calls `on_train_begin` on the callbacks that need no run, and returns them."""
    ahead = itertools.takewhile(lambda each: not _restores(each), wrappers)  # The rest must see the restored model.
    early = [each for each in ahead if not each.needs_a_run]
    for each in early:
        each.connect(model, params)
    for each in early:
        each.begin()
    return [each.callback for each in early]


def begin_epoch(
    callbacks: list[keras.callbacks.Callback], model: keras.Model, epoch: int, seed: int | None
) -> BegunEpoch | None:
    """Does nothing if every `on_epoch_begin` is Keras's own, as none of those affects a trace or the data."""
    if all(is_stock(callback.on_epoch_begin) for callback in callbacks):
        return None
    rates = optimizer_internals.rate_variables(held_parts(model))
    with Backup(rates), contextlib.nullcontext() if seed is None else seeds.borrowed(seed):
        logs: dict[str, Any] = {}
        for callback in callbacks:
            callback.on_epoch_begin(epoch, logs)
        return BegunEpoch(callbacks, Backup(rates))


def knows_first_epoch(wrappers: Sequence[stock.Wrapper]) -> bool:
    return not any(map(_restores, wrappers))


def _restores(wrapper: stock.Wrapper) -> bool:
    return isinstance(wrapper.callback, keras.callbacks.BackupAndRestore)
