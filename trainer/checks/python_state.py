"""The Python values that the user's objects hold, in a form that shows whether they have changed."""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.backend import patching
from trainer.model import hyperparameters, inventory

_SHORT = 256  # Longer collections are treated as data.


def reads_noted(module: Any, names: set[str], among: set[str] | None = None) -> contextlib.AbstractContextManager:
    """Records in `names` which of the attributes `among` are read. The default is all but the module's methods."""
    kind = type(module)
    constants = [name for name in dir(kind) if isinstance(getattr(kind, name), int | float | str)]
    own = {*inventory.attributes(module), *constants} if among is None else among

    def on_read(read: Callable, owner: Any, name: str) -> Any:
        if owner is module and name in own:
            names.add(name)
        return read(owner, name)

    return patching.wrapped(kind, "__getattribute__", on_read)


def plain_or_id(value: Any) -> Any:
    """A value to compare. Objects compare by identity, as a trace does not see a variable being replaced."""
    return repr(value) if isinstance(value, numbers.Number | str) else id(value)


def contents(value: Any) -> Any:
    """Like `plain_or_id`, but it also detects a change inside a dict, a list or a record of plain values."""
    try:
        return hyperparameters.as_json(value)
    except hyperparameters.NotPlain:
        return id(value)


def running_values(owners: Mapping[str, Any]) -> dict[str, Any]:
    """A snapshot of Python counters and lists among the owners' attributes, by names such as "module.steps"."""
    found: dict[str, Any] = {}
    keras_own = vars(keras.Layer(name="blank"))  # Such as `built`.
    for owner, instance in owners.items():
        for name, value in (dict(vars(type(instance))) | inventory.attributes(instance)).items():
            if not (isinstance(instance, keras.Layer) and name in keras_own):
                found.update(_running_values(f"{owner}.{name}", value))
    return found


def _running_values(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, numbers.Number):
        yield name, repr(value)
    elif isinstance(value, np.ndarray) and value.size <= _SHORT:
        yield name, value.tobytes()
    elif isinstance(value, list | dict) and len(value) <= _SHORT:
        members = dict(enumerate(value)) if isinstance(value, list) else value
        yield name, sum(map(tf.is_symbolic_tensor, members.values()))
        for key, member in members.items():
            if isinstance(member, numbers.Number):
                yield f"{name}[{key!r}]", repr(member)
