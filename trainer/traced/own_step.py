"""The body of the compiled loop for a module that applies its own gradients. The Trainer sets only the rates."""

import contextlib
from collections.abc import Iterator, Sequence

import attrs
import keras
import tensorflow as tf

from trainer.backend import compile_internals, optimizer_internals
from trainer.backend.variables import Backup, sum_dtype
from trainer.model.built import Built
from trainer.traced import embeddings, shortcuts
from trainer.traced.columns import NO_NORM, Columns, Plan, Records
from trainer.traced.objective import Objective
from trainer.traced.replicas import Replicas, Share


@attrs.frozen(eq=False, kw_only=True)
class OwnStep:
    built: Built
    objective: Objective
    replicas: Replicas
    optimizers: Sequence[keras.Optimizer]
    """In the order of the plan's rates. For an optimizer with a Keras schedule, the plan holds a multiplier."""
    group_count: int
    plan: Columns[Plan]
    records: Columns[Records]

    def __call__(self, shares: Share, line: tf.Tensor, xla: bool) -> tuple[list[tf.Tensor], bool]:
        def step(share: Share, rates: tf.Tensor) -> tf.Tensor:
            with self._at_rates(rates):
                rows = self.replicas.each(self._on_replica, share)
            return self.replicas.first(rows)

        layers = self.built.layers
        takes_shortcuts = self.built.hardware.takes_shortcuts and not tf.executing_eagerly()
        with embeddings.checked(layers), shortcuts.taken(layers) if takes_shortcuts else contextlib.nullcontext():
            run = tf.function(step, jit_compile=True, autograph=False) if xla else step
            rows = run(shares, self.plan.unpack(line).rates)
        record = Records(tf.zeros([0]), tf.fill([self.group_count], NO_NORM), rows, again=False, bad=False)
        return [self.records.pack_line(record)[None]], True

    def _on_replica(self, share: Share) -> tf.Tensor:
        self.replicas.summed(lambda own: self.objective.values(own.batch, True), share)
        return tf.cast(share.global_rows, sum_dtype())

    @contextlib.contextmanager
    def _at_rates(self, rates: tf.Tensor) -> Iterator[None]:
        """Applies the planned rates for one step, and then restores each optimizer's own."""
        with contextlib.ExitStack() as stack:
            for index, optimizer in enumerate(self.optimizers):
                own = optimizer_internals.own_rate(optimizer)
                if isinstance(own, keras.Variable):
                    stack.enter_context(Backup([own]))
                    own.assign(tf.cast(rates[index], own.dtype))
                else:
                    stack.enter_context(compile_internals.rate_scaled(optimizer, rates[index]))
            yield
