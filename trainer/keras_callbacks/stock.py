"""Wraps one Keras callback for a run. The subclasses handle the stock callbacks that need special care."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer import traits
from trainer.backend import callback_internals, compile_internals, files
from trainer.backend.subclassing import is_stock, overrides
from trainer.callback import Run
from trainer.keras_callbacks.attributes import Attributes
from trainer.masking import masked

Rename = Callable[[str], str]
_Callback = keras.callbacks.Callback
_BATCH_HOOKS = {
    "train": ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end"),
    "test": ("on_test_batch_begin", "on_test_batch_end"),
}


class Wrapper:
    kind: Any = _Callback
    unsaved: tuple[str, ...] = ("min_delta",)  # A monitor flips this value's sign on first use in each process.
    writes_files = False

    def __init__(self, callback: Any) -> None:
        self.callback = callback
        self._attributes = Attributes(callback, self.unsaved if isinstance(callback, _STOCK) else ())
        self._has_begun = False

    @property
    def needs_a_run(self) -> bool:
        """Whether `on_train_begin` must wait for the run, which decides if the callback runs and how it resumes."""
        return type(self) not in (Wrapper, _History)

    def affects_the_trace(self, model: keras.Model) -> bool:
        """Whether the callback must begin before the trace, even if it `needs_a_run`."""
        return False

    def takes_part(self, run: Run, learner: Any) -> bool:
        return not self.writes_files or (run.is_chief and not run.is_trial)

    def has_batch_hooks(self, phase: str) -> bool:
        """Whether it must be called around each batch of "train" or "test"."""
        base = self.kind if self.has_idle_batch_hooks() else _Callback
        return any(overrides(self.callback, hook, base) for hook in _BATCH_HOOKS[phase])

    def has_idle_batch_hooks(self) -> bool:
        """Whether the batch hooks of its stock class do nothing, with its present settings."""
        return False

    def get_state(self, rename: Rename) -> dict[str, Any]:
        """`rename` turns the name of a log into one that is the same in every process."""
        return self._attributes.get_state()

    def connect(self, model: keras.Model, params: dict[str, Any]) -> None:
        if not self._has_begun:
            self.callback.set_model(model)
            self.callback.set_params(params)

    def begin(self) -> None:
        if not self._has_begun:
            self.callback.on_train_begin({})
            self._has_begun = True

    def resume(self, state: dict[str, Any], rename: Rename) -> None:
        """Replaces `begin` on a resume. `on_train_begin` still runs, as it may open files or create unsaved objects."""
        self.begin()
        self._attributes.set_state(state)
        if isinstance(self.callback, _MONITORS) and self.callback.best is not None:
            callback_internals.settle_monitor(self.callback)

    def close(self) -> None:
        """Releases resources, which matters after an error, when no Keras hook is called."""


class _ModelCheckpoint(Wrapper):
    kind = keras.callbacks.ModelCheckpoint
    writes_files = True

    def has_idle_batch_hooks(self) -> bool:
        return self.callback.save_freq == "epoch"


class _BackupAndRestore(_ModelCheckpoint):
    kind = keras.callbacks.BackupAndRestore

    def takes_part(self, run: Run, learner: Any) -> bool:
        """Not if the run has a directory and checkpoints: it then resumes by itself, from the exact step."""
        arguments = run.settings["trainer"]
        if run.is_trial or (arguments["run_dir"] is not None and arguments["checkpoint_every"] is not None):
            return False
        if arguments["schedule"] is not None:
            raise ValueError(
                "BackupAndRestore would not restore the place in this run's schedule. Give run_dir instead, from "
                "which the run resumes by itself."
            )
        return True


class _TensorBoard(Wrapper):
    kind = keras.callbacks.TensorBoard
    unsaved = callback_internals.TENSORBOARD_PROFILER_STATE
    writes_files = True

    def has_idle_batch_hooks(self) -> bool:
        return self.callback.update_freq == "epoch" and not callback_internals.profiles(self.callback)

    def affects_the_trace(self, model: keras.Model) -> bool:
        """A traced `tf.summary` captures the default writer, which on several workers only the chief has."""
        has_workers = isinstance(compile_internals.strategy_of(model), tf.distribute.MultiWorkerMirroredStrategy)
        return self.callback.update_freq != "epoch" and not model.run_eagerly and not has_workers


class _CSVLogger(Wrapper):
    """On a resume, truncates the file to its size at the checkpoint and appends. A finished run never truncates."""

    kind = keras.callbacks.CSVLogger
    unsaved = ("append", "append_header", "keys")
    writes_files = True

    def takes_part(self, run: Run, learner: Any) -> bool:
        self._rewinds = not run.already_finished
        return super().takes_part(run, learner)

    def get_state(self, rename: Rename) -> dict[str, Any]:
        path, keys = self.callback.filename, self.callback.keys
        size = files.size(path) if files.exists(path) else 0
        return super().get_state(rename) | {
            "path": masked(path),
            "size": size,
            "keys": keys and list(map(rename, keys)),
        }

    def resume(self, state: dict[str, Any], rename: Rename) -> None:
        logger, appends = self.callback, self.callback.append
        is_the_same_file = masked(logger.filename) == state["path"] and files.exists(logger.filename)
        if self._rewinds and is_the_same_file and files.size(logger.filename) > state["size"]:
            with files.replacing(logger.filename) as scratch:
                Path(scratch).write_bytes(files.read(logger.filename)[: state["size"]])
        logger.append = True
        super().resume(state, rename)
        logger.append, logger.keys = appends, state["keys"] and list(map(rename, state["keys"]))

    def close(self) -> None:
        if self.callback.csv_file is not None:
            self.callback.csv_file.close()


class _History(Wrapper):
    kind = keras.callbacks.History
    unsaved = ("history",)

    def get_state(self, rename: Rename) -> dict[str, Any]:
        columns = {rename(name): list(filter(_can_be_saved, column)) for name, column in self.callback.history.items()}
        return super().get_state(rename) | {"history": columns}

    def resume(self, state: dict[str, Any], rename: Rename) -> None:
        super().resume(state, rename)
        self.callback.history = {rename(name): list(column) for name, column in state["history"].items()}


def _can_be_saved(value: Any) -> bool:
    """A callback may put anything in the logs."""
    return isinstance(value, float | int | str | tf.Tensor | None) or (
        isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU"
    )


class _SwapEMAWeights(Wrapper):
    kind = keras.callbacks.SwapEMAWeights

    def takes_part(self, run: Run, learner: Any) -> bool:
        """Not if the Trainer already swaps in the averaged weights, for validation and the hooks that follow it."""
        averages = any(member.optimizer.use_ema for member in learner.optimizers.members)
        return traits.of(run.module).takes_own_steps or not averages


class TerminateOnNaN(Wrapper):
    """The Trainer's step checks the loss, so this runs only for a bad one. With a custom step it runs every batch."""

    kind = keras.callbacks.TerminateOnNaN
    is_checked_by_the_step = False

    def takes_part(self, run: Run, learner: Any) -> bool:
        self.is_checked_by_the_step = not traits.of(run.module).takes_own_steps
        return True

    def has_idle_batch_hooks(self) -> bool:
        return self.is_checked_by_the_step


