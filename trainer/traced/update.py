"""From gradients to new weights: an update, and the `step` that it is given.

An update runs on every replica, at every batch. It takes effect only if the batch closes a good step. Otherwise
`apply` does nothing, and `step.py` restores what the update assigned by itself.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import tensorflow as tf

from trainer.backend.variables import is_statistic, sum_dtype
from trainer.messages import suggest
from trainer.model.optimizers import Group
from trainer.traced import rows
from trainer.traced.columns import Plan
from trainer.traced.gradients import WholeBatch, scaled
from trainer.traced.layer_stats import LayerMeter
from trainer.traced.replicas import Replicas
from trainer.traced.spikes import Spikes

Update = Callable[["Step"], object]


def usual_update(key: str | None = None) -> Update:
    """The default update, for no `update=` or only a key. With no key, all optimizers share one forward pass."""

    def update(step: Step) -> None:
        step.apply(step.gradients(key), key)

    return update


@attrs.frozen
class Rules:
    """What the Trainer adds to every update."""

    clip_norm: float | None
    spikes: Spikes | None
    meter: LayerMeter | None


class Handle:
    """The interface that an update sees, shared by the real `Step` and the dry run's `DryStep`."""

    def __init__(self, module: Any, groups: Sequence[Group]) -> None:
        self.module = module
        self._groups = groups
        self._rows: dict[int, rows.Rows | None] = {}
        self._graph = tf.compat.v1.get_default_graph()

    def variables(self, key: str | None = None) -> list[Any]:
        """The variables that optimizer `key` trains. With no key, those of all optimizers, in order."""
        return [variable for group in self._chosen(key) for variable in group.variables]

    def _chosen(self, key: str | None) -> list[Group]:
        chosen = [group for group in self._groups if key in (None, group.key)]
        if not chosen:
            keys = [group.key for group in self._groups]
            hint = "There is one optimizer, so leave the key out." if keys == [""] else suggest(key, keys)
            raise ValueError(f"The update gave step the key {key!r}, which names no optimizer. {hint}")
        return chosen

    def _check_not_in_a_branch(self, method: str) -> None:
        if tf.compat.v1.get_default_graph() is not self._graph:
            raise ValueError(
                f"The update calls step.{method} inside a branch, a loop over tensors or a tf.function of its own. "
                "Call it from plain Python. For updates that take turns, give update= a list."
            )

    def _by_group(self, gradients: Any, key: str | None) -> list[tuple[Group, list[Any]]]:
        variables = self.variables(key)
        if not isinstance(gradients, list | tuple) or len(gradients) != len(variables):
            given = f"{len(gradients)}" if isinstance(gradients, list | tuple) else f"a {type(gradients).__name__}"
            raise ValueError(
                f"step.apply takes a list with a gradient for each of the {len(variables)} variables in "
                f"step.variables({'' if key is None else repr(key)}); got {given}."
            )
        for variable, gradient in zip(variables, gradients, strict=True):
            is_whole = gradient is not None and self._rows.get(id(variable)) is None
            if is_whole and not (tf.is_tensor(gradient) and gradient.shape.is_compatible_with(variable.shape)):
                raise ValueError(
                    f"step.apply needs a tensor of shape {variable.shape} for {variable.path}; got {gradient!r}. "
                    "Give the gradients alone, in the order of step.variables()."
                )
        left = iter(gradients)
        return [(group, [next(left) for _ in group.variables]) for group in self._chosen(key)]


