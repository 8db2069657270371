"""Finds what a module holds: its variables, metrics and scheduled values, wherever it keeps them."""

import collections
import inspect
import itertools
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from trainer.backend import internals
from trainer.backend.variables import raw
from trainer.scheduled import Scheduled

RECORD = "_trainer_built"
"""The one attribute that the Trainer adds to a module, beside `model`."""

_PLAIN = (str, bytes, int, float, types.NoneType)
_NO_STATE = (*_PLAIN, type, types.ModuleType, types.FunctionType, types.MethodType, tf.data.Dataset, keras.Optimizer)
_KNOWN_HOLDERS = (keras.Metric, keras.random.SeedGenerator, tf.Module, tf.random.Generator)
_DATA_LIBRARIES = ("builtins", "numpy", "pandas", "scipy", "sklearn", "logging", "trainer", "keras", "tensorflow")
_LONG, _SAMPLE = 1000, 16
_MOST_GROUPS = 100  # More containers than this in one are taken for data.


def attributes(value: Any) -> dict[str, Any]:
    """An instance's attributes, from its `__dict__` and its `__slots__`."""
    found = {}
    for base in type(value).__mro__:
        for name, member in vars(base).items():
            if inspect.ismemberdescriptor(member) and not name.startswith("__") and hasattr(value, name):
                found[name] = getattr(value, name)
    found |= getattr(value, "__dict__", {})
    found.pop(RECORD, None)
    return found


def members(module: Any, kind: Any) -> dict[str, Any]:
    """The attributes of one kind, and those nested in lists, tuples or dicts, as "name/key"."""

    def under(path: str, value: Any, depth: int = 3) -> Iterator[tuple[str, Any]]:
        if isinstance(value, kind):
            yield path, value
        elif depth and isinstance(value, dict) and _may_hold_state(value.values()):
            for key, member in value.items():
                yield from under(f"{path}/{key}", member, depth - 1 if len(value) <= _MOST_GROUPS else 0)
        elif depth and isinstance(value, list | tuple) and _may_hold_state(value):
            yield from under(path, dict(enumerate(value)), depth)

    return dict(pair for name, value in attributes(module).items() for pair in under(name, value))


def metrics_of_layers(layers: Iterable[keras.Layer], known: Iterable[keras.Metric]) -> dict[str, keras.Metric]:
    """The layers' metrics by attribute name, numbered on collision. Keras's own names differ between processes."""
    seen = set(map(id, known))
    by_name = collections.defaultdict(list)
    for layer in layers:
        if not layer.metrics:
            continue
        for name, metric in members(layer, keras.Metric).items():
            if id(metric) not in seen and not name.startswith(internals.KERAS_OWN_METRICS):
                seen.add(id(metric))
                by_name[name.lstrip("_")].append(metric)
    found = {}
    for name, metrics in by_name.items():
        for index, metric in enumerate(metrics):
            found[f"{name}/{index}" if len(metrics) > 1 else name] = metric
    return found


def variables_under(value: Any, seen: set[int], depth: int = 3) -> Iterator[Any]:
    """The variables under a value, each once, through at most `depth` objects of classes that it does not know.

    `tf.train.Checkpoint` would miss those in lists, dicts and seed generators.
    """
    if isinstance(value, _NO_STATE) or id(value) in seen:
        return
    seen.add(id(value))
    library = type(value).__module__.partition(".")[0]
    parts: Iterable[Any] = ()
    if isinstance(value, keras.Variable | tf.Variable):
        if raw(value) is value or id(raw(value)) not in seen:
            seen.add(id(raw(value)))
            yield value
    elif isinstance(value, Scheduled):
        parts = [value.variable]
    elif isinstance(value, Mapping) and library != "numpy":  # np.load reads lazily.
        parts = value.values() if _may_hold_state(value.values()) else ()
    elif isinstance(value, list | tuple):
        parts = value if _may_hold_state(value) else ()
    elif isinstance(value, keras.Layer):
        # Keras's order comes first, so that a change to its private attributes does not rename what a checkpoint holds.
        parts = [*value.variables, *value.metrics_variables, *internals.all_layers(value), *vars(value).values()]
    elif isinstance(value, _KNOWN_HOLDERS):
        parts = attributes(value).values()
    elif depth and library not in _DATA_LIBRARIES:
        parts = attributes(value).values()
        depth -= 1
    for part in parts:
        yield from variables_under(part, seen, depth)


def _may_hold_state(items: Collection[Any]) -> bool:
    """A long collection is assumed to be data, unless its first items hold layers or variables."""
    if len(items) <= _LONG:
        return True
    for item in itertools.islice(items, _SAMPLE):
        if isinstance(item, keras.Layer) or any(True for _ in variables_under(item, set())):
            return True
    return False
