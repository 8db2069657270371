"""Splits a run's state into JSON and what is stored beside it, and joins them again. Nothing is pickled."""

import io
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from trainer.backend import files

_MARKS = {"__tensor__", "__array__", "__scalar__", "__growing__", "__items__"}
_SMALL_BYTES = 4096  # A smaller frozen tensor is stored inline: sharing it saves nothing and adds a dependency.


@attrs.frozen(eq=False)
class Growing:
    """A list of numbers that mostly only gets appended to. A save writes little more than what is new."""

    numbers: list[Any]


@attrs.frozen(eq=False)
class Frozen:
    """A tensor that is not expected to change. It is written again only if it has."""

    tensor: tf.Tensor


@attrs.define(eq=False)
class Snapshot:
    """A copy of the state. `tree` is JSON, with a placeholder for each entry of `tensors`, `frozen` and `lists`."""

    tree: Any = None
    tensors: dict[str, Any] = attrs.Factory(dict)
    frozen: dict[str, Any] = attrs.Factory(dict)
    lists: dict[str, list[Any]] = attrs.Factory(dict)


def check(value: Any, path: str) -> None:
    """Raises the TypeError that a save would. `path` names the value in the message."""
    _encode(value, path, Snapshot())


def encode(state: Any) -> Snapshot:
    """Snapshots the state. Tensors on an accelerator or another host are copied here; local ones are copy-on-write."""
    snapshot = Snapshot()
    with files.on_this_host():
        snapshot.tree = _encode(state, "", snapshot)
        snapshot.tensors = {key: tf.identity(tensor) for key, tensor in snapshot.tensors.items()}
        snapshot.frozen = {key: tf.identity(tensor) for key, tensor in snapshot.frozen.items()}
    return snapshot


def _encode(value: Any, path: str, snapshot: Snapshot) -> Any:
    def keep(place: dict[str, Any], member: Any) -> str:
        key = _free_key(path, snapshot)
        place[key] = member
        return key

    if isinstance(value, Frozen):
        is_small = value.tensor.shape.num_elements() * value.tensor.dtype.size < _SMALL_BYTES
        return {"__tensor__": keep(snapshot.tensors if is_small else snapshot.frozen, value.tensor)}
    if isinstance(value, tf.Tensor):
        return {"__tensor__": keep(snapshot.tensors, value)}
    if isinstance(value, Growing):
        return {"__growing__": keep(snapshot.lists, list(value.numbers))}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
        buffer = io.BytesIO()
        np.save(buffer, value, allow_pickle=False)
        mark = "__array__" if isinstance(value, np.ndarray) else "__scalar__"
        return {mark: keep(snapshot.tensors, tf.constant(buffer.getvalue()))}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        members = {key: _encode(member, f"{path}/{key}", snapshot) for key, member in value.items()}
        if _MARKS.isdisjoint(members):
            return members
        return {"__items__": [list(item) for item in members.items()]}
    if isinstance(value, list | tuple):
        return [_encode(member, f"{path}/{index}", snapshot) for index, member in enumerate(value)]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(
        f"A checkpoint cannot hold the {type(value).__name__} at {path.lstrip('/')}. "
        "get_state() may return JSON values (so dict keys are strings) and NumPy arrays of numbers or text."
    )


def _free_key(path: str, snapshot: Snapshot) -> str:
    """An unused key for `path`. A tensor bundle's names must be valid UTF-8 and not empty."""
    key = path.lstrip("/").encode(errors="backslashreplace").decode()
    while not key or key in snapshot.tensors or key in snapshot.frozen or key in snapshot.lists:
        key += "#"
    return key


def decode(snapshot: Snapshot) -> Any:
    """A tensor or an array that the snapshot lacks becomes None."""
    tensors = snapshot.tensors | snapshot.frozen

    def array(key: str) -> Any:
        return np.load(io.BytesIO(tensors[key].numpy()), allow_pickle=False)

    def join(value: Any) -> Any:
        match value:
            case {"__tensor__": key}:
                return tensors.get(key)
            case {"__array__": key}:
                return array(key) if key in tensors else None
            case {"__scalar__": key}:
                return array(key)[()] if key in tensors else None
            case {"__growing__": key}:
                return snapshot.lists[key]
            case {"__items__": items}:
                return {key: join(member) for key, member in items}
            case dict():
                return {key: join(member) for key, member in value.items()}
            case list():
                return [join(member) for member in value]
        return value

    return join(snapshot.tree)
