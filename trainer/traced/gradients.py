"""The gradients of the mean loss over the whole batch, however that is split over replicas and accumulated batches.

A batch costs one backward pass for each optimizer, and a step one all-reduce of the gradients. The difficulty is that
a mean is a total over a weight, and no part of the batch knows the whole weight:

- A loss of one term is differentiated as a total, and divided by its weight after the all-reduce.
- A loss of several terms needs their weights before the backward pass. Replicas all-reduce those few numbers after
  the forward pass. Under accumulation, `weigh` first goes through all the step's batches.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.backend.hardware import Hardware
from trainer.backend.variables import Backup, is_statistic, raw
from trainer.model.loss_scaling import LossScaling
from trainer.model.optimizers import Group
from trainer.model.tables import Tables
from trainer.traced import rows, shortcuts
from trainer.traced.accumulation import Accumulator
from trainer.traced.columns import Plan
from trainer.traced.objective import Layout, Objective, Sums
from trainer.traced.replicas import Replicas, Share
from trainer.traced.rows import Rows


class WholeBatch(NamedTuple):
    """All-reduced sums and gradients. Under accumulation they cover the step, and are valid only at its last batch."""

    sums: tf.Tensor
    """In the order of the layout."""
    losses_are_finite: tf.Tensor
    gradients: dict[str, list[Any]]
    """By optimizer key. None for a weight that the optimizer's loss does not reach."""
    rows: dict[int, Rows | None]
    """By id of each sparsely updated table: the rows that its gradient covers, or None for all rows."""


