"""Sparse updates of embedding tables. The unmodified optimizer runs on views of the table's and its slots' rows."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.backend import internals, optimizer_internals
from trainer.backend.variables import raw, read


class Rows(NamedTuple):
    """Maps a deduplicated gradient's lines to table rows. Shapes are static, so its last lines are zero padding."""

    ids: tf.Tensor
    """Every id that was looked up, sorted, including duplicates."""
    lines: tf.Tensor
    """The line of the gradient for each of the `ids`."""


def summed(slices: tf.IndexedSlices, size: int) -> tuple[Rows, tf.Tensor]:
    """Sums the slices of duplicate ids, which an optimizer would otherwise square separately."""
    ids = tf.clip_by_value(tf.cast(slices.indices, tf.int32), 0, size - 1)  # Out-of-range ids make a bad step anyway.
    count = tf.size(ids)
    order = tf.argsort(ids, stable=True)
    ids = tf.gather(ids, order)
    is_new = tf.concat([[True], ids[1:] != ids[:-1]], 0)[:count]
    lines = tf.cumsum(tf.cast(is_new, tf.int32)) - 1
    return Rows(ids, lines), tf.math.unsorted_segment_sum(tf.gather(slices.values, order), lines, count)


@contextlib.contextmanager
def only_rows_move(variables: Sequence[Any], rows: Rows | None, gradient: tf.Tensor) -> Iterator[None]:
    """Inside it a table and its slots have the gradient's shape. Rows whose gradient is all zeros keep their values.

    With no `rows` the gradient is the whole table's.
    """
    if rows is None:
        before = [read(variable) for variable in variables]
    else:
        distinct = tf.maximum(tf.math.unsorted_segment_max(rows.ids, rows.lines, tf.size(rows.ids)), 0)
        before = [internals.read_rows(raw(variable), distinct) for variable in variables]
    with contextlib.ExitStack() as stack:
        pairs = zip(variables, before, strict=True)
        views = [stack.enter_context(optimizer_internals.viewed_as(variable, value)) for variable, value in pairs]
        yield

    moves = tf.reduce_any(gradient != 0, axis=1, keepdims=True)
    for variable, old, view in zip(variables, before, views, strict=True):
        new = tf.where(moves, view.tensor, old)
        if rows is None:
            variable.assign(new)
        else:  # A repeated id is written several times, with one value.
            raw(variable).scatter_update(tf.IndexedSlices(tf.gather(new, rows.lines), rows.ids))
