"""Packs ready-made batches into pages."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from trainer.backend.data_internals import shape_of
from trainer.backend.hardware import HOST, Hardware
from trainer.data import pod
from trainer.data.hosts import Agreed
from trainer.data.recurring import Recurring
from trainer.data.source import Batch, Source, with_rows
from trainer.data.stream import Form, Page

_MOST_BATCHES = 128
_STRING_BYTES = 256  # A guess.


class Packer:
    """Stacks batches that have the usual (first batch's) shapes, which XLA can compile. Others are boxed."""

    def __init__(self, source: Source, hardware: Hardware, training: bool, is_part: bool) -> None:
        """`is_part` says that the source gives only one host's part of each global batch."""
        self._source = source
        self._hardware = hardware
        self._is_part = is_part
        self._specs = tf.nest.flatten(source.spec)
        self._stackable = all(map(_differs_in_rows_alone, self._specs))
        self.shapes: list[tuple[int, ...]] | None = None
        """The leaf shapes of the usual batch."""
        self._usual: Form | None = None
        varies_in_shape = not self._stackable and all(map(_is_dense, self._specs))
        self.recurring = Recurring() if varies_in_shape and training else None

    def sent_ahead(self, leaves: list[Any]) -> list[Any]:
        """On the prefetch thread: copies a batch to a single accelerator, overlapping the transfer with training."""
        if not self._stackable or self._hardware.device == HOST:
            return leaves
        with tf.device(self._hardware.device):
            return [tf.identity(leaf) for leaf in leaves]

    def learn_usual_shapes(self, first: Batch) -> None:
        if self.shapes is None:
            shapes = [leaf.shape.as_list() for leaf in first.leaves]
            self._take_as_usual(_resized(shapes, first.own_rows, self._source.usual_rows))

    def set_state(self, state: dict[str, Any], old_size: int | None, new_size: int | None) -> None:
        """Restores the usual shapes, so that a resumed run compiles the same steps."""
        if state.get("shapes") and (old_size == new_size or not self._is_part):
            shapes = _resized(state["shapes"], old_size, new_size)
            self._take_as_usual(_resized(shapes, shapes[0][0] if shapes[0] else None, self._source.usual_rows))
        if self.recurring and "recurring" in state and old_size == new_size:
            self.recurring.set_state(state["recurring"])

    def capacity(self, leaves: list[Any]) -> int:
        """How many batches like this one a page holds."""
        size = 0
        for part in tf.nest.flatten(leaves, expand_composites=True):
            size += part.shape.num_elements() * (_STRING_BYTES if part.dtype == tf.string else part.dtype.size)
        return min(max(self._hardware.page_bytes // max(size, 1), 1), _MOST_BATCHES)

    def blank(self, first: Batch) -> Page:
        if self._usual is None:
            page = Page(Form("boxed", self._odd_spec(first.leaves)), box([first.leaves]), 0, 0, False)
        else:
            zeros = [tf.zeros(shape, spec.dtype) for shape, spec in zip(self.shapes or (), self._specs, strict=True)]
            page = Page(self._usual, self._stack([zeros]), 0, 0, False)
        has_counts = self._is_part and self._hardware.workers > 1
        return _with_counts(page, np.ones((1, self._hardware.workers), np.int32), True) if has_counts else page

    def alike(self, batches: list[Batch]) -> list[Batch]:
        """The first batch, and those after it that have the same form and fit in its page."""
        if not batches:
            return []
        batches = batches[: self.capacity(batches[0].leaves)]
        kind = self._odd_spec(batches[0].leaves), self._recurs(batches[0])
        for index, batch in enumerate(batches[1:], 1):
            if (self._odd_spec(batch.leaves), self._recurs(batch)) != kind:
                return batches[:index]
        return batches

    def pack(self, batches: list[Batch], ends_pass: bool, agreed: Agreed | None) -> Page:
        """The batches must come from `alike`. `agreed` has each worker's row count for each batch."""
        is_even = agreed is None or agreed.is_even
        leaves = [batch.leaves for batch in batches]
        order = [batch.indices for batch in batches if batch.indices is not None] or None
        spec = self._odd_spec(leaves[0])
        if not is_even:
            spec = tf.nest.map_structure(with_rows, spec or self._source.spec)
        if spec is None:
            assert self._usual is not None
            page = Page(self._usual, self._stack(leaves), 0, len(batches), ends_pass, order)
        else:
            form = Form("boxed", spec, usual=self._usual is None and is_even)
            recurs = is_even and self._recurs(batches[0])
            shapes = frozenset(tuple(map(shape_of, batch)) for batch in leaves)
            page = Page(form, box(leaves), 0, len(batches), ends_pass, order, recurs, shapes)
        return _with_counts(page, agreed.counts, is_even) if agreed else page

    def _take_as_usual(self, shapes: Sequence[Sequence[int]]) -> None:
        if not self._stackable or len(shapes) != len(self._specs):
            return
        pairs = list(zip(self._specs, shapes, strict=True))
        if all(with_rows(spec).shape.is_compatible_with(shape) for spec, shape in pairs):
            self.shapes = [tuple(shape) for shape in shapes]
            specs = [tf.TensorSpec(shape, spec.dtype) for spec, shape in pairs]
            self._usual = Form("stacked", tf.nest.pack_sequence_as(self._source.spec, specs))
            if not self._is_part:
                self._usual = pod.spread(self._usual, self._hardware)

    def _recurs(self, batch: Batch) -> bool:
        return self.recurring is not None and self.recurring.includes(batch)

    def _odd_spec(self, leaves: list[Any]) -> Any:
        """The spec for a batch of unusual shapes, or None for a usual one."""
        for spec, leaf in zip(self._specs, leaves, strict=True):
            if spec.dtype is not leaf.dtype and spec.dtype != leaf.dtype:
                raise TypeError(
                    f"{self._source.name} began with a {spec}, but now gives a {leaf.dtype}. Keep to one type."
                )
        if self._usual is not None and list(map(shape_of, leaves)) == self.shapes:
            return None
        if self._hardware.always_xla and all(isinstance(leaf, tf.Tensor) for leaf in leaves):
            specs = [tf.TensorSpec.from_tensor(leaf) for leaf in leaves]
        else:
            specs = [self._fitted(spec, leaf) for spec, leaf in zip(self._specs, leaves, strict=True)]
        return tf.nest.pack_sequence_as(self._source.spec, specs)

    def _fitted(self, spec: Any, leaf: Any) -> tf.TypeSpec:
        """Relaxes `spec` to fit `leaf`: a fixed row count becomes the leaf's, and other differing axes become None."""
        if spec.shape.is_compatible_with(leaf.shape):
            return spec
        if spec.shape.rank and spec.shape[0] is not None:
            spec = with_rows(spec, leaf.shape[0])
        if (common := spec.most_specific_common_supertype([tf.type_spec_from_value(leaf)])) is None:
            raise TypeError(f"{self._source.name} began with a {spec}, but now gives a {type(leaf).__name__}.")
        return common

    def _stack(self, batches: list[list[tf.Tensor]]) -> list[tf.Tensor]:
        filler = []
        if self._hardware.strategy is None:  # XLA may compile the whole loop, so pad pages to one length.
            filler = batches[:1] * (self.capacity(batches[0]) - len(batches))
        pod_hosts = self._usual.pod if self._usual else ()
        with tf.device(batches[0][0].device if pod_hosts else self._hardware.device):
            stacked = [tf.raw_ops.Pack(values=leaves) for leaves in zip(*batches, *filler, strict=True)]
        return pod.sent(stacked, pod_hosts) if pod_hosts else stacked


def _resized(shapes: Sequence[Sequence[int]], old: int | None, new: int | None) -> list[list[int]]:
    return [[new, *shape[1:]] if new and shape and shape[0] == old else list(shape) for shape in shapes]


def _with_counts(page: Page, counts: np.ndarray, is_even: bool) -> Page:
    with tf.device(HOST):
        tensors = [*page.tensors, tf.constant(counts)]
    return attrs.evolve(page, form=attrs.evolve(page.form, hosts="even" if is_even else "uneven"), tensors=tensors)


def _is_dense(spec: tf.TypeSpec) -> bool:
    return isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None


def _differs_in_rows_alone(spec: tf.TypeSpec) -> bool:
    return _is_dense(spec) and spec.shape[1:].is_fully_defined()


def box(batches: list[list[Any]]) -> list[tf.Tensor]:
    """Wraps each batch in an Optional variant. The raw op is five times as fast as `tf.experimental.Optional`."""
    with tf.device(HOST):
        are_dense = all(isinstance(leaf, tf.Tensor) for leaf in batches[0])  # Flattening is slow, and then needless.
        parts = batches if are_dense else [tf.nest.flatten(leaves, expand_composites=True) for leaves in batches]
        return [tf.raw_ops.Pack(values=[tf.raw_ops.OptionalFromValue(components=each) for each in parts])]
