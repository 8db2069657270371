"""Training a module that takes its own steps, as a Keras model with its own `train_step` does.

Its optimizers are used directly, not cloned. `Built.variables` has their state, so this adds only their rates.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import keras
import tensorflow as tf

from trainer.backend import compile_internals, graphs, optimizer_internals, patching
from trainer.backend.held_optimizers import held_optimizers, held_parts, parts_of
from trainer.backend.variables import Backup, copies, raw, read
from trainer.data import Stream
from trainer.fitting.compiling import CompiledLoop, blocks_of, users_variables
from trainer.fitting.planner import Planner
from trainer.model import optimizer_templates
from trainer.model.members import Member
from trainer.model.optimizers import Group, Groups
from trainer.model.own_optimizer import OffsetSchedule
from trainer.model.rates import Length, Rates
from trainer.model.tables import Tables
from trainer.settings import DEFAULT_OPTIMIZER, Settings
from trainer.setup import Setup
from trainer.traced import modes
from trainer.traced.columns import Columns, Records
from trainer.traced.first_trace import Trace
from trainer.traced.own_step import OwnStep
from trainer.traced.replicas import Replicas

NEED_THE_TRAINERS_STEP = (
    "optimizer",
    "update",
    "accumulate",
    "clip_norm",
    "lazy_embeddings",
    "max_bad_steps",
    "spike_factor",
    "shard_optimizer",
)
_WAY_OUT = (
    "the model has its own train_step, which applies its gradients itself. Write a Module instead: what the step "
    "computes goes in loss(), and what it does with gradients in Trainer(update=...). See docs/recipes.md."
)


def refuse_what_needs_our_step(settings: Settings, is_a_range_test: bool) -> None:
    defaults = attrs.fields_dict(Settings)
    for name in NEED_THE_TRAINERS_STEP:
        value = getattr(settings, name)
        if value is not DEFAULT_OPTIMIZER if name == "optimizer" else value != defaults[name].default:
            raise ValueError(f"{name} cannot be used here: {_WAY_OUT}")
    if any(callback.wants_layer_stats for callback in settings.callbacks):
        raise ValueError(f"LayerStats cannot be used here: {_WAY_OUT}")
    if is_a_range_test:
        raise ValueError(f"find_learning_rate cannot be used here: {_WAY_OUT}")


class HeldOptimizers(Groups):
    """Stands in for `Optimizers`. Call `find_groups` after a trace inside `watching`."""

    scaling = None
    tables = Tables(set(), set(), set(), [])

    def __init__(self, setup: Setup, length: Length) -> None:
        self._model, self._schedule, self._length = setup.built.models[""], setup.settings.schedule, length
        self._held = held_optimizers(self._model)
        self._parts = held_parts(self._model)
        self._rate_variables = optimizer_internals.rate_variables(self._parts)
        self._updates: dict[int, int] = {}  # Updates per step, by the id of each optimizer that the step uses.
        self._variables: dict[str, Any] = {}
        self._rewritten: set[int] = set()  # The ids of rates that the step assigns itself.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Notes which optimizers a step uses, and how often."""
        counts: dict[int, collections.Counter] = collections.defaultdict(collections.Counter)  # Replicas are threads.

        def step(train_step: Callable, *arguments: Any) -> Any:
            counts[threading.get_ident()].clear()
            return train_step(*arguments)

        def apply(part: keras.Optimizer, method: Callable, *arguments: Any, **options: Any) -> Any:
            counts[threading.get_ident()][id(part)] += 1
            self._updates[id(part)] = counts[threading.get_ident()][id(part)]
            return method(*arguments, **options)

        with contextlib.ExitStack() as stack:
            rates = stack.enter_context(Backup(self._rate_variables))
            stack.enter_context(patching.wrapped(self._model, "train_step", step))
            for part in self._parts:
                stack.enter_context(patching.wrapped(part, "apply", functools.partial(apply, part)))
            yield
            self._rewritten |= copies(rates.changed())

    def find_groups(self, trace: Trace) -> None:
        self._rewritten |= copies(graphs.written_variables(trace.graph)) if trace.graph else set()
        used = {
            key: optimizer
            for key, optimizer in self._held.items()
            if any(id(part) in self._updates and not self._sets_own_rate(part) for part in parts_of(optimizer))
        }
        self._variables = {f"rates/{index}": rate for index, rate in enumerate(self._rate_variables)}
        used = used or {"": keras.optimizers.SGD(0.0)}  # The step uses none that we could set a rate on.
        self.groups = [self._group(key if len(used) > 1 else "", optimizer) for key, optimizer in used.items()]

    def variables(self) -> dict[str, Any]:
        return self._variables

    def averages(self) -> list[tuple[Any, Any]]:
        """(weight, average) pairs, swapped in at the end of `fit`. Validation uses the raw weights."""
        return [pair for member in self.members if member.optimizer.built for pair in member.averages()]

    def follow_trainable(self) -> None:
        """Does nothing: the model's `train_step` decides what it trains."""

    def share_state(self, is_final: bool = False) -> None:
        """Does nothing: the model's own optimizers are the ones that train."""

    def _sets_own_rate(self, part: keras.Optimizer) -> bool:
        return id(raw(optimizer_internals.own_rate(part))) in self._rewritten

    def _group(self, key: str, optimizer: keras.Optimizer) -> Group:
        members, reported = [], []
        for part in parts_of(optimizer):
            applied, shown = self._rates(part)
            members.append(Member(part, part, compile_internals.trained_by(part), applied))
            reported.append(shown)
        weights = [weight for member in members for weight in member.variables]
        return Group(key, optimizer, weights, members, reported[0])

    def _rates(self, part: keras.Optimizer) -> tuple[Rates, Rates]:
        """(planned rates, reported rates). An optimizer with a Keras schedule evaluates it, so the plan holds 1."""
        own = optimizer_templates.own_schedule(part)
        if not callable(own):
            rates = Rates(own if self._schedule is None else self._schedule, self._length)
            return rates, rates
        if self._schedule is not None:
            raise ValueError("Both schedule= and the optimizer's learning_rate are schedules. Keep one of them.")
        if isinstance(own, keras.optimizers.schedules.LearningRateSchedule):
            first = tf.Variable(read(compile_internals.count_of(part)), trainable=False)
            self._variables[f"rates/{len(self._variables)}"] = first
            own = OffsetSchedule(own, first, self._updates.get(id(part), 1))
        return Rates(1.0, self._length), Rates(own, self._length)


