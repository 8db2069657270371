"""A module's hyperparameters: its public attributes that are plain values."""

import contextlib
import dataclasses
import enum
import hashlib
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from trainer.masking import masked
from trainer.model import inventory

_SHORT = 32  # A longer list is treated as data.
_MOST_ELEMENTS, _MOST_MEMBERS = 1 << 22, 1 << 16  # A digest samples a larger array, or a longer list, evenly.
_GROUPS = dict | list | tuple | set | frozenset


class NotPlain(TypeError):
    pass


def names(module: Any) -> list[str]:
    """The names of the hyperparameters, including class attributes. Call it before `build` adds attributes."""
    of_classes = [name for base in reversed(type(module).__mro__) for name in vars(base)]
    every = dict.fromkeys([*of_classes, *inventory.attributes(module)])
    public = [name for name in every if not name.startswith("_") and name != "model"]
    return [name for name, value in _attributes(module, public) if _comparable(value, most=1) is not NotPlain]


def values(module: Any, names: list[str]) -> dict[str, Any]:
    """The named attributes that have a JSON form, in that form."""
    found = {}
    for name, value in _attributes(module, names):
        with contextlib.suppress(NotPlain):
            found[name] = as_json(value)
    return found


def comparable(module: Any, names: list[str]) -> dict[str, Any]:
    """Like `values`, with secrets masked, and a short digest for each array, set or long list."""
    found = {name: _comparable(value) for name, value in _attributes(module, names)}
    return masked({name: value for name, value in found.items() if value is not NotPlain})


def _attributes(module: Any, names: list[str]) -> Iterator[tuple[str, Any]]:
    held = inventory.attributes(module)
    for name in names:  # Fall back on the class, not the instance, so that no property runs.
        yield name, held[name] if name in held else getattr(type(module), name, NotPlain)


def _comparable(value: Any, most: int = _MOST_ELEMENTS) -> Any:
    with contextlib.suppress(NotPlain):
        return as_json(value)
    digest = hashlib.sha256()
    try:
        for piece in _pieces(value, most, depth=6):
            digest.update(piece)
    except NotPlain:
        return NotPlain
    size = "x".join(map(str, getattr(value, "shape", ()))) or (len(value) if isinstance(value, _GROUPS) else "some")
    return f"{size} values with the digest {digest.hexdigest()[:8]}"


def _pieces(value: Any, most: int, depth: int) -> Iterator[bytes]:
    """Bytes to hash, sampled from about `most` elements. They are the same in every process."""
    if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
        value = np.asarray(value)
    if isinstance(value, np.ndarray):
        elements = np.asarray(value).flat[:: -(-value.size // most) or 1]
        yield repr(value.shape).encode()
        yield from _pieces(elements.tolist(), most, depth) if value.dtype.hasobject else [elements.tobytes()]
        return
    value = _fields(value)
    if not isinstance(value, _GROUPS):
        yield value if isinstance(value, bytes) else ascii(as_json(value, depth=0)).encode() + b","
        return
    if not depth:
        raise NotPlain
    if isinstance(value, dict):
        value = list(value.items())
    members = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
    sample = members[:: -(-len(members) // min(most, _MOST_MEMBERS)) or 1]
    yield b"[%d" % len(members)
    for member in sample:
        yield from _pieces(member, max(most // len(sample), 2), depth - 1)


def _fields(value: Any) -> Any:
    """A record, such as a dataclass, as a dict. Anything else as it is."""
    if dataclasses.is_dataclass(value) or attrs.has(type(value)) or type(value).__name__.endswith("Namespace"):
        return NotPlain if isinstance(value, type) else inventory.attributes(value)
    return value


def as_json(value: Any, depth: int = 4) -> Any:
    """Numbers, strings, paths, enums, and short lists and records of those. Anything else raises `NotPlain`."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None:
        return None
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        number = float(value)
        return number if np.isfinite(number) else str(number)
    if isinstance(value, str | os.PathLike):
        return str(value)
    value = _fields(value)
    if isinstance(value, np.lib.npyio.NpzFile):  # A mapping that reads its file.
        raise NotPlain
    if not depth or not isinstance(value, Mapping | list | tuple) or len(value) > _SHORT:
        raise NotPlain
    if isinstance(value, Mapping):
        return {str(key): as_json(member, depth - 1) for key, member in value.items()}
    return [as_json(member, depth - 1) for member in value]
