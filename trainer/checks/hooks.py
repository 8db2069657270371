"""Hooks that nothing would call, and changes made by hooks that the traced step would never see."""

import contextlib
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from trainer import arguments
from trainer.backend import optimizer_internals
from trainer.callback import Callback
from trainer.checks import python_state
from trainer.messages import warn
from trainer.model.built import Built

_HOOKS = sorted(name for name in vars(Callback) if name.startswith("on_"))
# Attributes that Keras's own methods set, as when a callback calls model.predict.
_BOOKKEEPING = {"built", "compiled", "steps_per_execution", "stop_training", "stop_evaluating", "stop_predicting"}


def check_callbacks(callbacks: Iterable[Callback]) -> None:
    for callback in callbacks:
        kind = type(callback)
        if callback.every is not None:
            arguments.to_count(callback.every, f"{kind.__name__}.every")
        elif kind.on_step is not Callback.on_step:
            warn(f"{kind.__name__}.on_step will not run while `every` is None. Set every = 1 to follow each step.")
        for name in dir(kind):
            if name.startswith("on_") and name not in _HOOKS:
                warn(f"{kind.__name__}.{name} is not a hook, so nothing calls it. The hooks are {', '.join(_HOOKS)}.")


@contextlib.contextmanager
def rates_unchanged(hook: str, optimizers: Sequence[Any]) -> Iterator[None]:
    """Raises if the hook assigns a learning rate, which the next step would overwrite."""

    def rates() -> list[Any]:
        return [rate.numpy() for rate in optimizer_internals.rate_variables(optimizers)]

    before = rates()
    yield
    if not np.array_equal(rates(), before):
        raise ValueError(
            f"A callback's {hook} set optimizer.learning_rate, which the schedule sets anew at each step. "
            "Set run.rate_scale instead."
        )


@contextlib.contextmanager
def scheduled_unchanged(hook: str, built: Built) -> Iterator[None]:
    def states() -> dict[str, Any]:
        return {name: (id(each), id(each.schedule), float(each)) for name, each in built.scheduled.items()}

    before = states()
    yield
    after = states() if before else {}
    for name, state in before.items():
        if after.get(name) != state:
            raise ValueError(
                f"A callback's {hook} changed module.{name}, a Scheduled, which its first schedule sets anew at each "
                "step. For a value that a hook sets, make a tf.Variable(..., trainable=False) in build()."
            )


@contextlib.contextmanager
def contents_unchanged(hook: str, module: Any, attributes: Iterable[str], reader: str) -> Iterator[None]:
    """Warns if the hook changes an attribute that `reader` read. No error, as the changed part may be unused."""
    before = {name: python_state.contents(getattr(module, name, None)) for name in attributes}
    yield
    for name, old in before.items():
        if python_state.contents(getattr(module, name, None)) != old:
            warn(
                f"A callback's {hook} changed module.{name}, but {reader} has read it, and keeps the old value. "
                "Make it a tf.Variable(..., trainable=False), read that in loss() or in the dataset's last map, and "
                "change it with .assign()."
            )


@contextlib.contextmanager
def constants_unchanged(
    hook: str, module: Any, attributes: Iterable[str], layers: Sequence[Any], optimizers: Sequence[Any]
) -> Iterator[None]:
    """Raises if the hook changes a Python value that the trace has baked in as a constant."""
    assign = "Make it a Scheduled, or a tf.Variable(..., trainable=False) made in build() and changed with .assign()"

    def constants() -> Iterator[tuple[str, str, dict[str, Any]]]:
        """Yields (owner's name, advice, values)."""
        yield "module", assign, {name: python_state.plain_or_id(getattr(module, name, None)) for name in attributes}
        for layer in layers:
            yield layer.name, assign, plain_attributes(layer)
        for optimizer in optimizers:
            yield "optimizer", "Change it between two calls of fit", plain_attributes(optimizer)

    before = list(constants())
    yield
    for (owner, way_out, old), (_, _, new) in zip(before, constants(), strict=True):
        for name in old.keys() & new.keys():
            if repr(old[name]) != repr(new[name]):
                raise ValueError(
                    f"A callback's {hook} changed {owner}.{name}, but the step was traced with its old value and would "
                    f"keep that. {way_out}."
                )


def plain_attributes(owner: Any) -> dict[str, Any]:
    """The numbers, booleans and strings among an object's public attributes."""
    return {
        name: value
        for name, value in getattr(owner, "__dict__", {}).items()
        if name[0] != "_" and isinstance(value, numbers.Number | str) and name not in _BOOKKEEPING
    }
