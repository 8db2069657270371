"""Assembles the compiled training loop and chooses its compile mode. This is repeated when `trainable` changes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.backend import graphs
from trainer.backend.hardware import Hardware
from trainer.backend.variables import Backup, copies, sum_dtype, unique
from trainer.fitting.planner import Planner
from trainer.model.built import Built
from trainer.model.loss_scaling import LossScaling
from trainer.model.optimizers import Optimizers
from trainer.model.rates import Length
from trainer.model.tables import Tables
from trainer.settings import Settings
from trainer.setup import Setup
from trainer.traced import modes
from trainer.traced.blocks import Blocks
from trainer.traced.columns import Columns, Records
from trainer.traced.first_trace import Trace
from trainer.traced.gradients import Gradients
from trainer.traced.objective import Layout
from trainer.traced.own_step import OwnStep
from trainer.traced.rehearsal import Rehearsed, rehearse
from trainer.traced.replicas import Replicas
from trainer.traced.step import TrainingStep
from trainer.traced.update import Rules, usual_update


class CompiledLoop(NamedTuple):
    blocks: Blocks
    planner: Planner
    records: Columns[Records]
    updates: Sequence[Rehearsed]
    users_variables: dict[str, Any]
    """The module's variables, and any others that the user's code touches, by checkpoint name."""
    written: Sequence[Any]
    """The `users_variables` that `loss` may change."""
    backup: Backup
    """The `written` variables and the `Scheduled` values, as of the start of the last step."""


def compile_loop(
    setup: Setup, trace: Trace, optimizers: Optimizers, length: Length, scaling: LossScaling | None, rules: Rules
) -> CompiledLoop:
    """Call it inside the module's strategy scope."""
    settings, built, groups = setup.settings, setup.built, optimizers.groups
    hardware, turns = built.hardware, settings.update or (None,)
    distinct_turns = list(dict.fromkeys(turns))
    updates = [_rehearsed(turn, settings, built, optimizers) for turn in distinct_turns]
    traces = [trace.graph, *(update.graph for update in updates)]
    variables = users_variables(built, optimizers, traces)
    written = trace.written(list(variables.values()))
    backup = Backup(unique([*written, *(each.variable for each in built.scheduled.values())]), in_variables=True)

    measure_every = [each.every for each in settings.callbacks if each.wants_layer_stats and each.every]
    planner = Planner(groups, built.scheduled, [distinct_turns.index(turn) for turn in turns], length, measure_every)
    layout = Layout(trace.sums)
    records = Columns(Records(layout.width, len(groups), None, None, None, rules.meter.width if rules.meter else ()))

    accumulates = settings.accumulate > 1
    has_branches = len(updates) > 1 or (accumulates and any(len(layout.places[each.loss]) > 1 for each in groups))
    mode = _mode(settings, built, trace, traces, optimizers.tables, has_branches)
    replicas = Replicas(hardware, built.layers, written, trace.graph)
    keeps_slices = _keeps_slices(settings, built, mode)
    gradients = Gradients(
        setup.objective, trace.sums, groups, replicas, hardware, scaling, accumulates, optimizers.tables, keeps_slices
    )
    step = TrainingStep(
        built=built,
        replicas=replicas,
        groups=groups,
        gradients=gradients,
        updates=updates,
        rules=rules,
        backup=backup,
        plan=planner.columns,
        records=records,
    )
    return CompiledLoop(blocks_of(step, hardware, trace, mode), planner, records, updates, variables, written, backup)


def blocks_of(step: TrainingStep | OwnStep, hardware: Hardware, trace: Trace, mode: str) -> Blocks:
    if mode == "eager" and hardware.always_xla:
        raise ValueError('A TPU runs only compiled code. Debug with accelerator="cpu", compile="eager".')
    record = tf.TensorSpec([1, step.records.width], sum_dtype())
    return Blocks(hardware, step.replicas, step, [record], mode, modes.may_loop_under_xla(hardware, [trace.graph]))


def users_variables(built: Built, optimizers: Optimizers, traces: Sequence[tf.Graph | None]) -> dict[str, Any]:
    """The module's variables, and any others that the traces use, by checkpoint name."""
    found = built.variables()
    known = copies([*found.values(), *(each for group in optimizers.groups for each in group.state().values())])
    used = unique(variable for graph in traces for variable in graphs.variables(graph))
    outside = [variable for variable in used if id(variable) not in known]
    return found | {f"outside/{i}": variable for i, variable in enumerate(outside)}


def _rehearsed(turn: Any, settings: Settings, built: Built, optimizers: Optimizers) -> Rehearsed:
    if turn is None or isinstance(turn, str):
        return Rehearsed(usual_update(turn))
    eager_variables = list(built.variables().values()) if settings.compile == "eager" else None
    replicas = Replicas(built.hardware, built.layers)
    return rehearse(
        turn, built.call, built.module, optimizers.groups, replicas, settings.accumulate > 1, eager_variables
    )


def _keeps_slices(settings: Settings, built: Built, mode: str) -> bool:
    """Whether an embedding table's gradient may stay sparse, as `IndexedSlices`."""
    if any(map(callable, settings.update or ())):  # A user's update needs dense gradients.
        return False
    if built.hardware.always_xla:  # A TPU's all-reduce is dense.
        return False
    return settings.accumulate == 1 or mode in ("eager", "graph")  # XLA cannot resize a variable.


def _mode(
    settings: Settings,
    built: Built,
    trace: Trace,
    traces: Sequence[tf.Graph | None],
    tables: Tables,
    has_branches: bool,
) -> str:
    hardware, asked = built.hardware, settings.compile
    if asked == "xla" and hardware.replicas > 1 and not hardware.always_xla:
        if any(getattr(layer, "synchronized", False) for layer in built.layers):
            raise ValueError('XLA cannot compile synchronized BatchNormalization here. Use compile="graph".')
        if trace.gathered:
            raise ValueError('XLA cannot compile an all_gather across these replicas. Use compile="graph".')
    if asked == "auto" and settings.accumulate > 1 and tables.outweigh_the_rest:
        return "graph"  # Sparse updates gain more than XLA would.
    if asked == "auto" and not modes.prefers_xla(hardware, traces, has_branches):
        return "graph"
    return asked
