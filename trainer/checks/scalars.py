"""A scalar from `loss` or `add_loss` is assumed to be a mean over the rows. This finds those that are not."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.backend import graphs, internals
from trainer.backend.variables import Backup
from trainer.checks.watching import PER_EXAMPLE_FORM
from trainer.data.stream import rows
from trainer.model.built import Built
from trainer.traced.first_trace import Trace
from trainer.traced.objective import Objective
from trainer.traced.shares import cut
from trainer.weighted import terms_of

_DIVISIONS = {"Div", "DivNoNan", "RealDiv"}
_SHAPES_ONLY = {"OnesLike", "Rank", "Shape", "ShapeN", "Size", "ZerosLike"}
_ADDED, _MOST_ROWS, _REPEATS = -1, 8, 4
Key = tuple[str, int]
"""A name from `loss` and the index of its term, or a layer's name and `_ADDED`."""


def that_are_no_means(
    built: Built, objective: Objective, trace: Trace, batch: Any, adds_losses: bool
) -> Iterator[tuple[str | None, str]]:
    """Yields each such scalar's key in the result of `loss`, or None for an `add_loss` term, and a message."""
    scalars = _scalars(trace.result)
    found = {key for key, scalar in scalars.items() if _counts_by_value(scalar, trace.batch)}
    trials = _Trials(built, objective, batch)
    try:
        if scalars or adds_losses:
            found.update(trials.changed_by_splitting())
        if adds_losses:
            found.update(trials.changed_by_doubling())
    except (ValueError, tf.errors.InvalidArgumentError):
        pass  # The model has a fixed batch size, as a stateful RNN does.
    for name, is_added in sorted({(name, index == _ADDED) for name, index in found}):
        if is_added:
            message = (
                f"{name} has an add_loss term or an activity regularizer that is not a mean over the rows (a sum, "
                "say). When a batch is split, over replicas or by accumulate, the parts' terms are averaged, so a sum "
                "counts for less. Add a mean, such as ops.sum(x) / ops.shape(x)[0], times a constant."
            )
        else:
            message = (
                f"loss() returns {name!r} as a scalar that is not a mean over the rows (a sum or a masked mean, say), "
                f"so it changes when a batch is split. {PER_EXAMPLE_FORM} For a loss of the whole batch, such as Dice, "
                "compute it from tf.distribute.get_replica_context().all_gather(values, axis=0)."
            )
        yield None if is_added else name, message


def joined(first: Any, second: Any) -> Any:
    """One batch with the rows of both."""

    def join(one: Any, other: Any) -> Any:
        if isinstance(one, tf.SparseTensor):
            return tf.sparse.concat(0, [one, other])
        return one if one.shape.rank == 0 else tf.concat([one, other], 0)

    return tf.nest.map_structure(join, first, second)


def _scalars(values: dict[str, Any]) -> dict[Key, tf.Tensor]:
    terms = {(name, i): term.value for name, value in values.items() for i, term in enumerate(terms_of(value))}
    return {key: term for key, term in terms.items() if isinstance(term, tf.Tensor) and term.shape.rank == 0}


def _counts_by_value(scalar: tf.Tensor, batch: Any) -> bool:
    """Whether the graph masks or divides by the batch's values. `_Trials` misses that if its rows share one mask."""
    if not tf.is_symbolic_tensor(scalar):
        return False
    ops = [tensor.op for tensor in graphs.ancestors([scalar]).values()]
    divisors = [op.inputs[1] for op in ops if op.type in _DIVISIONS and op.inputs[1].shape.rank == 0]
    conditions = [op.inputs[0] for op in ops if op.type == "Where"]
    sources = graphs.ancestors([*divisors, *conditions], _SHAPES_ONLY)
    return any(id(leaf) in sources for leaf in tf.nest.flatten(batch, expand_composites=True))


class _Trials:
    """Eager calls of `loss` on a few rows. Each is repeated, to tell a difference from the noise of random layers."""

    def __init__(self, built: Built, objective: Objective, batch: Any) -> None:
        self._built, self._objective = built, objective
        self._size = min(int(rows(batch)), _MOST_ROWS)
        self._batch = cut(batch, 0, self._size)
        self._rounding = 1e-3 if built.policy.compute_dtype in ("float32", "float64") else 3e-2

    def changed_by_splitting(self) -> Iterator[Key]:
        """Scalars that change when the batch is split. In inference, so that BatchNormalization does not mix rows."""
        if self._size < 2:
            return
        wholes = self._values([self._batch] * _REPEATS, False)
        for middle in {self._size // 2, min(2, self._size - 1)}:
            edges = [0, middle, self._size]
            parts = self._values([cut(self._batch, *span) for span in itertools.pairwise(edges)], False)
            for key, whole in wholes.items():
                if len(parts[key]) == 2:
                    gap = np.average(parts[key], weights=np.diff(edges)) - whole[0]
                    if abs(gap) > 1e-6 + self._rounding * abs(whole[0]) + 8 * np.ptp(whole):
                        yield key

    def changed_by_doubling(self) -> Iterator[Key]:
        """`add_loss` terms that change when each row is repeated. A sum doubles; means and batch statistics do not."""
        once = self._values([self._batch] * _REPEATS, True)
        twice = self._values([joined(self._batch, self._batch)] * _REPEATS, True)
        for key, values in once.items():
            if key[1] == _ADDED and twice[key]:
                noise = max(np.ptp(values), np.ptp(twice[key]))
                if abs(np.mean(twice[key]) - np.mean(values)) > 1e-6 + self._rounding * abs(values[0]) + 3 * noise:
                    yield key

    def _values(self, batches: list[Any], training: bool) -> dict[Key, list[float]]:
        found = collections.defaultdict(list)
        with Backup(self._built.variables().values()):
            for batch in batches:
                for key, scalar in _scalars(self._objective.values(batch, training)).items():
                    found[key].append(float(scalar))
                added: dict[Key, float] = collections.defaultdict(float)
                for layer in self._built.layers:
                    for term in internals.added_losses([layer]):
                        added[layer.name, _ADDED] += float(tf.reduce_sum(term))
                for key, total in added.items():
                    found[key].append(total)
        return found
