"""A module and its optimizers, joined into a compiled loop that can take steps."""

import contextlib
import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.backend import graphs
from trainer.backend.variables import copies, is_seed, preserved, read, sum_dtype, unique
from trainer.data import Stream
from trainer.fitting.planner import Planner
from trainer.from_keras.module import KerasModule
from trainer.messages import warn
from trainer.model import tables
from trainer.model.built import Built
from trainer.model.loss_scaling import LossScaling
from trainer.model.optimizers import Optimizers
from trainer.model.rates import Length
from trainer.settings import DEFAULT_OPTIMIZER, Settings
from trainer.setup import Setup
from trainer.traced import blocks, first_trace, modes
from trainer.traced.columns import Columns, Records
from trainer.traced.gradients import Gradients
from trainer.traced.objective import Layout, Objective
from trainer.traced.rehearsal import Rehearsed, rehearse
from trainer.traced.replicas import Replicas
from trainer.traced.spikes import Spikes
from trainer.traced.step import Training
from trainer.traced.undo import Undo
from trainer.traced.update import usual_update
from trainer.weighted import Weighted, terms_of


class Learner:
    def __init__(
        self,
        settings: Settings,
        built: Built,
        objective: Objective,
        trace: first_trace.Trace,
        optimizers: Optimizers,
        stream: Stream,
        length: Length,
    ) -> None:
        self._settings, self._built, self._objective, self._stream = settings, built, objective, stream
        self.trace, self.optimizers, self.length = trace, optimizers, length
        self.layout = Layout(trace.sums)
        self.records = Columns(Records(self.layout.width, len(optimizers.groups), None, None, None, None))
        self._turns = settings.update or (None,)
        with built.hardware.scope():
            self.scaling = self._loss_scaling()
            keys = [group.key for group in optimizers.groups]
            self.spikes = Spikes(settings.spike_factor, keys) if settings.spike_factor else None
            self._assemble()

    @property
    def mode(self) -> str:
        """How the usual step runs."""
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
        value = terms_of(self.trace.result[self.optimizers.groups[0].loss])[0].value
        shape = value.values.shape if isinstance(value, Weighted) else value.shape
        if shape.rank not in (2, 3) or shape[1] == 1 or (shape.rank == 3 and shape[2] != 1):
            return False
        leaves = tf.nest.flatten(self.trace.batch)
        has_ids = any(leaf.dtype == tf.string or (leaf.dtype.is_integer and leaf.shape.rank == 2) for leaf in leaves)
        return has_ids or isinstance(value, Weighted)

    @property
    def update_graphs(self) -> list[tf.Graph | None]:
        return [update.graph for update in self._updates]

    def variables(self) -> dict[str, Any]:
        """Everything that a step changes, by its name in a checkpoint."""
        found = self._users_variables | self.optimizers.variables()
        if self.scaling:
            found |= {"loss_scale/scale": self.scaling.scale, "loss_scale/streak": self.scaling.streak}
        if self.spikes:
            found |= self.spikes.variables()
        return found

    def names_of_averages(self) -> dict[str, str]:
        names = {id(variable): name for name, variable in self.variables().items()}
        return {names[id(weight)]: names[id(average)] for weight, average in self.optimizers.averages()}

    def names_of_unchanging_weights(self) -> list[str]:
        """Those that no step writes."""
        changed = [variable for group in self.optimizers.groups for variable in group.variables]
        changed += self._written
        changed += [variable for update in self._updates for variable in update.provisional]
        ids = copies(changed)
        weights = {name: each for name, each in self._users_variables.items() if name.startswith("weights/")}
        return [name for name, weight in weights.items() if id(weight.value) not in ids]

    def layer_stats(self) -> dict[str, float]:
        return {}

    def note_steps_in(self, directory: str) -> None:
        self._built.past.trained, self._built.past.run_dir = True, directory

    def prepare(self) -> None:
        """Traces, and compiles if it can, so that whatever is wrong shows before the first step."""
        self._usual_page = self._stream.preview()
        self.blocks.prepare(self._usual_page, self.planner.blank())
        if self.blocks.mode == "xla" and self._usual_page.form.layout == "boxed":
            warn('XLA compiles again for each new shape of batch. Pad to a few fixed lengths, or use compile="auto".')

    def follow_trainable(self) -> None:
        """After a hook has changed which weights train."""
        eager = self._settings.compile == "eager"
        self.trace = first_trace.of_loss(self._built, self._objective, self._stream, True, eager)
        with self._built.hardware.scope():
            self.optimizers.follow_trainable()
            self._assemble()
        self.blocks.prepare(self._usual_page, self.planner.blank())

    def take_back_step(self) -> None:
        """Leaves the state as it was before the last step that was opened, which must not have been applied."""
        self._undo.put_back()

    def skip_step(self) -> None:
        """As `take_back_step`, but the next step gets new random numbers, and the `Scheduled` values stay."""
        moving_on = [variable for variable in self._written if is_seed(variable)]
        self._undo.put_back(but_not=[*moving_on, *self._scheduled])

    def take_averages(self) -> None:
        for weight, average in self.optimizers.averages():
            weight.assign(read(average))

    @contextlib.contextmanager
    def averaged(self, may_be_changed: bool) -> Iterator[None]:
        """Lends the model the weights that `use_ema` has averaged."""
        pairs = self.optimizers.averages()
        with preserved(weight for weight, _ in pairs):
            self.take_averages()
            yield
            if may_be_changed and not all(np.array_equal(read(w), read(mean), equal_nan=True) for w, mean in pairs):
                raise ValueError(
                    "A callback's on_validation changed the weights, but under use_ema the model only holds the "
                    "averages there, and the change would be lost. Make it in on_step or on_epoch_end."
                )

    def _loss_scaling(self) -> LossScaling | None:
        if self.optimizers.scaling:
            return LossScaling(*self.optimizers.scaling)
        if any(layer.compute_dtype == "float16" for layer in self._built.layers):
            return LossScaling()
        return None

    def _assemble(self) -> None:
        settings, built, groups = self._settings, self._built, self.optimizers.groups
        accumulates = settings.accumulate > 1
        distinct_turns = list(dict.fromkeys(self._turns))
        self._updates = [self._rehearsed(turn) for turn in distinct_turns]
        self._users_variables = self._find_users_variables()
        self._written = self.trace.written(list(self._users_variables.values()))
        self._scheduled = [scheduled.variable for scheduled in built.scheduled.values()]
        self._undo = Undo(unique([*self._written, *self._scheduled]), accumulates)
        turns = [distinct_turns.index(turn) for turn in self._turns]
        self.planner = Planner(groups, built.scheduled, turns, self.length)

        replicas = Replicas(built.hardware, built.layers, self._written, self.trace.graph)
        self.tables = tables.find(built.layers, self.optimizers.members, settings.lazy_embeddings)
        mode = self._compile_mode()
        gradients = Gradients(
            self._objective,
            self.layout,
            self.trace.sums,
            groups,
            replicas,
            built.hardware,
            self.scaling,
            accumulates,
            self.tables,
            self._keeps_slices(mode),
        )
        training = Training(
            module=built.module,
            call=built.call,
            layers=built.layers,
            hardware=built.hardware,
            replicas=replicas,
            groups=groups,
            scheduled=self._scheduled,
            gradients=gradients,
            updates=self._updates,
            clip_norm=settings.clip_norm,
            scaling=self.scaling,
            spikes=self.spikes,
            undo=self._undo,
            plan=self.planner.columns,
            records=self.records,
        )
        record = tf.TensorSpec([1, self.records.width], sum_dtype())
        whole = modes.may_loop_under_xla(built.hardware, [self.trace.graph])
        self.blocks = blocks.Blocks(built.hardware, replicas, training, [record], mode, whole)

    def _rehearsed(self, turn: Any) -> Rehearsed:
        if turn is None or isinstance(turn, str):
            return Rehearsed(usual_update(turn))
        built, settings = self._built, self._settings
        eager_variables = list(built.variables().values()) if settings.compile == "eager" else None
        replicas = Replicas(built.hardware, built.layers)
        accumulates = settings.accumulate > 1
        return rehearse(turn, built.call, built.module, self.optimizers.groups, replicas, accumulates, eager_variables)

    def _find_users_variables(self) -> dict[str, Any]:
        """Those of the module, and any others that the traces use."""
        found = self._built.variables()
        known = copies([*found.values(), *self.optimizers.variables().values()])
        used = unique(
            variable for graph in [self.trace.graph, *self.update_graphs] for variable in graphs.variables(graph)
        )
        outside = [variable for variable in used if id(variable) not in known]
        return found | {f"outside/{i}": variable for i, variable in enumerate(outside)}

    def _keeps_slices(self, mode: str) -> bool:
        """Whether a table's gradient may hold only the rows that were read."""
        if any(map(callable, self._turns)):  # A user's arithmetic needs the table's shape,
            return False
        if self._built.hardware.always_xla:  # and so does a TPU's sum over cores.
            return False
        return self._settings.accumulate == 1 or mode in ("eager", "graph")  # XLA has no variable that grows.

    def _compile_mode(self) -> str:
        hardware, asked = self._built.hardware, self._settings.compile
        if asked == "eager" and hardware.always_xla:
            raise ValueError('A TPU runs only compiled code. Debug with accelerator="cpu", compile="eager".')
        synchronized = any(getattr(layer, "synchronized", False) for layer in self._built.layers)
        if asked == "xla" and hardware.replicas > 1 and not hardware.always_xla:
            if synchronized:
                raise ValueError('XLA cannot compile synchronized BatchNormalization here. Use compile="graph".')
            if self.trace.gathered:
                raise ValueError('XLA cannot compile an all_gather across these replicas. Use compile="graph".')
        if asked == "auto" and self._settings.accumulate > 1 and self.tables.outweigh_the_rest:
            return "graph"  # Updates by row gain more than XLA would.
        traces = [self.trace.graph, *self.update_graphs]
        if asked == "auto" and not modes.prefers_xla(hardware, traces, takes_turns=len(self._updates) > 1):
            return "graph"
        return asked


