"""The body of the compiled loop. For one batch it sets the rates, runs the update and writes the record."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import attrs
import tensorflow as tf

from trainer.backend import random_internals
from trainer.backend.variables import Backup, is_seed, raw, read, sum_dtype, zeros
from trainer.model.built import Built
from trainer.model.optimizers import Group
from trainer.traced import embeddings, shortcuts
from trainer.traced.columns import NO_NORM, Columns, Plan, Records
from trainer.traced.gradients import Gradients, WholeBatch
from trainer.traced.rehearsal import DryStep, Rehearsed
from trainer.traced.replicas import Replicas, Share
from trainer.traced.update import Rules, Step


@attrs.frozen(eq=False, kw_only=True)
class TrainingStep:
    built: Built
    replicas: Replicas
    groups: Sequence[Group]
    gradients: Gradients
    updates: Sequence[Rehearsed]
    rules: Rules
    backup: Backup
    """What `loss` writes, saved at the start of the step. The host restores it after a step that is not applied."""
    plan: Columns[Plan]
    records: Columns[Records]
    _is_weighed: tf.Variable = attrs.field(init=False, factory=lambda: zeros([], sum_dtype()))

    def __call__(self, shares: Share, line: tf.Tensor, xla: bool) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns the batch's record, and whether the block may go on."""

        def on_replicas(work: Callable[[Share, Plan], Records]) -> tf.Tensor:
            def on_replica(share: Share, line: tf.Tensor) -> tf.Tensor:
                plan = self.plan.unpack(line)
                self._begin(plan)
                return self.records.pack_line(work(share, plan))

            return self.replicas.first(self.replicas.each(on_replica, shares, line))

        works: list[Callable] = [functools.partial(self._train, update, xla) for update in self.updates]
        index = tf.cast(self.plan.unpack(line).turn, tf.int32)
        if self.gradients.weighs_first:
            works += [functools.partial(self._weigh, update, xla) for update in self.updates]
            index += tf.where(read(self._is_weighed) > 0, 0, len(self.updates))

        layers = self.built.layers
        takes_shortcuts = self.built.hardware.takes_shortcuts and not tf.executing_eagerly()
        with embeddings.checked(layers), shortcuts.taken(layers) if takes_shortcuts else contextlib.nullcontext():
            branches = [functools.partial(on_replicas, work) for work in works]
            line = branches[0]() if len(branches) == 1 else tf.switch_case(index, branches)
        record = self.records.unpack(line)
        return [line[None]], record.bad + record.again == 0

    def _begin(self, plan: Plan) -> None:
        self.backup.save(when=plan.is_first_batch > 0 if self.gradients.accumulates else None)
        optimizers = [member.optimizer for group in self.groups for member in group.members]
        for index, optimizer in enumerate(optimizers):
            optimizer.learning_rate = tf.cast(plan.rates[index], optimizer.learning_rate.dtype)
        for index, scheduled in enumerate(self.built.scheduled.values()):
            scheduled.variable.assign(plan.scheduled[index])

    def _train(self, update: Rehearsed, xla: bool, share: Share, plan: Plan) -> Records:
        provisional = Backup(update.provisional)

        def compute(groups: Sequence[Group]) -> WholeBatch:
            with self._keeping_changes(provisional, update):
                return self.gradients.of(groups, share, plan, xla)

        step = Step(self.built.module, self.groups, compute, self.replicas, plan, self.rules)
        with random_internals.stateless_ops():
            self.built.call(update.update, step)
        is_last_batch, applied = plan.is_last_batch > 0, step.takes_effect
        if update.provisional:
            self.replicas.switch(tf.cast(applied, tf.int32), [provisional.restore, tuple], has_collectives=False)

        scaling, overflowed = self.gradients.scaling, tf.constant(False)
        if scaling:
            overflowed = is_last_batch & step.losses_are_finite & ~step.gradients_are_finite & scaling.can_shrink()
        bad = is_last_batch & ~applied & ~overflowed
        if scaling:
            scaling.adapt(applied, overflowed, bad)
        if self.rules.spikes:
            for key, norm in step.norms.items():
                self.rules.spikes.learn(key, norm, applied)
        if self.gradients.weighs_first:
            self._is_weighed.assign(tf.cast(~(applied | bad), sum_dtype()))
        return Records(
            sums=tf.where(is_last_batch, step.sums[0], tf.zeros_like(step.sums[0])),
            norms=tf.stack([step.norms.get(group.key, tf.constant(NO_NORM, sum_dtype())) for group in self.groups]),
            rows=share.global_rows,
            again=overflowed,
            bad=bad,
            layers=self.rules.meter.take() if self.rules.meter else (),
        )

    def _weigh(self, update: Rehearsed, xla: bool, share: Share, plan: Plan) -> Records:
        """A first pass over a step's batches that only sums the term weights. The host then reruns the step."""
        with Backup(update.provisional) as provisional:

            def weigh() -> None:
                with self._keeping_changes(provisional, update):
                    self.gradients.weigh(share, plan, xla)

            if update.is_the_users:  # A user's update may set variables that `loss` reads.
                with random_internals.stateless_ops():
                    self.built.call(update.update, DryStep(self.built.module, self.groups, weigh))
            else:
                weigh()
        self._is_weighed.assign(plan.is_last_batch)
        return self.records.unpack(tf.zeros(self.records.width))._replace(again=plan.is_last_batch)

    @contextlib.contextmanager
    def _keeping_changes(self, provisional: Backup, update: Rehearsed) -> Iterator[None]:
        """Wraps `loss`, so that its writes survive a restore of `provisional`, which eagerly has every variable."""
        before = Backup(update.provisional if tf.executing_eagerly() else ())
        yield
        # `loss` and the update may share an RNG.
        seeds = [raw(variable) for variable in self.replicas.written if is_seed(variable)]
        provisional.save(only=[*before.changed(), *seeds])