class Gradients:
    def __init__(
        self,
        objective: Objective,
        first_sums: Sums,
        groups: Sequence[Group],
        replicas: Replicas,
        hardware: Hardware,
        scaling: LossScaling | None,
        accumulates: bool,
        tables: Tables,
        keeps_slices: bool,
    ) -> None:
        """`first_sums` come from the first trace. Without `keeps_slices` every gradient is dense."""
        self._objective, self._replicas, self.scaling = objective, replicas, scaling
        self._layout = layout = Layout(first_sums)
        self._row_sizes = [term.row_size for name in layout.names for term in first_sums[name]]
        self._takes_shortcuts = hardware.takes_shortcuts
        self._lazy, self._sliced = tables.lazy, tables.sliced if keeps_slices else set()
        self._read_densely: set[int] = set()  # Ids of variables with a dense gradient, such as tied embeddings.
        self._accumulator = (
            Accumulator(groups, replicas, layout.width, layout.size, self._sliced) if accumulates else None
        )
        self.accumulates = accumulates
        self._is_split = accumulates or replicas.count > 1
        self.weighs_first = accumulates and self._has_several_terms(groups)
        """Whether a step's batches must go through `weigh` before they go through `of`."""
        self._compiled: dict[tuple[str, ...], Any] = {}

    def of(self, groups: Sequence[Group], share: Share, plan: Plan, xla: bool) -> WholeBatch:
        """Runs `loss` and the backward pass. `xla` compiles both, leaving the all-reduce outside."""
        backward: Any = functools.partial(self._of_share, groups)
        if xla:
            keys = tuple(group.key for group in groups)
            backward = self._compiled.setdefault(keys, tf.function(backward, jit_compile=True, autograph=False))
        weights = self._weights_known_ahead(groups, share, xla)
        if self._accumulator is None:
            sums, totals = self._replicas.summed(lambda share: backward(share, weights), share)
            units = [self._unit(group, sums, share) for group in groups]
        else:
            with self._accumulator.holding_back_changes(share, plan):
                sums, parts = self._replicas.unsummed(lambda share: backward(share, weights), share)
            parts = [scaled(g, part, self._unit(g, sums, share)) for g, part in zip(groups, parts, strict=True)]
            sums, totals = self._accumulator.add(groups, sums, parts, plan)
            units = [None] * len(groups)

        gradients: dict[str, list[Any]] = {}
        by_row: dict[int, Rows | None] = {}
        for group, total, unit in zip(groups, totals, units, strict=True):
            gradients[group.key] = own = scaled(group, total, self._last_factor(group, sums, unit))
            for index, (variable, gradient) in enumerate(zip(group.variables, own, strict=True)):
                if gradient is None:
                    continue
                if is_statistic(variable):
                    own[index] = tf.reduce_max(gradient, 0)
                elif isinstance(gradient, tf.IndexedSlices):
                    by_row[id(variable)], own[index] = rows.summed(gradient, variable.shape[0])
                elif id(variable) in self._lazy - self._read_densely:
                    by_row[id(variable)] = None
        losses = [sums[place] for group in groups for place in self._layout.places[group.loss]]
        return WholeBatch(sums, tf.math.is_finite(tf.add_n(losses)), gradients, by_row)

    def weigh(self, share: Share, plan: Plan, xla: bool) -> None:
        """Adds this batch's term weights to the step's. Forward ops that the weights do not need are pruned."""
        assert self._accumulator is not None
        with Backup(self._replicas.write_only):
            weights = self._replicas.unsummed(self._weigher(xla), share)
        self._accumulator.add_term_weights(weights, plan)

    def _has_several_terms(self, groups: Sequence[Group]) -> bool:
        return any(len(self._layout.places[group.loss]) > 1 for group in groups)

    def _weigher(self, xla: bool) -> Callable[[Share], tf.Tensor]:
        """Uses XLA if the backward pass does: XLA's RNG gives other numbers, and a weight may be a random mask."""
        if not xla:
            return self._own_weights
        return self._compiled.setdefault((), tf.function(self._own_weights, jit_compile=True, autograph=False))

    def _own_weights(self, share: Share) -> tf.Tensor:
        return self._weights_in(self._objective.sums(share.batch, True), share)

    def _weights_in(self, sums: Sums, share: Share) -> tf.Tensor:
        weights = tf.stack([term.weight for name in self._layout.names for term in sums[name]])
        return self._replicas.if_counted(tf.stop_gradient(weights), share)

    def _weights_known_ahead(self, groups: Sequence[Group], share: Share, xla: bool) -> tf.Tensor | None:
        """The step's term weights, if `_of_share` needs them and cannot all-reduce them itself. Otherwise None."""
        if not self._is_split or not self._has_several_terms(groups):
            return None
        if self._accumulator:
            return self._accumulator.term_weights()
        if not xla and not tf.is_tensor(share.spare_rows):  # With spare rows, cores are in different branches.
            return None
        with self._replicas.undone():
            return self._replicas.summed(self._weigher(xla), share)

    def _of_share(
        self, groups: Sequence[Group], share: Share, weights: tf.Tensor | None
    ) -> tuple[tf.Tensor, list[list[Any]]]:
        """This replica's sums, and its gradients by optimizer and weight."""
        with tf.GradientTape(persistent=len(groups) > 1) as tape:
            sums = self._objective.sums(share.batch, True)
            vector = self._replicas.if_counted(self._layout.vector(sums), share)
            if weights is None and self._has_several_terms(groups):
                weights = self._weights_in(sums, share)
                if self._replicas.count > 1:
                    weights = tf.stop_gradient(self._replicas.all_sum(weights))
            targets = [self._target(group, sums, weights, share) for group in groups]
        gradients = [self._backward(tape, each, group, share) for group, each in zip(groups, targets, strict=True)]
        return vector, gradients

    def _target(self, group: Group, sums: Sums, weights: Any, share: Share) -> tf.Tensor:
        """The scalar to differentiate, including the loss scale."""
        places, terms = self._layout.places[group.loss], sums[group.loss]
        if len(terms) > 1:
            pairs = zip(places, terms, strict=True)
            target = tf.add_n([tf.math.divide_no_nan(term.total, weights[place]) for place, term in pairs])
        else:
            target = tf.math.divide_no_nan(terms[0].total, self._provisional_weight(places[0], terms[0].weight, share))
        if self._replicas.count > 1:
            target *= tf.cast(share.counted, target.dtype)
        return target * self.scaling.scale if self.scaling else target

    def _provisional_weight(self, place: int, weight: tf.Tensor, share: Share) -> tf.Tensor:
        """The divisor of a single term until its true weight is known. It keeps float16 gradients from overflowing.

        All replicas must use one number, as synchronized layers mix their gradients.
        """
        if self._replicas.count == 1:
            return weight
        return tf.cast(share.global_rows, weight.dtype) * self._row_sizes[place]

    def _unit(self, group: Group, sums: tf.Tensor, share: Share) -> tf.Tensor | None:
        """The factor that undoes `_provisional_weight`. None if the loss was already divided by its true weight."""
        places = self._layout.places[group.loss]
        if len(places) > 1 or not self._is_split:
            return None
        return self._provisional_weight(places[0], sums[self._layout.size + places[0]], share)

    def _last_factor(self, group: Group, sums: tf.Tensor, unit: tf.Tensor | None) -> tf.Tensor | None:
        """The factor that turns the step's summed gradient into the unscaled gradient of its mean loss. None for 1."""
        places = self._layout.places[group.loss]
        factors = [] if unit is None else [unit]
        if len(places) == 1 and self._is_split:
            factors.append(tf.math.reciprocal_no_nan(sums[self._layout.size + places[0]]))
        if self.scaling:
            factors.append(1 / self.scaling.scale)
        return functools.reduce(tf.multiply, factors) if factors else None

    def _backward(self, tape: tf.GradientTape, target: tf.Tensor, group: Group, share: Share) -> list[Any]:
        gradients = tape.gradient(target, [raw(variable) for variable in group.variables])
        if all(gradient is None for gradient in gradients):
            raise ValueError(
                f"The value {group.loss!r} from loss() reaches no trainable weight. Compute it from the model's "
                "output, with no argmax, rounding, cast to an integer or stop_gradient on the way."
            )
        for index, (variable, gradient) in enumerate(zip(group.variables, gradients, strict=True)):
            if gradient is None:
                continue
            if not isinstance(gradient, tf.IndexedSlices):
                self._read_densely.add(id(variable))
            elif id(variable) in self._sliced:
                continue
            # An optimizer squares the slices of a repeated index one by one, which is not the square of their sum.
            gradient = tf.convert_to_tensor(gradient)
            gradient.set_shape(variable.shape)  # TensorFlow loses the static shape if the batch size is unknown.
            if is_statistic(variable):
                gradient = self._replicas.apart(gradient, share)
            elif self._takes_shortcuts and not tf.executing_eagerly():
                gradient = shortcuts.weight_gradient(gradient)
            gradients[index] = gradient
        return gradients


def scaled(group: Group, gradients: list[Any], factor: tf.Tensor | None) -> list[Any]:
    """The group's gradients times a factor, where None means 1."""
    if factor is None:
        return list(gradients)
    pairs = zip(group.variables, gradients, strict=True)
    return [each if each is None or is_statistic(variable) else _times(each, factor) for variable, each in pairs]


def _times(gradient: Any, factor: tf.Tensor) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_times(gradient.values, factor), gradient.indices, gradient.dense_shape)
    return gradient * tf.cast(factor, gradient.dtype)
