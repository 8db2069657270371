"""What the loop knows about data: a stream gives pages, and traced code takes batches out of a page."""

import contextlib
import functools
import itertools
import zlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import attrs
import keras
import numpy as np
import tensorflow as tf

from trainer.data.source import Description

FIRST_ROWS = 16


class OtherData(Exception):
    """The saved place does not belong to this data."""


class HostRows(NamedTuple):
    """Traced: this host's part of a global batch."""

    batch: Any
    counts: tf.Tensor
    """Each host's rows. Where this host has none, `batch` is padding."""
    is_even: bool
    """Whether every replica of every host gets a row."""


class PodRows(NamedTuple):
    """Traced: a global batch of which each host of a pod has an equal part."""

    parts: list[Any]
    devices: Sequence[str]


class OpenBatch(NamedTuple):
    """A batch of a step in progress."""

    tensors: Any
    row_numbers: np.ndarray | None
    """For examples, each row's index in what `data` returned."""


@attrs.frozen
class Form:
    """How a page holds its batches. Each form is traced once.

    gathered: whole arrays, dense or ragged, then a matrix of row numbers with a line for each batch.
    stacked: for each array of the batch, one with an extra first axis.
    boxed: a vector of opaque handles, for batches that are sparse, ragged or differ in shape.
    """

    layout: Literal["gathered", "stacked", "boxed"]
    spec: Any = attrs.field(eq=False)
    usual: bool = True
    """False for a rare shape, such as that of an epoch's last batch, which is not worth compiling for."""
    hosts: Literal["even", "uneven"] | None = None
    """None if the page has whole global batches. Else it has this host's rows, then a matrix of row counts."""
    pod: tuple[str, ...] = ()
    """A pod's host devices. The page lists each host's tensors in turn, and `spec` describes one host's part."""
    _text: str = attrs.field(init=False, default=attrs.Factory(lambda self: repr(self.spec), takes_self=True))

    @functools.cached_property
    def has_fixed_shapes(self) -> bool:
        """Whether all batches of the form are dense and alike, so that XLA compiles once for them."""
        return self.layout != "boxed" and all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(self.spec))

    def batch(self, tensors: Sequence[tf.Tensor], index: tf.Tensor) -> Any:
        """Traced: this process's rows of the page's batch `index`."""
        found = self.to_divide(tensors, index)
        if isinstance(found, PodRows):
            return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *found.parts)
        return found.batch if isinstance(found, HostRows) else found

    def to_divide(self, tensors: Sequence[tf.Tensor], index: tf.Tensor) -> Any:
        """Traced: batch `index`, ready to split over the replicas, as a global batch, `HostRows` or `PodRows`."""
        if self.hosts:
            return HostRows(self._unpack(tensors[:-1], index), tf.gather(tensors[-1], index), self.hosts == "even")
        if not self.pod:
            return self._unpack(tensors, index)
        parts, each = [], len(tensors) // len(self.pod)
        for host, device in enumerate(self.pod):
            with tf.device(device):
                parts.append(self._unpack(tensors[host * each : (host + 1) * each], index))
        return PodRows(parts, self.pod)

    def _unpack(self, tensors: Sequence[tf.Tensor], index: tf.Tensor) -> Any:
        if self.layout == "boxed":
            with tf.device("CPU:0"):
                box = [tf.gather(tensors[0], index)]
                spec = tf.OptionalSpec(tuple(tf.nest.flatten(self.spec, expand_composites=True)))
                parts = tf.nest.pack_sequence_as(spec, box, expand_composites=True).get_value()
                return tf.nest.pack_sequence_as(self.spec, parts, expand_composites=True)
        if self.layout == "gathered":
            *tensors, order = tensors
            index = tf.gather(order, index)
            if not self.has_fixed_shapes:
                return _gather_ragged(self.spec, tensors, index)
        return tf.nest.pack_sequence_as(self.spec, [tf.gather(tensor, index) for tensor in tensors])


def _gather_ragged(spec: Any, parts: Sequence[tf.Tensor], index: tf.Tensor) -> Any:
    """`tf.gather` would check all the row splits for each batch, and forget the sizes of uniform axes."""
    left, gathered = iter(parts), []
    for leaf in tf.nest.flatten(spec):
        values, entries, nested = next(left), index, []
        for splits in itertools.islice(left, getattr(leaf, "ragged_rank", 0)):
            starts, limits = tf.gather(splits, entries), tf.gather(splits, entries + 1)
            ranges = tf.ragged.range(starts, limits, row_splits_dtype=splits.dtype)
            entries = ranges.values
            nested.append(ranges.row_splits)
        gathered += [tf.gather(values, entries), *nested]
    return tf.nest.pack_sequence_as(spec, gathered, expand_composites=True)


