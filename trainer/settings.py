"""The Trainer's arguments: their types, defaults, conversion and validation."""

import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

import attrs
import tensorflow as tf

from trainer import arguments, keras_callbacks, migration_hints, scheduled
from trainer.callback import Callback
from trainer.messages import suggest
from trainer.model import optimizer_templates


class _Default(str):
    """Distinguishes the default value from the same string passed explicitly."""


DEFAULT_OPTIMIZER = _Default("adam")


def _devices(value: Any) -> str | int | tuple[int, ...]:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    if isinstance(value, numbers.Real):
        return arguments.to_count(value, "devices")
    if isinstance(value, str) or not hasattr(value, "__len__") or not 0 < len(value) == len(set(value)):
        raise ValueError(f'devices must be "auto", a count, or a list of different indices; got {value!r}.')
    return tuple(arguments.to_count(index, "Each index in devices", least=0) for index in value)


def _strategy(value: Any) -> Any:
    if value is not None and not hasattr(value, "num_replicas_in_sync"):
        raise TypeError(f"strategy must be a tf.distribute.Strategy; got {value!r}. Or leave it out, and give devices.")
    return value


def _members(value: Any) -> list[Any]:
    """The values of a dict, or else the value alone."""
    if isinstance(value, Mapping) and value:
        return list(value.values())
    return [value]


def _optimizer(value: Any) -> Any:
    for optimizer in _members(value):
        optimizer_templates.check_form(optimizer)
    return value


def _schedule(value: Any) -> Any:
    for schedule in _members(value):
        if schedule is not None and schedule != {}:
            scheduled.check_form(schedule)
    return value


def _update(value: Any) -> Any:
    if value is None:
        return None
    turns = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not turns or not all(isinstance(turn, str) or callable(turn) for turn in turns):
        raise TypeError(
            f"update must be a function of the step, a key of the optimizer dict, or a list of those; got {value!r}."
        )
    return turns


def _splits(value: Any) -> tuple[str, ...]:
    splits = (value,) if isinstance(value, str) else tuple(value or ())
    for split in splits:
        if not isinstance(split, str) or not re.fullmatch(r"\w[\w.-]*", split) or split in ("train", "checkpoints"):
            raise ValueError(
                f'validate_on takes names of splits other than "train", such as ("val", "ood"); got {split!r}.'
            )
    return tuple(dict.fromkeys(splits))


def _path(value: Any, name: str = "run_dir") -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise TypeError(f"{name} must be a path; got {value!r}.")
    return os.path.expanduser(os.fspath(value))


def _start_from(value: Any) -> str | tuple[str, str | int] | None:
    if not isinstance(value, tuple | list):
        return _path(value, "start_from")
    if len(value) != 2 or value[0] is None:
        raise ValueError(
            f'start_from must be a path, or a pair such as ("runs/a", "best") or ("runs/a", 1200); got {value!r}.'
        )
    path, which = str(_path(value[0], "start_from")), value[1]
    if which is None:
        return path
    return path, which if isinstance(which, str) else arguments.to_count(which, "The step in start_from")


def _callbacks(value: Any) -> tuple[Callback, ...]:
    if value is None:
        return ()
    callbacks = keras_callbacks.adapted(list(value) if hasattr(value, "__iter__") else [value])
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise TypeError(
                f"callbacks must be instances of trainer.Callback or keras.callbacks.Callback; got {callback!r}. "
                "callbacks.Lambda wraps functions."
            )
    return callbacks


class _KnownNames:
    def __new__(cls, *positional: Any, **options: Any) -> Any:
        if "__attrs_attrs__" in vars(cls):  # A user's plain subclass may take arguments of its own.
            known = [field.name for field in attrs.fields(cls) if field.init]  # type: ignore[arg-type]
            for name in options:
                if name not in known:
                    raise TypeError(
                        f"Trainer has no argument {name!r}. {migration_hints.hint_for_argument(name, known)}"
                    )
        return super().__new__(cls)