def traced(setup: Setup, stream: Stream, trainable: Any, length: Length) -> tuple[Trace, Any]:
    """Traces the step, which builds its optimizers, and returns both. `trainable` comes from a checkpoint."""
    optimizers = HeldOptimizers(setup, length)
    with optimizers.watching():
        trace = setup.trace(stream, training=True, watched=True)
        if trainable is not None:
            setup.built.trainable_flags().set_state(trainable)
            trace = setup.trace(stream, training=True, watched=True)
    setup.checks.refuse_in_any_pass(trace)
    with setup.built.hardware.scope():
        optimizers.find_groups(trace)
    return trace, optimizers


def compile_loop(setup: Setup, trace: Trace, optimizers: Any, length: Length) -> CompiledLoop:
    """Call it inside the module's strategy scope. No step is skipped or rolled back, so the backup is empty."""
    built, hardware, mode = setup.built, setup.built.hardware, setup.settings.compile
    variables = users_variables(built, optimizers, [trace.graph])
    known = copies(optimizers.variables().values())
    variables = {name: each for name, each in variables.items() if id(raw(each)) not in known}
    written = trace.written(list(variables.values())) if trace.graph else list(variables.values())
    # The optimizers keep the weights and their own state equal on all replicas.
    of_optimizers = copies(each for name, each in variables.items() if name.startswith("optimizer/"))
    local = [each for each in written if not each.trainable and id(raw(each)) not in of_optimizers]
    replicas = Replicas(hardware, built.layers, local, trace.graph)

    if mode == "xla" and hardware.replicas > 1 and not hardware.always_xla:
        raise ValueError('XLA cannot compile a model\'s own train_step across these replicas. Use compile="graph".')
    if mode == "auto" and not modes.prefers_xla(hardware, [trace.graph], False):
        mode = "graph"
    planner = Planner(optimizers.groups, {}, [0], length)
    records = Columns(Records(0, len(optimizers.groups), None, None, None))
    step = OwnStep(
        built=built,
        objective=setup.objective,
        replicas=replicas,
        optimizers=[member.optimizer for member in optimizers.members],
        group_count=len(optimizers.groups),
        plan=planner.columns,
        records=records,
    )
    blocks = blocks_of(step, hardware, trace, mode)
    return CompiledLoop(blocks, planner, records, [], variables, written, Backup([]))