class Step(Handle):
    """The argument of an update. Example: `def update(step): step.apply(step.gradients())`"""

    def __init__(
        self,
        module: Any,
        groups: Sequence[Group],
        compute: Callable[[Sequence[Group]], WholeBatch],
        replicas: Replicas,
        plan: Plan,
        rules: Rules,
    ) -> None:
        super().__init__(module, groups)
        self._compute, self._replicas, self._plan = compute, replicas, plan
        self._clip_norm, self._spikes, self._meter = rules.clip_norm, rules.spikes, rules.meter
        self._unreached: list[tf.Tensor] = []
        self._known_norms: list[tuple[list[Any], tf.Tensor]] = []
        self.sums: list[tf.Tensor] = []
        """The sums vector of each run of `loss`."""
        self.norms: dict[str, tf.Tensor] = {}
        """The norm of each optimizer's first gradients in this step."""
        self.losses_are_finite = self.gradients_are_finite = self.has_no_spike = tf.constant(True)

    @property
    def takes_effect(self) -> tf.Tensor:
        """Whether the batch closes a step that is good so far."""
        return (self._plan.is_last_batch > 0) & self.losses_are_finite & self.gradients_are_finite & self.has_no_spike

    @tf.autograph.experimental.do_not_convert  # AutoGraph is for the user's code alone.
    def gradients(self, key: str | None = None) -> list[tf.Tensor]:
        """Runs `loss` at the present weights. Gives the whole batch's gradients, unscaled and not yet clipped."""
        self._check_not_in_a_branch("gradients")
        groups = self._chosen(key)
        whole = self._compute(groups)
        self.sums.append(whole.sums)
        self._rows |= whole.rows
        self.losses_are_finite &= whole.losses_are_finite
        gradients = []
        for group in groups:
            own = whole.gradients[group.key]
            norm = self._norm(group, own)
            if group.key not in self.norms:
                self.norms[group.key] = norm
                if self._spikes:
                    self.has_no_spike &= ~self._spikes.is_spike(group.key, norm)
            for variable, gradient in zip(group.variables, own, strict=True):
                if gradient is None:  # Zeros keep the update's arithmetic simple. `apply` skips them if unchanged.
                    gradient = tf.zeros(variable.shape, variable.dtype)
                    self._unreached.append(gradient)
                gradients.append(gradient)
        return gradients

    @tf.autograph.experimental.do_not_convert
    def apply(self, gradients: Sequence[Any], key: str | None = None) -> None:
        """Clips the gradients, and runs the optimizer at the scheduled rate."""
        self._check_not_in_a_branch("apply")
        unreached = set(map(id, self._unreached))
        work = []
        for group, own in self._by_group(gradients, key):
            own = [None if each is None or id(each) in unreached else tf.convert_to_tensor(each) for each in own]
            work.append((group, own, self._norm(group, own)))

        def update(meter: LayerMeter | None) -> None:
            for group, own, norm in work:
                with meter.measuring(group.variables, own) if meter else contextlib.nullcontext():
                    self._apply(group, self._clipped(group, own, norm))

        # Measuring has a branch of its own, so that other steps keep no copy of the old weights.
        branches: list[Callable] = [tuple, functools.partial(update, None)]
        index = tf.cast(self.takes_effect, tf.int32)
        if self._meter:
            branches.append(functools.partial(update, self._meter))
            index *= 1 + tf.cast(self._plan.measures, tf.int32)
        self._replicas.switch(index, branches, has_collectives=any(group.is_sharded for group, _, _ in work))

    def _apply(self, group: Group, gradients: list[Any]) -> None:
        with contextlib.ExitStack() as stack:
            for variable, gradient in zip(group.variables, gradients, strict=True):
                if gradient is not None and id(variable) in self._rows:
                    with_slots = [variable, *group.slots_of(variable)]
                    stack.enter_context(rows.only_rows_move(with_slots, self._rows[id(variable)], gradient))
            slices = group.apply(gradients)
        group.finish(slices)

    def _norm(self, group: Group, gradients: list[Any]) -> tf.Tensor:
        """The global norm. Every gradient passes through here, so this also checks that they are finite."""
        for known, norm in self._known_norms:
            if list(map(id, known)) == list(map(id, gradients)):
                return norm
        pairs = zip(group.variables, gradients, strict=True)
        learned = [gradient for variable, gradient in pairs if gradient is not None and not is_statistic(variable)]
        half_squares = [tf.nn.l2_loss(tf.cast(gradient, sum_dtype())) for gradient in learned]
        norm = tf.sqrt(2 * tf.add_n(half_squares)) if learned else tf.zeros([], sum_dtype())
        self._known_norms.append((gradients, norm))
        self.gradients_are_finite &= tf.math.is_finite(norm)
        return norm

    def _clipped(self, group: Group, gradients: list[Any], norm: tf.Tensor) -> list[Any]:
        if not self._clip_norm:
            return gradients
        return scaled(group, gradients, self._clip_norm / tf.maximum(norm, self._clip_norm))
