"""What is due after a block of steps, in order: the logs, `on_step`, validation and its row, and `on_epoch_end`.

All of it follows from saved state, so a resumed run makes up whatever a signal or an error cut short.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

from trainer.backend.variables import read
from trainer.fitting.hooks import Hooks
from trainer.fitting.parts import Parts
from trainer.fitting.reporter import Reporter
from trainer.fitting.saver import Saver, holds
from trainer.fitting.signals import Interrupted, Signals
from trainer.inference import totals
from trainer.inference.evaluation import Evaluator
from trainer.messages import warn


class InterruptedEverywhere(Interrupted):
    """Raised on all workers at the same point, once any of them has received a signal."""


class AfterSteps:
    def __init__(self, parts: Parts, hooks: Hooks, saver: Saver, reporter: Reporter, signals: Signals) -> None:
        self._parts, self._run, self._progress = parts, parts.run, parts.progress
        self._hooks, self._saver, self._reporter, self._signals = hooks, saver, reporter, signals
        self.is_validating = False
        """Stays true after an error in a validation pass, so that the error handler can tell where it arose."""

    def catch_up(self) -> None:
        """Runs everything that is due at the current step, except a checkpoint."""
        run, progress, stopwatch = self._run, self._progress, self._parts.stopwatch
        self._hooks.log_points()
        if progress.step_hooks_due:
            with stopwatch.measuring("hooks"), self._saver.redone_after_an_error("in a callback's on_step"):
                progress.step_hooks_due = False
                run.metrics = progress.tally.so_far()
                self._hooks.call("on_step", self._hooks.due_after_step())
        row_is_due = progress.validate_every.ends_at(run.step, run.epoch, progress.epoch_ended) or progress.is_last_step
        if row_is_due or progress.epoch_ended:
            with self._keeping_what_was_scored() if run.callbacks else contextlib.nullcontext():
                if row_is_due:
                    self._end_row()
                if progress.epoch_ended:
                    with stopwatch.measuring("hooks"):
                        self._end_epoch()
        if progress.is_last_step:  # A hook may just have stopped the run.
            self._end_row()
            progress.add_training_point(progress.tally.last_results, run.step)
        self._hooks.log_points()

    @contextlib.contextmanager
    def _keeping_what_was_scored(self) -> Iterator[None]:
        """Remembers validated weights that a hook then changes: a checkpoint kept for its score must have them."""
        parts = self._parts
        weights = {f"weights/{index}": weight for index, weight in enumerate(parts.setup.built.weights)}
        before = {name: read(weight) for name, weight in weights.items()}
        yield
        if self._progress.is_at_a_kept_step:
            parts.scored = {name: old for name, old in before.items() if not holds(weights[name], old)} | parts.scored

    def _end_row(self) -> None:
        run, progress, saver = self._run, self._progress, self._saver
        if not progress.row_is_open:
            return
        with (
            self._parts.stopwatch.measuring("validation"),
            saver.redone_after_an_error("in validation"),
            self._parts.learner.averaged(bool(run.callbacks)),
        ):
            run.metrics = progress.tally.so_far()
            validation = progress.loop_callback.validate(run, self._validate)
            evaluators = self._parts.evaluators if validation else {}
            self._show_matrices(evaluators)
            progress.end_row(validation)
            self._reporter.console.row(run.step, progress.step_epoch + 1, run.metrics)
            saver.doing = "in a callback's on_validation"
            first = next(iter(evaluators.values()), None)
            with first.last_pass_in_metrics() if first and run.callbacks else contextlib.nullcontext():
                self._hooks.call("on_validation")
        self._hooks.log_points()
        self._reporter.events.flush(urgent=False)

    def _show_matrices(self, evaluators: dict[str, Evaluator]) -> None:
        run = self._run
        by_split = {split: evaluator.matrices for split, evaluator in evaluators.items()}
        run.matrices = {}
        for split, matrices in {"train": totals.matrices(self._parts.learner.trace.metrics), **by_split}.items():
            for name, matrix in matrices.items():
                run.matrices[name if split == "train" else f"{split}_{name}"] = matrix
                self._reporter.events.matrix(split, run.step, name, matrix)

    def _validate(self, each_batch: Callable | None = None) -> dict[str, float]:
        parts = self._parts
        values: dict[str, float] = {}
        for split, evaluator in parts.evaluators.items():
            self._saver.doing = f"while validating on data({split!r})"
            compiled = evaluator.blocks.compiling_seconds
            self.is_validating = True
            with parts.feed.stream.hold():
                results = evaluator.run(self._check_signals, each_batch)
            self.is_validating = False
            parts.stopwatch.add("compiling", evaluator.blocks.compiling_seconds - compiled)
            for group in parts.learner.optimizers.groups:
                if not math.isfinite(results.get(group.loss, 0)):
                    warn(f"The validation {group.loss} is not finite at step {self._run.step}. Check data({split!r}).")
            values |= {f"{split}_{name}": value for name, value in results.items()}
        return values

    def _check_signals(self, batches: int) -> None:
        """Checks for a signal during validation, so that a long pass does not delay the exit."""
        if received := max(self._parts.team.gather(self._signals.received, "validation")):
            self._signals.received = self._signals.received or received
            raise InterruptedEverywhere

    def _end_epoch(self) -> None:
        run, progress = self._run, self._progress
        if not run.callbacks:
            progress.epoch_ended = False
            return
        with self._saver.redone_after_an_error("in a callback's on_epoch_end"):
            progress.epoch_ended = False
            if progress.row_is_open:
                run.metrics = progress.tally.so_far()
            self._hooks.call("on_epoch_end")
