"""An update of some rows of a table. The optimizer runs as it is, on views of the table and of its slots."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.backend import internals, optimizer_internals
from trainer.backend.variables import raw, read


class Rows(NamedTuple):
    """Which rows of a table the lines of a gradient are for. Shapes are static, so the last lines are unused zeros."""

    ids: tf.Tensor
    """Every id that was read, sorted, with its repeats."""
    lines: tf.Tensor
    """The line of the gradient for each of the `ids`."""


def summed(slices: tf.IndexedSlices, size: int) -> tuple[Rows, tf.Tensor]:
    """The gradient with a line for each distinct id. An optimizer would square the slices of a repeat one by one."""
    ids = tf.clip_by_value(tf.cast(slices.indices, tf.int32), 0, size - 1)  # A step with others is never applied.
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