_MONITORS = (keras.callbacks.EarlyStopping, keras.callbacks.ReduceLROnPlateau, keras.callbacks.ModelCheckpoint)
_SPECIAL = (_ModelCheckpoint, _BackupAndRestore, _TensorBoard, _CSVLogger, _History, _SwapEMAWeights, TerminateOnNaN)
_STOCK = (*_MONITORS, *(special.kind for special in _SPECIAL))


def wrapped(callback: keras.callbacks.Callback) -> Wrapper:
    return next((special for special in _SPECIAL if isinstance(callback, special.kind)), Wrapper)(callback)


def own_hooks(owner: Any) -> list[str]:
    """The names of the owner's hooks that are user code, not Keras's."""
    return [name for name in dir(owner) if name.startswith("on_") and not is_stock(getattr(owner, name))]


def begins_batches(callback: keras.callbacks.Callback) -> bool:
    return any(overrides(callback, hook, _Callback) for hook in ("on_train_batch_begin", "on_batch_begin"))


def resets_metrics(callback: Any) -> bool:
    """Whether a batch hook's code mentions `reset_metrics`, as it does to get per-batch losses."""
    hooks = (getattr(callback, hook, None) for hooks in _BATCH_HOOKS.values() for hook in hooks)
    return any("reset_metrics" in hook.__code__.co_names for hook in hooks if hook and hasattr(hook, "__code__"))


def choose_modes(callbacks: list[Any], metrics: dict[str, Any]) -> None:
    """Resolves mode="auto" for an uncompiled model, where Keras has no compiled metrics to get the direction from."""
    for callback in callbacks:
        if isinstance(callback, _MONITORS) and callback.mode == "auto":
            name = callback.monitor.removeprefix("val_")
            direction = callback_internals.direction(metrics.get(name))
            if direction == "up" or (direction is None and name.endswith(("acc", "accuracy", "auc"))):
                callback.mode = "max"
            elif direction == "down" or name.endswith(("loss", "error")):
                callback.mode = "min"
