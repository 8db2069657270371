"""What `Module.loss` returns, as a total and a weight for each term. Every mean is their ratio."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from trainer.backend import internals
from trainer.backend.variables import sum_dtype
from trainer.data.stream import rows
from trainer.traced import corrections
from trainer.traced.float64 import Narrowing
from trainer.traced.penalties import Penalties
from trainer.traced.values import flat, is_selection, read
from trainer.weighted import Term, Weighted, terms_of

_LEAST_WEIGHT = 1e-20  # Replaces a weight of 0. Negligible beside any real weight.
_NEGATIVE = (
    "has negative weights. A Weighted is divided by the sum of its weights, so a sum below 0 reverses the gradient "
    "and one near 0 blows it up. For advantages or other signed factors, return values * factors."
)
_UNEVEN = (
    "is a scalar, which is taken for a mean over the rows, but the parts of a batch differ in their number of rows, "
    "so batches may be weighed wrongly. Return a value for each example, and not their mean."
)


class Sum(NamedTuple):
    total: tf.Tensor
    weight: tf.Tensor
    row_size: int = 1
    """Elements per example, as far as the static shape tells."""
    doubtful: Any = False
    """Whether this batch triggers the `doubt` warning. It may be a tensor."""
    doubt: str = ""
    """The warning's text, which follows the value's name."""


Sums = dict[str, list[Sum]]
"""For each name, the terms whose means add up to its value."""


class Layout:
    """Each term's index in the sums vector: all the totals, then all the weights, then all the warning flags."""

    def __init__(self, sums: Sums) -> None:
        self.names = sorted(sums, key=lambda name: name != "loss")
        self.places: dict[str, range] = {}
        self.size = 0
        for name in self.names:
            self.places[name] = range(self.size, self.size + len(sums[name]))
            self.size += len(sums[name])
        self.width = 3 * self.size
        self._doubts = [f"{name!r} from loss() {term.doubt}" for name in self.names for term in sums[name]]

    def doubts(self, lines: np.ndarray) -> list[str]:
        """The warnings flagged in these sums vectors, one vector per batch."""
        return [self._doubts[place] for place in np.flatnonzero(lines[:, 2 * self.size :].any(0))]

    def vector(self, sums: Sums) -> tf.Tensor:
        if set(sums) != set(self.names):
            raise ValueError(
                f"loss() returned {sorted(self.names)} for one batch and {sorted(sums)} for another. Keep to one set."
            )
        terms = [term for name in self.names for term in sums[name]]
        if len(terms) != self.size:
            raise ValueError("loss() added up other terms for one batch than for another. Keep to one form.")
        doubts = [tf.cast(term.doubtful, sum_dtype()) for term in terms]
        return tf.stack([term.total for term in terms] + [term.weight for term in terms] + doubts)


class Objective:
    def __init__(
        self, loss: Callable[[Any, bool], Any], models: dict[str, keras.Model], per_model: bool, adds_penalties: bool
    ) -> None:
        """`per_model`: each model is trained on the value of its own name."""
        self._loss, self._models = loss, models
        self.penalties = Penalties(models if adds_penalties else {}, per_model)
        self._weighs_rows_alike: dict[tuple[str, bool], bool] = {}
        self.narrowing = Narrowing()

    def sums(self, batch: Any, training: bool) -> Sums:
        return self.reduce(self.values(batch, training), batch, training)

    def values(self, batch: Any, training: bool) -> dict[str, Any]:
        """What `loss` returns, with every tensor as floats."""
        for model in self._models.values():
            internals.clear_losses(model)
        with corrections.applied(list(self._models.values())):
            return self.penalties.call(lambda: read(self._loss(self.narrowing(batch), training)))

    def reduce(self, values: dict[str, Any], batch: Any, training: bool) -> Sums:
        sums = {name: [_sum_of_term(term, batch) for term in terms_of(value)] for name, value in values.items()}
        for name, value in values.items():
            if isinstance(value, tf.Tensor) and value.shape.rank == 0:
                sums[name] = [sums[name][0]._replace(doubtful=_differ_in_rows(batch), doubt=_UNEVEN)]
        for name, of_weights, of_rows in self.penalties.still_to_add(sums):
            # Decided at the first trace, which has the most general shapes: all traces must have the same terms.
            if (name, training) not in self._weighs_rows_alike:
                self._weighs_rows_alike[name, training] = _weighs_rows_alike(values[name], batch)
            if self._weighs_rows_alike[name, training]:
                of_weights, of_rows = of_rows + of_weights, []
            sums[name] = _with_penalties(sums[name], of_weights, of_rows, batch, training)
        return sums


def _with_penalties(terms: list[Sum], folded: list[Any], own_term: list[Any], batch: Any, training: bool) -> list[Sum]:
    """Folds `folded` into the first term, and adds `own_term` as a separate term weighted by the batch size."""
    first, *others = terms
    if folded and training:  # A fully masked step still applies its penalties.
        first = first._replace(weight=tf.where(first.weight == 0, tf.cast(_LEAST_WEIGHT, sum_dtype()), first.weight))
    if folded:
        first = first._replace(total=first.total + first.weight * _added_up(folded))
    if own_term:
        others.append(_sum_of_scalar(_added_up(own_term), batch))
    return [first, *others]


def _added_up(penalties: list[Any]) -> tf.Tensor:
    return tf.add_n([tf.reduce_sum(tf.cast(penalty, sum_dtype())) for penalty in penalties])


def _weighs_rows_alike(value: Any, batch: Any) -> bool:
    first = terms_of(value)[0].value
    if not isinstance(first, tf.Tensor) or first.shape.rank is None or is_selection(first):
        return False
    if first.shape.rank == 0:
        return True
    shaped = [first] if first.shape[0] is not None else [first, *tf.nest.flatten(batch)]  # It may be flattened.
    return all(each.shape[1:].is_fully_defined() for each in shaped)


def _sum_of_term(term: Term, batch: Any) -> Sum:
    value = term.value
    if isinstance(value, Weighted):
        weights = value.weights + tf.zeros_like(value.values)
        values = flat(value.values + tf.zeros_like(weights))
        weights = tf.stop_gradient(flat(weights))
        values = tf.where(weights == 0, tf.zeros_like(values), values)  # Padding may give NaN.
        found = Sum(tf.reduce_sum(values * weights), tf.reduce_sum(weights), _row_size(value.values))
        found = found._replace(doubtful=tf.reduce_any(weights < 0), doubt=_NEGATIVE)
    elif value.shape.rank == 0:
        found = _sum_of_scalar(value, batch)
    else:
        found = Sum(tf.reduce_sum(flat(value)), tf.cast(tf.size(flat(value)), value.dtype), _row_size(value))
    for factor in term.factors:
        found = found._replace(total=found.total * factor)
    return found


def _sum_of_scalar(mean: tf.Tensor, batch: Any) -> Sum:
    weight = tf.cast(rows(batch), mean.dtype)
    return Sum(mean * weight, weight)


def _differ_in_rows(batch: Any) -> Any:
    counts = [rows(leaf) for leaf in tf.nest.flatten(batch) if leaf.shape.rank]
    if all(isinstance(count, int) for count in counts):
        return len(set(counts)) > 1
    return tf.reduce_any(tf.stack(counts) != counts[0])


def _row_size(values: Any) -> int:
    if not values.shape.rank:
        return 1
    return math.prod(size or 1 for size in values.shape[1:])