@attrs.define(kw_only=True, eq=False)
class Settings(_KnownNames):
    """The fields' docstrings are the help of the `tf-trainer` command."""

    accelerator: str = arguments.choice("auto", "auto", "cpu", "gpu", "tpu")
    """auto, cpu, gpu or tpu."""
    devices: int | tuple[int, ...] | str = attrs.field(default="auto", converter=_devices)
    """A count, or a list of indices. auto is every GPU or TPU core, or one CPU."""
    strategy: tf.distribute.Strategy | None = attrs.field(default=None, converter=_strategy)
    precision: str | None = arguments.choice(None, "float32", "mixed_bfloat16", "mixed_float16")
    """float32, mixed_bfloat16 or mixed_float16. If not given, Keras's global policy."""
    compile: str = arguments.choice("auto", "auto", "xla", "graph", "eager")
    """auto, xla, graph or eager."""
    max_epochs: int | None = arguments.count(None)
    """Epochs to train. The first limit that is reached ends the run. With no limit, it lasts one epoch."""
    max_steps: int | None = arguments.count(None)
    """Steps to train. A step is one update of the optimizer."""
    max_time: str | None = arguments.interval(None, "time")
    """A time limit, such as "2 h". The run then saves and pauses."""
    steps_per_epoch: int | None = arguments.count(None)
    """Steps in an epoch. The data carries on from one epoch to the next, without restarting."""
    batch_size: int | None = arguments.count(None)
    """The global batch size for arrays, 32 if not given. A dataset brings its own."""
    shuffle: bool = arguments.flag(True)
    """Whether to shuffle training arrays."""
    overfit_batches: int | None = arguments.count(None)
    """Trains and validates on only this many training batches, to see whether the model can learn at all."""
    optimizer: Any = attrs.field(default=DEFAULT_OPTIMIZER, converter=_optimizer)
    schedule: Any = attrs.field(default=None, converter=_schedule)
    update: Any = attrs.field(default=None, converter=_update)
    accumulate: int = arguments.count(1)
    """Batches in a step."""
    clip_norm: float | None = arguments.number(None)
    """Clips each step's gradient to this global norm."""
    lazy_embeddings: bool = arguments.flag(False)
    """Whether to update only the embedding rows that a step looked up, as in LazyAdam."""
    shard_optimizer: bool = arguments.flag(False)
    """Whether to shard the optimizer's slots across the replicas."""
    max_bad_steps: int = arguments.count(0, least=0)
    """How many consecutive bad steps (not finite, or a spike) are skipped before the run stops."""
    spike_factor: float | None = arguments.number(None, validator=attrs.validators.optional(attrs.validators.gt(1)))
    """A step is also bad if its gradient norm is over this many times the usual one."""
    seed: int | None = arguments.count(None, least=0, most=2**32 - 1)
    """The random seed. If not given, one is drawn and saved with the run."""
    run_dir: str | os.PathLike | None = attrs.field(default=None, converter=_path)
    """The directory that the run saves to and resumes from. If not given, a new folder in runs/."""
    start_from: str | os.PathLike | tuple[str, str | int] | None = attrs.field(default=None, converter=_start_from)
    """A run to branch from, alone or with "best" or a step; or a checkpoint's folder."""
    log_every: int | str | None = arguments.interval(100, "steps")
    """Steps between points in TensorBoard."""
    validate_every: int | str = arguments.interval("1 epoch", "steps", "epochs", optional=False)
    """Steps between validations, or an interval such as "2 epochs". Each adds a row to the history."""
    validate_on: tuple[str, ...] = attrs.field(default=("val",), converter=_splits)
    """The splits to validate on."""
    validation_steps: int | None = arguments.count(None)
    """The most batches to read from each validation split."""
    checkpoint_every: int | str | None = arguments.interval("5 min", "steps", "epochs", "time")
    """Steps between checkpoints, or an interval such as "1 epoch" or "10 min"."""
    keep_checkpoints: int = arguments.count(3)
    """How many of the newest checkpoints are kept."""
    progress: bool = arguments.flag(True)
    """Whether to show progress on standard output."""
    callbacks: tuple[Callback, ...] | list[Callback] = attrs.field(default=(), converter=_callbacks)

    def __attrs_post_init__(self) -> None:
        if isinstance(self.schedule, Mapping):
            for key in self.schedule:
                self._check_key("schedule", key, "A dict of schedules needs a dict of optimizers.")
        for turn in self.update or ():
            if isinstance(turn, str):
                self._check_key("update", turn, "Give a dict of optimizers, or a function of the step.")

    def _check_key(self, argument: str, key: str, hint: str) -> None:
        keys = list(self.optimizer) if self.has_optimizer_for_each_model else []
        if key not in keys:
            hint = suggest(key, keys) if keys else hint
            raise ValueError(f"{argument} has the key {key!r}, which names no optimizer. {hint}")

    @property
    def has_optimizer_for_each_model(self) -> bool:
        return isinstance(self.optimizer, Mapping)

    def changed(self, **changes: Any) -> "Settings":
        return Settings(**{field.name: getattr(self, field.name) for field in attrs.fields(Settings)} | changes)
