"""The host's handle on a module and its optimizers: the training state, and the compiled loop that updates it."""

import contextlib
import math
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from trainer.backend import seeds
from trainer.backend.variables import Backup, copies, is_seed, read
from trainer.data import Stream
from trainer.fitting import own_step
from trainer.fitting.compiling import CompiledLoop, compile_loop
from trainer.messages import warn
from trainer.model.loss_scaling import LossScaling
from trainer.model.optimizers import Optimizers, Options
from trainer.model.rates import Length
from trainer.settings import DEFAULT_OPTIMIZER, Settings
from trainer.setup import Setup
from trainer.traced import first_trace
from trainer.traced.columns import Records
from trainer.traced.layer_stats import LayerMeter
from trainer.traced.objective import Layout
from trainer.traced.spikes import Spikes
from trainer.traced.update import Rules
from trainer.weighted import Weighted, terms_of

_LOSS_KEY = zlib.crc32(b"loss")  # Keeps the seeds for `loss` distinct from those for the data and the hooks.


class Learner:
    def __init__(
        self, setup: Setup, stream: Stream, trace: first_trace.Trace, optimizers: Optimizers, length: Length
    ) -> None:
        self._setup, self._built, self._stream = setup, setup.built, stream
        self.trace, self.optimizers, self.length = trace, optimizers, length
        self.layout = Layout(trace.sums)
        settings, keys = setup.settings, [group.key for group in optimizers.groups]
        with self._built.hardware.scope():
            self.scaling = self._make_scaling()
            self.spikes = Spikes(settings.spike_factor, keys) if settings.spike_factor else None
            measures = any(callback.wants_layer_stats for callback in settings.callbacks)
            self._meter = LayerMeter(self._built.models) if measures else None
            self._use(self._compile())

    @property
    def mode(self) -> str:
        """The compile mode of a full-size batch: "eager", "graph" or "xla"."""
        if self.blocks.mode == "auto" or self._built.hardware.always_xla:
            return "xla"
        return self.blocks.mode

    @property
    def may_raise(self) -> bool:
        """Whether a bad batch can raise inside a step. XLA and a GPU's kernels give NaN instead."""
        return self._built.hardware.checks_indices and self.mode != "xla"

    @property
    def counts_tokens(self) -> bool:
        """Whether the loss has a value for each token. The weight of its first term is then a count of tokens."""
        if self._built.traits.takes_own_steps:
            return False
        value = terms_of(self.trace.result[self.optimizers.groups[0].loss])[0].value
        shape = value.values.shape if isinstance(value, Weighted) else value.shape
        if shape.rank not in (2, 3) or shape[1] == 1 or (shape.rank == 3 and shape[2] != 1):
            return False
        leaves = tf.nest.flatten(self.trace.batch)
        has_ids = any(leaf.dtype == tf.string or (leaf.dtype.is_integer and leaf.shape.rank == 2) for leaf in leaves)
        return has_ids or isinstance(value, Weighted)

    @property
    def update_graphs(self) -> list[tf.Graph | None]:
        return [update.graph for update in self._loop.updates]

    def variables(self) -> dict[str, Any]:
        """Everything that a step changes, by its name in a checkpoint."""
        found = self._loop.users_variables | self.optimizers.variables()
        for part in (self.scaling, self.spikes):
            found |= part.variables() if part else {}
        return found

    def names_of_averages(self) -> dict[str, str]:
        """Maps the checkpoint name of each averaged weight to that of its moving average."""
        names = {id(variable): name for name, variable in self.variables().items()}
        return {names[id(weight)]: names[id(average)] for weight, average in self.optimizers.averages()}

    def names_of_unchanging_weights(self) -> list[str]:
        """The checkpoint names of the weights that no step writes."""
        changed = [variable for group in self.optimizers.groups for variable in group.variables]
        changed += self._loop.written
        changed += [variable for update in self._loop.updates for variable in update.provisional]
        ids = copies(changed)
        weights = {name: each for name, each in self._loop.users_variables.items() if name.startswith("weights/")}
        return [name for name, weight in weights.items() if id(weight.value) not in ids]

    def layer_points(self, records: Records, edges: np.ndarray, step: int) -> list[tuple[int, dict[str, float]]]:
        """(step, layer statistics) for each measured step after `step`. `edges` is as in `Block`."""
        if self._meter is None:
            return []
        closing = records.layers[edges[1:] - 1]
        measured = np.flatnonzero(closing.any(1) & (records.bad[edges[1:] - 1] == 0))
        return [(step + 1 + int(index), self._meter.values(closing[index])) for index in measured]

    def note_steps_in(self, directory: str) -> None:
        past = self._built.past
        past.trained, past.run_dir, past.trainable = True, directory, None

    def prepare(self) -> None:
        """Traces, and compiles if it can, so that whatever is wrong shows before the first step."""
        self._usual_page = self._stream.preview()
        self.blocks.prepare(self._usual_page, self.planner.blank())
        if self.blocks.mode == "xla" and not self._usual_page.form.has_fixed_shapes:
            warn('XLA compiles again for each new shape of batch. Pad to a few fixed lengths, or use compile="auto".')

    def follow_trainable(self) -> None:
        """Retraces and recompiles after a hook has frozen or unfrozen weights."""
        eager = self._setup.settings.compile == "eager"
        self.trace = first_trace.of_loss(self._built, self._setup.objective, self._stream, True, eager)
        with self._built.hardware.scope():
            self.optimizers.follow_trainable()
            self._use(self._compile())
        self.blocks.prepare(self._usual_page, self.planner.blank())

    def share_state(self, is_final: bool = False) -> None:
        """Syncs the training state into a compiled Keras model's own optimizer. Every worker must call it."""
        with self._built.hardware.scope():
            self.optimizers.share_state(is_final)

    @contextlib.contextmanager
    def seeded_for(self, step: int, batch: int) -> Iterator[None]:
        """Seeds the global RNGs in eager mode, so that a batch that is rerun draws the same numbers."""
        if self.mode != "eager":
            yield
            return
        with (
            seeds.lock,
            seeds.temporarily_seeded(self._setup.seed, step, batch, self._built.hardware.team.rank, _LOSS_KEY),
        ):
            yield

    def take_back_step(self) -> None:
        """Restores the state from before the last step that began, which must not have been applied."""
        self._loop.backup.restore()

    def skip_step(self) -> None:
        """Like `take_back_step`, but keeps the advanced RNG state and the `Scheduled` values."""
        generators = [variable for variable in self._loop.written if is_seed(variable)]
        self._loop.backup.restore(but_not=[*generators, *(each.variable for each in self._built.scheduled.values())])

    def take_averages(self) -> None:
        """Gives the model its averaged weights. Every worker must call it."""
        for weight, average in self.optimizers.averages():
            weight.assign(read(average))

    @contextlib.contextmanager
    def averaged(self, may_be_changed: bool) -> Iterator[None]:
        """Swaps in the averaged weights for the duration, unless the model has its own `train_step`."""
        if self._built.traits.takes_own_steps:
            yield
            return
        pairs = self.optimizers.averages()
        with Backup(weight for weight, _ in pairs):
            self.take_averages()
            given = [(weight, read(weight)) for weight, _ in pairs if may_be_changed]
            yield
            if not all(np.array_equal(read(weight), mean, equal_nan=True) for weight, mean in given):
                raise ValueError(
                    "A callback's on_validation changed the weights, but the model only holds the optimizer's "
                    "averages there, and the change would be lost. Make it in on_step or on_epoch_end."
                )

    def _make_scaling(self) -> LossScaling | None:
        if self._built.traits.takes_own_steps:
            return None
        if self.optimizers.scaling:
            return LossScaling(*self.optimizers.scaling)
        if any(layer.compute_dtype == "float16" for layer in self._built.layers):
            return LossScaling()
        return None

    def _compile(self) -> CompiledLoop:
        if self._built.traits.takes_own_steps:
            return own_step.compile_loop(self._setup, self.trace, self.optimizers, self.length)
        rules = Rules(self._setup.settings.clip_norm, self.spikes, self._meter)
        return compile_loop(self._setup, self.trace, self.optimizers, self.length, self.scaling, rules)

    def _use(self, loop: CompiledLoop) -> None:
        self._loop = loop
        self.blocks, self.planner, self.records = loop.blocks, loop.planner, loop.records


