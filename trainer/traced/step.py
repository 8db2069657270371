"""All that happens to one batch of training: its rates are set, its update runs, and its record is written."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import tensorflow as tf

from trainer.backend.devices import Hardware
from trainer.backend.variables import sum_dtype
from trainer.model.loss_scaling import LossScaling
from trainer.model.optimizers import Group
from trainer.traced import embeddings, shortcuts
from trainer.traced.columns import NO_NORM, Columns, Plan, Records
from trainer.traced.gradients import Gradients, WholeBatch
from trainer.traced.rehearsal import Rehearsed
from trainer.traced.replicas import Replicas, Share
from trainer.traced.spikes import Spikes
from trainer.traced.undo import Provisional, Undo
from trainer.traced.update import Step


@attrs.frozen(eq=False, kw_only=True)
class Training:
    """The body of the compiled loop."""

    module: Any
    call: Callable
    """Runs the user's code under the module's policy and seeds."""
    layers: Sequence[Any]
    hardware: Hardware
    replicas: Replicas
    groups: Sequence[Group]
    scheduled: Sequence[tf.Variable]
    gradients: Gradients
    updates: Sequence[Rehearsed]
    clip_norm: float | None
    scaling: LossScaling | None
    spikes: Spikes | None
    undo: Undo
    plan: Columns[Plan]
    records: Columns[Records]

    def __call__(self, shares: Share, line: tf.Tensor, xla: bool) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns the batch's record, and whether the block may go on."""

        def take_turn(update: Rehearsed) -> tf.Tensor:
            on_replica = functools.partial(self._on_replica, update, xla)
            return self.replicas.first(self.replicas.each(on_replica, shares, line))

        takes_shortcuts = self.hardware.takes_shortcuts and not tf.executing_eagerly()
        quicker_ops = shortcuts.taken(self.layers) if takes_shortcuts else contextlib.nullcontext()
        with embeddings.checked(self.layers), quicker_ops:
            if len(self.updates) == 1:
                record = take_turn(self.updates[0])
            else:  # Out here, as a replica cannot both branch and talk to the others.
                turn = tf.cast(self.plan.unpack(line).turn, tf.int32)
                record = tf.switch_case(turn, [functools.partial(take_turn, update) for update in self.updates])
        return [record[None]], self.records.unpack(record).bad == 0

    def _on_replica(self, update: Rehearsed, xla: bool, share: Share, line: tf.Tensor) -> tf.Tensor:
        plan = self.plan.unpack(line)
        opens, closes = plan.opens > 0, plan.closes > 0
        self.undo.remember(opens)
        self._set_values(plan)

        provisional = Provisional(update.provisional)

        def compute(groups: Sequence[Group]) -> WholeBatch:
            return provisional.sparing(self.gradients.of, groups, share, opens, xla)

        step = Step(self.module, self.groups, compute, closes, self.clip_norm, self.spikes)
        self.call(update.update, step)
        applied = step.takes_effect
        provisional.take_back_unless(applied)

        overflowed = tf.constant(False)
        if self.scaling:
            overflowed = closes & step.losses_are_finite & ~step.gradients_are_finite & self.scaling.can_shrink()
            self.scaling.adapt(applied, overflowed)
        if self.spikes:
            for key, norm in step.norms.items():
                self.spikes.learn(key, norm, applied)
        record = Records(
            sums=step.sums[0],
            norms=tf.stack([step.norms.get(group.key, tf.constant(NO_NORM, sum_dtype())) for group in self.groups]),
            rows=share.global_rows,
            overflowed=overflowed,
            again=False,
            bad=closes & ~applied & ~overflowed,
        )
        return self.records.pack_line(record)

    def _set_values(self, plan: Plan) -> None:
        optimizers = [member.optimizer for group in self.groups for member in group.members]
        for index, optimizer in enumerate(optimizers):
            optimizer.learning_rate = tf.cast(plan.rates[index], optimizer.learning_rate.dtype)
        for index, variable in enumerate(self.scheduled):
            variable.assign(plan.scheduled[index])
