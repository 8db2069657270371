"""A Keras callback has no `get_state`, so its plain attributes and its variables are saved as its state."""

import collections
import functools
import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.backend.variables import read
from trainer.masking import masked

_SCALARS = {bool, int, float, type(None)}
_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "deque": collections.deque}
_LARGE, _SAMPLED = 2**18, 4096  # Elements. A large array that the callback was given is most likely data.
_FEW = 64


class _NotPlain(Exception):
    pass


class Attributes:
    """Saves and restores a callback's attributes. Create it before the callback's first hook.

    Attributes that hooks changed are restored. The rest are settings, which a script may edit before it resumes.
    """

    def __init__(self, callback: keras.callbacks.Callback, unsaved: Collection[str]) -> None:
        self._callback, self._unsaved = callback, {"params", "_model", *unsaved}
        self._was_used = getattr(callback, "params", None) is not None
        self._initial = {name: _fingerprint(value) for name, value in self._attributes().items()}

    def get_state(self) -> dict[str, dict[str, Any]]:
        state: dict[str, dict[str, Any]] = {"changed": {}, "unchanged": {}, "variables": {}}
        for name, value in self._attributes().items():
            if variables := self._own_variables(value):
                state["variables"][name] = list(map(read, variables))
                continue
            is_unchanged = not self._has_changed(name)
            if is_unchanged and _size(value) > _FEW:  # Data or a setting.
                continue
            try:
                state["unchanged" if is_unchanged else "changed"][name] = _encoded(value, name)
            except _NotPlain:
                continue
        return state

    def set_state(self, state: dict[str, dict[str, Any]]) -> None:
        """Also restores values saved as unchanged if a hook has since changed them, or the callback was used before."""
        held = vars(self._callback)
        moved = {name: each for name, each in state["unchanged"].items() if self._was_used or self._has_changed(name)}
        for name, saved in (state["changed"] | moved).items():
            try:
                _encoded(held.get(name), name)
            except _NotPlain:  # The attribute now holds a live object, such as a file from `on_train_begin`.
                continue
            held[name] = _filled(held.get(name), _decoded(saved))
        for name, values in state["variables"].items():
            variables = self._own_variables(held.get(name))
            if [tuple(each.shape) for each in variables] == [tuple(each.shape) for each in values]:
                for variable, value in zip(variables, values, strict=True):
                    variable.assign(value)

    def _has_changed(self, name: str) -> bool:
        held = vars(self._callback)
        return name in held and (name not in self._initial or _fingerprint(held[name]) != self._initial[name])

    def _own_variables(self, value: Any) -> list[Any]:
        """The value's variables, except the model's, which the checkpoint has anyway."""
        found = _variables(value)
        known = set(map(id, getattr(self._callback.model, "variables", ()))) if found else ()
        return [variable for variable in found if id(variable) not in known]

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._callback).items() if name not in self._unsaved}


def _variables(value: Any) -> list[Any]:
    """The variables of a variable, a metric or a layer, or of a list or a dict of those."""
    if isinstance(value, keras.Variable | tf.Variable):
        return [value]
    if isinstance(value, keras.Metric | keras.Layer):
        return value.variables
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    found = itertools.takewhile(bool, map(_variables, members))  # A long list of numbers is not walked.
    return [variable for variables in found for variable in variables]


def _encoded(value: Any, name: str) -> Any:
    """A copy that a checkpoint can hold. A secret counts as not plain, so it is neither saved nor overwritten."""
    if isinstance(value, str | int) and _is_secret(value, name):
        raise _NotPlain
    if type(value) in _SCALARS or type(value) is str:
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        return value.copy()
    if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
        return value
    if isinstance(value, dict):
        return {"dict": [[_encoded(key, ""), _encoded(member, str(key))] for key, member in value.items()]}
    for kind, container in _CONTAINERS.items():
        if type(value) is container:
            is_numbers = set(map(type, value)) <= _SCALARS  # Such as a loss for each step: long, and copied often.
            return {kind: list(value) if is_numbers else [_encoded(member, name) for member in value]}
    raise _NotPlain


@functools.lru_cache(4096, typed=True)
def _is_secret(value: str | int, name: str) -> bool:
    return bool(masked(value, name) != value)


def _decoded(saved: Any) -> Any:
    if not isinstance(saved, dict):
        return saved
    ((kind, members),) = saved.items()
    if kind == "dict":
        return {_decoded(key): _decoded(member) for key, member in members}
    return _CONTAINERS[kind](map(_decoded, members))


def _filled(held: Any, value: Any) -> Any:
    """Refills `held` in place if it is a matching container, as the script may hold a reference to it."""
    if isinstance(held, dict | set) and isinstance(held, type(value)):
        held.clear()
        held.update(value)
    elif isinstance(held, list | collections.deque) and type(held) is type(value):
        held.clear()
        held.extend(value)
    else:
        return value
    return held


def _fingerprint(value: Any) -> Any:
    """A token that stays equal while the value is unchanged. It copies no large array."""
    if isinstance(value, np.ndarray):
        sample = value if value.size <= _LARGE else value.flat[:: value.size // _SAMPLED]
        return id(value), hash(sample.tobytes())
    if isinstance(value, dict):
        return {key: _fingerprint(member) for key, member in value.items()}
    if type(value) in _CONTAINERS.values():
        return list(value) if set(map(type, value)) <= {*_SCALARS, str} else list(map(_fingerprint, value))
    return value if isinstance(value, str | int | float | np.generic | None) else id(value)


def _size(value: Any) -> int:
    if isinstance(value, str):  # A long string counts as large: it may hide a secret that masking misses, as in a URL.
        return 1 if re.fullmatch(r"[\w ]{0,16}", value) else _FEW + 1
    if isinstance(value, np.ndarray | tf.Tensor):
        return int(np.prod(value.shape))
    if isinstance(value, Mapping):
        value = list(value.values())
    if type(value) in _CONTAINERS.values():
        return len(value) if len(value) > _FEW else sum(map(_size, value))
    return 1
