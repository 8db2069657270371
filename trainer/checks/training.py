"""The checks on a module, grouped by when they run: around its traces, before its first step, and around hooks."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf

from trainer.backend import graphs, seeds
from trainer.checks import doubts, foreign_methods, hooks, loss, models, python_state, refusals, scalars
from trainer.checks.watching import Watcher
from trainer.data import Stream
from trainer.messages import warn
from trainer.model import inventory
from trainer.model.built import Built
from trainer.traced import first_trace
from trainer.traced.first_trace import Trace
from trainer.traced.objective import Objective


class Checks:
    def __init__(self, built: Built, objective: Objective, losses: list[str], splits: Sequence[str]) -> None:
        """`losses` are the names that optimizers minimise, and `splits` those of validation."""
        self._built, self._objective, self._losses, self._splits = built, objective, losses, splits
        self.watcher = Watcher(built)
        """Records the first trace of training, for the other checks."""
        self._is_eager = False
        self._read_by_data: set[str] = set()
        self._foreign = foreign_methods.names(built.module)
        self._foreign_used: set[str] = set()
        self._update_objects: dict[str, Any] = {}
        self._set_by_update: dict[str, Any] = {}

    @contextlib.contextmanager
    def around_data(self, has_hooks: bool) -> Iterator[None]:
        """Notes which attributes `data` reads, if a hook may change them later."""
        module = self._built.module
        read: set[str] = set()
        before = {name: id(value) for name, value in inventory.attributes(module).items()}
        with contextlib.ExitStack() as stack:
            if has_hooks:
                stack.enter_context(python_state.reads_noted(module, read))
            if self._foreign:
                stack.enter_context(python_state.reads_noted(module, self._foreign_used, self._foreign))
            yield
        written = {name for name, value in inventory.attributes(module).items() if before.get(name) != id(value)}
        self._read_by_data |= read - written

    @contextlib.contextmanager
    def around_rehearsal(self, updates: Sequence[Any]) -> Iterator[None]:
        """Notes the Python values that the user's updates change."""
        self._update_objects = {type(each).__name__: each for each in updates if hasattr(each, "__dict__")}
        before = self._running_values()
        yield
        after = self._running_values()
        self._set_by_update = {name: value for name, value in after.items() if before.get(name, value) != value}

    def warn_of_counting_updates(self) -> None:
        """After the step is traced, warns of Python values that change at each call of the update, like counters."""
        now = self._running_values()
        for name, value in self._set_by_update.items():
            if now.get(name, value) != value:
                warn(
                    f"The update changes {name}, but Python code runs only when it is traced, and not at each step. "
                    "Keep it in a tf.Variable made in build(), or use a Scheduled for the step."
                )

    def _running_values(self) -> dict[str, Any]:
        return self.watcher.running_values() | python_state.running_values(self._update_objects)

    def refuse_before_tracing(self) -> None:
        refusals.check_recurrent_state(self._built)

    def refuse_in_any_pass(self, trace: Trace) -> None:
        self._is_eager = trace.graph is None
        refusals.check_placement(self._built, trace)
        refusals.check_scheduled(self._built, trace.graph)
        refusals.check_names(list(trace.result), trace.metrics, self._built.scheduled, self._splits)

    def refuse_in_training(self, trace: Trace, stream: Stream) -> None:
        refusals.check_losses(list(trace.result), self._losses)
        refusals.check_untrained_weights(self._built, self._objective, stream, trace, self.watcher.seen, self._losses)

    def refuse_in_update(self, graph: tf.Graph | None) -> None:
        if graph is None:
            return
        refusals.check_scheduled(self._built, graph)
        if self._built.hardware.replicas > 1:
            refusals.check_mirrored(self._built, graphs.written_variables(graph))
            for reason in loss.unsaved_randomness(graph, "The update"):
                raise ValueError(f"{reason}. As it is, each replica would draw other numbers, and their weights part.")

    def caveats(self, trace: Trace, update_graphs: Sequence[tf.Graph | None]) -> Iterator[str]:
        """Yields the reasons why a resumed run would differ from an uninterrupted one."""
        yield from loss.unsaved_randomness(trace.graph, "loss()")
        for graph in update_graphs:
            yield from loss.unsaved_randomness(graph, "The update")

    def warn_of_a_warm_start(self, directory: str) -> None:
        """Warns if a run with no checkpoint starts from weights that were already trained."""
        for message in models.trained_before(self._built):
            warn(message)
        if self._built.past.run_dir == directory:
            warn(
                f"This module has taken steps in {directory} that no checkpoint holds, so the run starts from other "
                "weights than it did then. Make a new module for the same run, or use another run_dir."
            )

    def warn_of_doubts(self, trace: Trace, stream: Stream, replicas: int, accumulate: int) -> None:
        models.note_training(self._built)
        if self._built.traits.takes_own_steps:
            return
        for doubt in doubts.messages(self._built, self._objective, stream, trace, self.watcher.seen, self._losses):
            warn(doubt)
        if loss.compares_examples(trace, self._losses):
            if accumulate > 1:
                warn(
                    "loss() compares examples through all_gather, which under accumulate gives one batch, and not the "
                    "whole step's. For more negatives, use a larger batch_size and more devices."
                )
        elif replicas > 1 or accumulate > 1:
            batch, adds_losses = stream.peek(), bool(self.watcher.seen.added)
            for name, message in scalars.that_are_no_means(self._built, self._objective, trace, batch, adds_losses):
                # In the user's own strategy scope, Keras also trains on a per-replica loss, so only warn.
                if name in self._losses and replicas > 1 and self._built.traits.strategy is None:
                    raise ValueError(message)
                warn(message)

    def warn_of_foreign_methods(self, stream: Stream, callbacks: Sequence[Any], given: Collection[str]) -> None:
        """`given` are the names of the Trainer's arguments that do not have their defaults."""
        module = self._built.module
        if not any(foreign_methods.messages(module, self._foreign - self._foreign_used, callbacks, given)):
            return
        with seeds.preserved(), python_state.reads_noted(module, self._foreign_used, self._foreign):
            for training in (True, False):
                with contextlib.suppress(Exception):  # Validation may have another form of batch, or be absent.
                    first_trace.of_loss(self._built, self._objective, stream, training, self._is_eager)
        for message in foreign_methods.messages(module, self._foreign - self._foreign_used, callbacks, given):
            warn(message)

    @contextlib.contextmanager
    def around_hook(self, hook: str, optimizers: Sequence[Any], traced: bool) -> Iterator[None]:
        module, read = self._built.module, self.watcher.seen.attributes_read
        with contextlib.ExitStack() as stack:
            stack.enter_context(hooks.rates_unchanged(hook, optimizers))
            stack.enter_context(hooks.contents_unchanged(hook, module, self._read_by_data, "data()"))
            if traced:
                stack.enter_context(hooks.contents_unchanged(hook, module, read, "loss()"))
                stack.enter_context(hooks.constants_unchanged(hook, module, read, self._built.layers, optimizers))
            stack.enter_context(hooks.scheduled_unchanged(hook, self._built))
            yield
