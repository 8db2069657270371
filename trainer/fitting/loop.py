"""The outer loop, in plain Python: what is due after a block of steps, and in what order.

What is due follows from saved state alone, so a resumed run makes up whatever a signal or an error cut short.
"""

import itertools
import math
import signal
import time

import attrs

from trainer import intervals
from trainer.backend.workers import Team
from trainer.callback import Run
from trainer.checkpoints.directory import RunDirectory
from trainer.checks import hooks as hook_checks
from trainer.fitting.bad_steps import BadSteps
from trainer.fitting.hooks import Hooks
from trainer.fitting.learner import Learner
from trainer.fitting.progress import Progress
from trainer.fitting.reporter import Reporter
from trainer.fitting.saver import Saver
from trainer.fitting.signals import Interrupted, Signals
from trainer.fitting.stepper import Block, Stepper
from trainer.inference.evaluation import Evaluator
from trainer.messages import warn
from trainer.pace import Pace
from trainer.settings import Settings


@attrs.frozen(eq=False, kw_only=True)
class Loop:
    settings: Settings
    run: Run
    progress: Progress
    learner: Learner
    stepper: Stepper
    bad_steps: BadSteps
    evaluators: dict[str, Evaluator]
    hooks: Hooks
    saver: Saver
    reporter: Reporter
    signals: Signals
    team: Team
    directory: RunDirectory
    pace: Pace = attrs.Factory(Pace)
    told: set[str] = attrs.Factory(set)

    def train(self) -> None:
        """Until the run's end, a pause or an error. Each leaves a checkpoint."""
        self.reporter.console.start(self.run.step, self.learner.length.steps)
        try:
            self._train_until_paused()
            if self.saver.has_unsaved_work:
                self.saver.save()
            self.saver.finish()
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and self.signals.heard:  # A second Ctrl-C does not wait.
                raise
            outcome = self.saver.rescue(is_whole=not self.stepper.is_torn)
            if not isinstance(error, Interrupted):
                error.add_note(f"The run ended after step {self.run.step}, {self.saver.doing}. {outcome}")
                raise
        if self.progress.is_done:
            self.directory.mark_finished()
        self.reporter.console.close()
        if self.signals.heard or not self.progress.is_last_step:
            self._say_why_paused()

    def _train_until_paused(self) -> None:
        max_seconds = intervals.parse(self.settings.max_time).seconds or math.inf
        save_every = intervals.parse(self.settings.checkpoint_every)
        began = saved_at = time.monotonic()
        self.saver.has_unsaved_work = not self.progress.is_done
        was_cut_short = self.progress.step_hooks_due or self.progress.epoch_ended or self.progress.row_is_open
        self._catch_up()
        if was_cut_short and self._is_at_a_kept_step():
            self.saver.save()
        paused = False
        while not paused and not self.progress.is_last_step:
            self._take_steps()
            epoch_ended = self.progress.epoch_ended  # Read first, as catching up clears it.
            self._catch_up()

            now = time.monotonic()
            ours = [self.signals.heard, now - began >= max_seconds, now - saved_at >= (save_every.seconds or math.inf)]
            answers = self.team.gather(ours)  # Any worker's signal counts, and the chief's clock.
            self.signals.heard = self.signals.heard or max(heard for heard, _, _ in answers)
            _, out_of_time, time_to_save = answers[0]
            paused = bool(self.signals.heard) or out_of_time

            is_kept = self._is_at_a_kept_step()
            if time_to_save or is_kept or save_every.ends_at(self.run.step, self.run.epoch, epoch_ended):
                self.saver.save()
                saved_at = time.monotonic()
            elif self.learner.may_raise:
                self.saver.keep_spare()

    def _is_at_a_kept_step(self) -> bool:
        return any(self.run.step in steps for steps in self.run.kept_checkpoints.values())

    def _take_steps(self) -> None:
        """One block."""
        run, progress = self.run, self.progress
        count = self._steps_until_due()
        self.pace.begin()
        block = self.stepper.advance(run.step, count, run.epoch, run.rate_scale)
        seconds = self.pace.end(block.steps)

        good_steps = block.steps - block.ends_badly
        if good_steps:
            progress.bad_streak = 0
        if block.ends_badly and progress.bad_streak >= self.bad_steps.allowed:
            batches = self.stepper.feed.open_batches()
            self.stepper.take_back()
            self._count(block.part(0, good_steps), seconds)
            raise self.bad_steps.error(block.part(good_steps, block.steps), batches, self.saver.first_bad_weight())
        if block.ends_badly:
            self.stepper.skip()
            progress.bad_streak += 1
        self._count(block, seconds)
        if block.error:
            raise block.error

        epoch_steps = self.settings.steps_per_epoch
        if block.ended_pass or (epoch_steps and run.step % epoch_steps == 0):
            run.epoch += 1
            progress.epoch_ended = True
        progress.step_hooks_due = bool(self.hooks.due_after_step())
        self.reporter.console.advance(run.step, progress.step_epoch, progress.tally.row.means() | progress.tally.rates)
        self._tell_doubts(block)
        self.saver.poll()
        self.directory.check_still_ours()

    def _tell_doubts(self, block: Block) -> None:
        for doubt in self.learner.layout.doubts(block.records.sums):
            if doubt not in self.told:
                self.told.add(doubt)
                warn(doubt)

    def _steps_until_due(self) -> int:
        settings, step = self.settings, self.run.step
        periods = [settings.steps_per_epoch, *(callback.every for callback in self.run.callbacks)]
        periods += [intervals.parse(each).steps for each in (settings.validate_every, settings.checkpoint_every)]
        if self.learner.trace.metrics or self.learner.scaling:  # A point must then read variables at its own step.
            periods.append(intervals.parse(settings.log_every).steps)
        ahead = [period - step % period for period in periods if period]
        if self.learner.length.max_steps:
            ahead.append(self.learner.length.max_steps - step)
        return min(self.team.gather(min([self.pace.steps, *ahead])))

    def _count(self, block: Block, seconds: float) -> None:
        """Adds a block's steps to the run, with the points that fall among them."""
        if not block.steps:
            return
        run, tally = self.run, self.progress.tally
        period = intervals.parse(self.settings.log_every).steps
        inner_points = range(period - run.step % period, block.steps, period) if period else ()
        for start, stop in itertools.pairwise([0, *inner_points, block.steps]):
            tally.add(block.part(start, stop), seconds * (stop - start) / block.steps)
            run.step += stop - start
            if period and run.step % period == 0:
                self._add_training_point(tally.results())
        self.progress.step_epoch = run.epoch
        self.saver.has_unsaved_work = True
        self.learner.note_steps_in(run.dir)

    def _catch_up(self) -> None:
        """All that is due at the present step, but for a checkpoint."""
        run, progress = self.run, self.progress
        self.hooks.log_points()
        if progress.step_hooks_due:
            with self.saver.redone_after_an_error("in a callback's on_step"):
                progress.step_hooks_due = False
                run.metrics = progress.tally.so_far()
                self.hooks.call("on_step", callbacks=self.hooks.due_after_step())
        row_is_due = intervals.parse(self.settings.validate_every).ends_at(run.step, run.epoch, progress.epoch_ended)
        if row_is_due or progress.is_last_step:
            self._end_row()
        if progress.epoch_ended:
            self._end_epoch()
        if progress.is_last_step:  # A hook may just have stopped the run.
            self._end_row()
            self._add_training_point(progress.tally.last_results)
        self.hooks.log_points()

    def _end_row(self) -> None:
        run, progress = self.run, self.progress
        if not progress.row_is_open:
            return
        with self.saver.redone_after_an_error("in validation"), self.learner.averaged(bool(run.callbacks)):
            validation: dict[str, float] = {}
            for split, evaluator in self.evaluators.items():
                self.saver.doing = f"while validating on data({split!r})"
                validation |= self._validate(split, evaluator)
            if validation:
                progress.points.append((run.step, validation))
            run.metrics = progress.tally.end_row() | validation | progress.tally.rates
            run.history.add(run.step, run.metrics)
            self.reporter.console.row(run.step, progress.step_epoch + 1, run.metrics)
            self.saver.doing = "in a callback's on_validation"
            self.hooks.call("on_validation")
        self.hooks.log_points()
        self.reporter.events.flush(urgent=False)

    def _validate(self, split: str, evaluator: Evaluator) -> dict[str, float]:
        def listen(batches: int) -> None:
            heard = max(self.team.gather(self.signals.heard))
            if heard:
                self.signals.heard = self.signals.heard or heard
                raise Interrupted

        with self.stepper.feed.stream.hold():
            results = evaluator.run(listen)
        for group in self.learner.optimizers.groups:
            if not math.isfinite(results.get(group.loss, 0)):
                warn(f"The validation {group.loss} is not finite at step {self.run.step}. Check data({split!r}).")
        return {f"{split}_{name}": value for name, value in results.items()}

    def _end_epoch(self) -> None:
        run, progress = self.run, self.progress
        if not run.callbacks:
            progress.epoch_ended = False
            return
        with self.saver.redone_after_an_error("in a callback's on_epoch_end"):
            progress.epoch_ended = False
            if progress.row_is_open:
                run.metrics = progress.tally.so_far()
            with hook_checks.scored_weights_unchanged(run.weights if self._is_at_a_kept_step() else []):
                self.hooks.call("on_epoch_end")

    def _add_training_point(self, results: dict[str, float]) -> None:
        if self.settings.log_every is None:
            return
        point = self.progress.tally.end_point(results)
        if point:
            self.progress.points.append((self.run.step, point))

    def _say_why_paused(self) -> None:
        cause = signal.Signals(self.signals.heard).name if self.signals.heard else "max_time"
        if self.settings.checkpoint_every is None:
            advice = "Nothing was saved."
        else:
            advice = f"Run it again with run_dir={self.run.history.run_dir!r} to go on."
        self.reporter.console.say(f"Paused by {cause} after step {self.run.step}. {advice}")
