"""Fits a saved iterator to a mix that has gained or lost sources, as `sample_from_datasets` does at a weight of 0.

A saved iterator names each of its parts by a path of stages. That of a mix's second source begins, for example,
"Iterator::Root::BatchV2::DirectedInterleave[1]". So a source's place is moved by renaming its parts.
"""

import copy
import functools
import re
import zlib
from typing import Any

import tensorflow as tf

from trainer.backend import data_internals
from trainer.data.tf_data import stages

_MIX = re.compile(rb"(?:.*\|)?(Iterator::[^@]*?::DirectedInterleave)@@", re.DOTALL)
_SOURCE = re.compile(rb"(Iterator::[^@|]*::DirectedInterleave):data_input_impl_empty(\[\d+\])")
_ANYWHERE = b"<source>"


class Mix:
    """The sources of a pipeline's last mix, each identified by a checksum of its data and stages."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.lone_source: Any = None
        """In a pipeline that no longer mixes, the stage that was one of the sources."""
        self.warnings: list[str] = []
        self._dataset = dataset
        self._saved: dict[str, Any] = {}
        self._set_aside: dict[str, tf.Tensor] = {}  # The states of dropped sources, in case they return.

    @functools.cached_property
    def _sources(self) -> list[str]:
        mix = next(filter(stages.is_mix, stages.walk(self._dataset)), None)
        names = [_name(source) for source in stages.inputs(mix)[1:]] if mix is not None else []
        return [f"{name}-{names[:index].count(name)}" for index, name in enumerate(names)]

    @functools.cached_property
    def _stages(self) -> dict[str, Any]:
        """Every stage by checksum name. Without a mix, any stage may be a source of an earlier or later run's mix."""
        return {f"{_name(stage)}-0": stage for stage in stages.walk(self._dataset)}

    def get_state(self) -> dict[str, Any]:
        return {
            "sources": self._sources,
            "stages": [] if self._sources else list(self._stages),
            "aside": self._set_aside,
        }

    def set_state(self, saved: dict[str, Any] | None) -> bool:
        """Returns whether the sources have changed."""
        if not saved:
            return False
        self._saved, self._set_aside = saved, dict(saved["aside"])
        if saved["sources"] and not self._sources:
            self._sources = [name for name in self._stages if name in [*saved["sources"], *self._set_aside]][:1]
            self.lone_source = self._stages[self._sources[0]] if self._sources else None
        return self._sources != saved["sources"]

    def refitted(self, saved: tf.Tensor, fresh: tf.Tensor) -> tf.Tensor:
        """Fits `saved` to the current sources. The mix itself and new sources take `fresh`, an unread state."""
        before, now = list(data_internals.state_parts(saved)), list(data_internals.state_parts(fresh))
        path, old = _path_of_mix(now), self._saved["sources"]
        if not old:  # The saved pipeline had no mix, so everything upstream of it was one source.
            old = [name for name in self._sources if name in self._saved["stages"]][:1]
            whole = path.rpartition(b"::")[0] + b"::"
            before = [part for part in before if whole not in part.metadata] + _renamed(before, whole, path + b"[0]::")
        if [name[:8] for name in old] == [name[:8] for name in self._sources] and set(old).isdisjoint(self._sources):
            return data_internals.state_from_parts(before)  # They read the same examples, with other code.
        places = {name: list(data_internals.state_parts(state)) for name, state in self._set_aside.items()}
        places |= {name: _renamed(before, b"%s[%d]" % (path, index), _ANYWHERE) for index, name in enumerate(old)}
        if any(name not in places for name in self._sources) and not set(old) <= set(self._sources):
            self.warnings.append("mixes a new or changed source in place of another. It is read from its start.")
        parts = [part for part in before if path not in part.metadata]
        parts += [part for part in now if path in part.metadata and path + b"[" not in part.metadata]
        for index, name in enumerate(self._sources):
            own = b"%s[%d]" % (path, index)
            if name in places and not places[name]:
                raise ValueError("That source has ended, or the stages after the mix have changed.")
            parts += _renamed(places.pop(name), _ANYWHERE, own) if name in places else _renamed(now, own, own)
        self._set_aside = {name: data_internals.state_from_parts(place) for name, place in places.items() if place}
        return data_internals.state_from_parts(parts)


def has_ended_source(state: tf.Tensor) -> bool:
    """Whether a mix's source has ended. The state omits it, so once loaded the mix may wait on it for ever."""
    keys = [part.metadata for part in data_internals.state_parts(state)]
    sources = [path + index for each in keys for path, index in _SOURCE.findall(each)]
    return not all(any(source in each for each in keys) for source in sources)


def _name(source: Any) -> str:
    made_of = [(type(stage).__name__, str(stages.setting(stage, "buffer_size"))) for stage in stages.walk(source)]
    nodes = [node for stage in stages.walk(source) for graph in stages.traces(stage) for node in graph.get_operations()]
    constants = [node.get_attr("value").SerializeToString() for node in nodes if node.type == "Const"]
    single = [each for stage in stages.walk(source) if stages.is_a(stage, "_TensorDataset") for each in _values(stage)]
    # Shards in different folders often have the same names.
    paths = [min(each.numpy().flat, default=b"") for each in stages.slices(source) if each.dtype == tf.string]
    halves = [stages.selection(source), single, paths], [made_of, constants]  # Which examples it reads, and how.
    return "".join(f"{zlib.crc32(repr(half).encode()):08x}" for half in halves)


def _values(stage: Any) -> list[Any]:
    tensors = [tensor for tensor in data_internals.stage_tensors(stage) if tensor.dtype != tf.variant]
    return [tf.reshape(tensor, [-1])[:8].numpy().tolist() for tensor in tensors]


def _path_of_mix(parts: list[Any]) -> bytes:
    paths = [found[1] for part in parts if (found := _MIX.match(part.metadata.partition(b"@@")[0] + b"@@"))]
    if not paths:
        raise ValueError("The mix is not being read.")
    return min(paths, key=len)


def _renamed(parts: list[Any], old: bytes, new: bytes) -> list[Any]:
    found = [copy.copy(part) for part in parts if old in part.metadata]
    for part in found:
        part.metadata = part.metadata.replace(old, new)
    return found