@attrs.frozen(eq=False)
class Page:
    """The next `count` batches, from `start` on in `tensors`."""

    form: Form
    tensors: Sequence[tf.Tensor]
    start: int
    count: int
    ends_pass: bool
    order: np.ndarray | Sequence[np.ndarray] | None = None
    """For examples, the row numbers of the page's batches, a line for each."""
    recurs: bool = False
    """For boxed batches, whether their shapes come often enough to be worth compiling for."""
    shapes: frozenset[tuple] = frozenset()
    """For boxed batches, their distinct shapes. XLA compiles once for each."""

    def row_numbers(self, index: int) -> np.ndarray | None:
        """For indexable examples, the rows' indices in the user's data. `index` counts from 0, not from `start`."""
        return None if self.order is None else self.order[index]


class Stream(Protocol):
    """Batches, pass after pass. No page holds batches of two passes."""

    spec: Any
    """The shapes and types that `loss` must cope with."""
    length: int | None
    """Batches in a pass, where known."""
    endless: bool
    batch_size: int | None
    dataframe_columns: list[list[str]]
    """The column labels of each DataFrame."""
    uses_batch_size: bool
    """Whether the Trainer's `batch_size` makes the batches."""
    state_is_local: bool
    """Whether `get_state` differs from host to host."""
    waited_seconds: float
    """Total seconds that the caller has waited for this host's input."""

    @property
    def batches_left(self) -> int | None:
        """Batches left in the current pass, if known."""

    def peek(self) -> Any:
        """Returns the next batch without consuming it."""

    def preview(self) -> Page:
        """A page of the usual form that holds no batch to run, for compiling ahead."""

    def take(self, limit: int) -> Page:
        """A page of 1 to `limit` batches. `limit` also bounds prefetching, so it must not pass the next hook."""

    def commit(self) -> None:
        """Promises that `get_state` will not go back past the batches taken so far."""

    def finish_pass(self) -> None:
        """Says that the last batch of a training pass has run."""

    def hold(self) -> contextlib.AbstractContextManager[None]:
        """Pauses the data's Python code, at a point that depends only on the batches taken."""

    def caveats(self) -> list[str]:
        """Why a resumed run would not see the very same batches. Some causes show only once one has been read."""

    def describe(self) -> Description:
        """Describes the data without reading a batch."""

    def batch_checksum(self) -> int | None:
        """A checksum that workers at the same position share if they read the same batches."""

    def get_state(self, unread: int = 0) -> dict[str, Any]:
        """The place, as if the last `unread` batches had not been taken."""

    def set_state(self, state: dict[str, Any], progress: bool = False, strict: bool = False) -> None:
        """Call it before the first `take`. Data that has changed gets a warning, or if `strict` raises `OtherData`."""

    def close(self) -> None: ...


def rows(batch: Any) -> Any:
    """The number of rows in a batch: an int where the trace knows it, else a tensor."""
    leaf = next(leaf for leaf in tf.nest.flatten(batch) if leaf.shape.rank != 0)
    if leaf.shape.rank and leaf.shape[0] is not None:
        return leaf.shape[0]
    return leaf.nrows(tf.int32) if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0]


def cut(batch: Any, start: Any, stop: Any) -> Any:
    """Rows `start` to `stop` of a batch."""

    def one(tensor: Any) -> Any:
        if isinstance(tensor, tf.SparseTensor):
            begin, size = tf.cast([start], tf.int64), tf.cast([stop - start], tf.int64)
            rest = tensor.dense_shape[1:]
            part = tf.sparse.slice(tensor, tf.concat([begin, 0 * rest], 0), tf.concat([size, rest], 0))
            if not tf.executing_eagerly():
                part.set_shape([None, *tensor.shape[1:]])
            return part
        return tensor if tensor.shape.rank == 0 else tensor[start:stop]

    return tf.nest.map_structure(one, batch)


def first_rows(batch: Any) -> list[np.ndarray]:
    """A few rows of each dense part."""
    dense = [leaf for leaf in tf.nest.flatten(batch) if isinstance(leaf, tf.Tensor) and leaf.shape.rank]
    return [leaf[:FIRST_ROWS].numpy() for leaf in dense]


def to_floatx(tensor: Any) -> Any:
    return tf.cast(tensor, keras.config.floatx()) if tensor.dtype == tf.float64 else tensor


def checksum(arrays: Any) -> int:
    """A CRC-32 of any structure of arrays and tensors, sparse and ragged ones too."""
    total = 0
    for array in map(np.asarray, tf.nest.flatten(arrays, expand_composites=True)):
        if array.dtype == object:
            total = zlib.crc32(repr(array.tolist()).encode(), total)
        else:
            total = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, total)
    return total
