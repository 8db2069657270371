"""Gradient accumulation. Each replica adds up its own batches, and a step's last batch all-reduces the totals."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from trainer.backend.variables import is_statistic, is_total, per_replica, read, sum_dtype
from trainer.model.optimizers import Group
from trainer.traced.columns import Plan
from trainer.traced.replicas import Replicas, Share


class _Total:
    """One replica's total over the batches of a step."""

    def __init__(self, shape: Any, dtype: Any, join: Any = tf.add) -> None:
        self._variable, self._join = per_replica(shape, dtype), join

    def add(self, part: Any, is_first_batch: tf.Tensor) -> None:
        self.set(tf.where(is_first_batch, part, self._join(self.get(), part)))

    def get(self) -> Any:
        return read(self._variable)

    def set(self, total: Any) -> None:
        self._variable.assign(total)


class _TableTotal(_Total):
    """The total of an embedding table's sparse gradient. It holds only the rows looked up, so it grows."""

    def __init__(self, table: Any) -> None:
        super().__init__([None, table.shape[1]], table.dtype)
        self._ids, self._shape = per_replica([None], tf.int32), table.shape
        self._is_dense = False  # True if the gradient is dense, as when the table is tied to an output layer.

    def add(self, part: Any, is_first_batch: tf.Tensor) -> None:
        self._is_dense = not isinstance(part, tf.IndexedSlices)
        if self._is_dense:
            self.set(tf.cond(is_first_batch, lambda: part, lambda: read(self._variable) + part))
            return
        kept = tf.where(is_first_batch, 0, tf.size(read(self._ids)))
        values = tf.concat([read(self._variable)[:kept], part.values], 0)
        self.set(tf.IndexedSlices(values, tf.concat([read(self._ids)[:kept], tf.cast(part.indices, tf.int32)], 0)))

    def get(self) -> Any:
        if self._is_dense:
            return tf.ensure_shape(read(self._variable), self._shape)
        return tf.IndexedSlices(read(self._variable), read(self._ids), tf.constant(self._shape.as_list()))

    def set(self, total: Any) -> None:
        if isinstance(total, tf.IndexedSlices):
            self._ids.assign(total.indices)
            total = total.values
        self._variable.assign(total)


class Accumulator:
    def __init__(self, groups: Sequence[Group], replicas: Replicas, width: int, terms: int, sliced: set[int]) -> None:
        """`width` is the length of the sums vector. `sliced` has the ids of tables that may get `IndexedSlices`."""
        self._replicas = replicas
        self._sums, self._term_weights = _Total([width], sum_dtype()), _Total([terms], sum_dtype())
        self._gradients = {group.key: [self._total(each, sliced) for each in group.variables] for group in groups}
        self._changes = [(variable, _Total(variable.shape, variable.dtype)) for variable in replicas.write_only]

    @contextlib.contextmanager
    def holding_back_changes(self, share: Share, plan: Plan) -> Iterator[None]:
        """Wraps `loss`. Defers this replica's updates to metrics and moving statistics to the step's all-reduce."""
        before = []
        for variable, change in self._changes:
            old = read(variable)
            earlier = tf.where(plan.is_first_batch > 0, tf.zeros_like(old), change.get())
            before.append((old, earlier, start := old + earlier))
            variable.assign(start)
        yield
        for (variable, change), (old, earlier, start) in zip(self._changes, before, strict=True):
            new = read(variable)
            counts = share.counted > 0 if is_total(variable) or tf.is_tensor(share.busy) else True
            change.set(tf.where(counts & (new != start), new - old, earlier))  # inf - inf is NaN.
            variable.assign(old)

    def add(
        self, groups: Sequence[Group], sums: tf.Tensor, gradients: list[list[Any]], plan: Plan
    ) -> tuple[tf.Tensor, list[list[Any]]]:
        """Accumulates a batch. Returns the running totals, which are all-reduced if the batch closes the step."""
        pairs = [(self._sums, sums)]
        for group, own in zip(groups, gradients, strict=True):
            pairs += zip(self._gradients[group.key], own, strict=True)
        self._add([(total, part) for total, part in pairs if part is not None], plan, self._changes)
        totals = iter([None if part is None else total.get() for total, part in pairs])
        return next(totals), [[next(totals) for _ in own] for own in gradients]

    def add_term_weights(self, weights: tf.Tensor, plan: Plan) -> None:
        self._add([(self._term_weights, weights)], plan, [])

    def term_weights(self) -> tf.Tensor:
        """Each term's weight over the whole step, once all its batches have been through `add_term_weights`."""
        return self._term_weights.get()

    def _add(self, pairs: list[tuple[_Total, Any]], plan: Plan, changes: list[tuple[Any, _Total]]) -> None:
        for total, part in pairs:
            total.add(part, plan.is_first_batch > 0)

        def all_reduce() -> None:
            totals = [*(change for _, change in changes), *(total for total, _ in pairs)]
            for total, value in zip(totals, self._replicas.all_sum([each.get() for each in totals]), strict=True):
                total.set(value)
            for variable, change in changes:  # A metric moves by the sum, and a statistic by the mean.
                variable.assign_add(change.get() if is_total(variable) else change.get() / self._replicas.count)

        if self._replicas.count > 1:
            self._replicas.switch(tf.cast(plan.is_last_batch, tf.int32), [tuple, all_reduce], has_collectives=True)

    def _total(self, variable: Any, sliced: set[int]) -> _Total:
        if is_statistic(variable):
            return _Total([self._replicas.count, *variable.shape], variable.dtype, tf.maximum)
        return _TableTotal(variable) if id(variable) in sliced else _Total(variable.shape, variable.dtype)
