"""Saves and loads the state of another library's iterator, in a form that needs no pickle."""

import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from trainer.data.stream import checksum

_METHODS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))


class Stateful(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]

    def save(self) -> Any:
        return _encoded(self.get())

    def load(self, saved: Any) -> None:
        self.set(_decoded(saved))

    def is_at(self, saved: Any) -> bool:
        return checksum(self.save()) == checksum(saved)


def of(holder: Any) -> Stateful | None:
    for getter, setter in _METHODS:
        if callable(getattr(holder, getter, None)) and callable(getattr(holder, setter, None)):
            return Stateful(getattr(holder, getter), getattr(holder, setter))
    return None


def _encoded(value: Any) -> Any:
    """A copy in which every list starts with a type tag. Raises TypeError for an unsupported type."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {key: _encoded(member) for key, member in value.items()}
        return ["dict", *([_encoded(key), _encoded(member)] for key, member in value.items())]
    if type(value) in (list, tuple, set):
        return [type(value).__name__, *map(_encoded, value)]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
        return copy.copy(value)
    if type(value).__module__ == "torch" and hasattr(value, "numpy"):
        return ["torch", value.numpy().copy()]
    raise TypeError(f"A checkpoint cannot hold a {type(value).__name__}.")


def _decoded(value: Any) -> Any:
    match value:
        case dict():
            return {key: _decoded(member) for key, member in value.items()}
        case ["dict", *items]:
            return {_decoded(key): _decoded(member) for key, member in items}
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["torch", array]:
            return sys.modules["torch"].from_numpy(array.copy())
        case [kind, *members]:
            return {"list": list, "tuple": tuple, "set": set}[kind](map(_decoded, members))
    return copy.copy(value)