def make_learner(
    setup: Setup,
    stream: Stream,
    trainable: Any = None,
    saved_names: Collection[str] = (),
    replace_schedule: bool = False,
    length: Length | None = None,
) -> Learner:
    """`trainable` and `saved_names` come from a checkpoint. Flags are positional, so all layers are built first."""
    settings, built, checks = setup.settings, setup.built, setup.checks
    length = length or length_of_run(settings, stream)
    if built.traits.takes_own_steps:
        own_step.refuse_what_needs_our_step(settings, is_a_range_test=replace_schedule)
        return Learner(setup, stream, *own_step.traced(setup, stream, trainable, length), length)
    trace = setup.trace(stream, training=True, watched=True)
    if trainable is not None:
        built.trainable_flags().set_state(trainable)
        trace = setup.trace(stream, training=True, watched=True)
    checks.refuse_in_any_pass(trace)
    given = built.traits.own_optimizer if settings.optimizer is DEFAULT_OPTIMIZER else None
    options = Options(
        schedule=settings.schedule,
        length=length,
        replaces_schedule=replace_schedule,
        accumulate=settings.accumulate,
        lazy_embeddings=settings.lazy_embeddings,
        shard=settings.shard_optimizer,
        is_the_models=given is not None,
    )
    with built.hardware.scope():
        optimizers = Optimizers(built, given or settings.optimizer, options, saved_names)
    checks.refuse_in_training(trace, stream)
    with checks.around_rehearsal(settings.update or ()):
        learner = Learner(setup, stream, trace, optimizers, length)
    for graph in learner.update_graphs:
        checks.refuse_in_update(graph)
    return learner


def length_of_run(settings: Settings, stream: Stream) -> Length:
    has_epochs = not stream.endless or settings.steps_per_epoch is not None
    if not has_epochs and not settings.max_steps and (settings.max_epochs or not settings.max_time):
        raise ValueError(
            "The training data is endless, so no epoch ends. Give steps_per_epoch or max_steps, or drop .repeat()."
        )
    epoch_steps = settings.steps_per_epoch
    if epoch_steps is None and stream.length:
        epoch_steps = math.ceil(stream.length / settings.accumulate)
    length = Length.from_limits(settings.max_steps, settings.max_epochs, settings.max_time)
    return attrs.evolve(length, epoch_steps=epoch_steps, has_epochs=has_epochs)