def make_learner(
    setup: Setup,
    stream: Stream,
    trainable: Any = None,
    saved_names: Collection[str] = (),
    replace_schedule: bool = False,
) -> Learner:
    """`trainable` are flags from a checkpoint. They go by position, so they wait until every layer is built."""
    settings, built, checks = setup.settings, setup.built, setup.checks
    length = length_of_run(settings, stream)
    trace = setup.trace(stream, training=True, watched=True)
    if trainable is not None:
        built.trainable_flags().set_state(trainable)
        trace = setup.trace(stream, training=True, watched=True)
    checks.refuse_in_any_pass(trace)
    with built.hardware.scope():
        optimizers = _optimizers(settings, built, length, replace_schedule)
    checks.refuse_in_training(trace, stream)
    with checks.around_rehearsal(settings.update or ()):
        learner = Learner(settings, built, setup.objective, trace, optimizers, stream, length)
    for graph in learner.update_graphs:
        checks.refuse_in_update(graph)
    return learner


def _optimizers(settings: Settings, built: Built, length: Length, replace_schedule: bool) -> Optimizers:
    module, models = built.module, built.models
    if settings.optimizer is DEFAULT_OPTIMIZER and isinstance(module, KerasModule) and module.model.optimizer:
        return Optimizers(models, module.model.optimizer, settings.schedule, length, replace_schedule, goes_on=True)
    return Optimizers(models, settings.optimizer, settings.schedule, length, replace_schedule)


def length_of_run(settings: Settings, stream: Stream) -> Length:
    has_epochs = not stream.endless or settings.steps_per_epoch is not None
    if not has_epochs and not settings.max_steps and (settings.max_epochs or not settings.max_time):
        raise ValueError(
            "The training data is endless, so no epoch ends. Give steps_per_epoch or max_steps, or drop .repeat()."
        )
    epoch_steps = settings.steps_per_epoch
    if epoch_steps is None and stream.length:
        epoch_steps = math.ceil(stream.length / settings.accumulate)
    has_a_limit = settings.max_steps or settings.max_epochs or settings.max_time
    return Length(settings.max_steps, settings.max_epochs if has_a_limit else 1, epoch_steps, has_epochs)
