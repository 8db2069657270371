"""The outer loop, in plain Python: a block of steps, then what is due, then perhaps a checkpoint."""

import itertools
import math
import signal
import time

import tensorflow as tf

from trainer import intervals
from trainer.fitting import out_of_memory
from trainer.fitting.after_steps import AfterSteps, InterruptedEverywhere
from trainer.fitting.bad_steps import BadSteps
from trainer.fitting.hooks import Hooks
from trainer.fitting.parts import Parts
from trainer.fitting.reporter import Reporter
from trainer.fitting.saver import Saver
from trainer.fitting.signals import Interrupted, Signals
from trainer.fitting.stepper import Block, Stepper
from trainer.messages import warn
from trainer.pace import Pace


class Loop:
    def __init__(self, parts: Parts, hooks: Hooks, saver: Saver, reporter: Reporter, signals: Signals) -> None:
        self._parts, self._hooks, self._saver, self._signals = parts, hooks, saver, signals
        self._settings, self._run, self._progress = parts.settings, parts.run, parts.progress
        self._console = reporter.console
        epochs_are_passes = self._settings.steps_per_epoch is None
        self._stepper = Stepper(parts.learner, parts.feed, self._settings.accumulate, epochs_are_passes, parts.team)
        self._after_steps = AfterSteps(parts, hooks, saver, reporter, signals)
        self._pace = Pace(time.monotonic)
        self._told: set[str] = set()
        self._bad_step_error: Exception | None = None

    def train(self) -> None:
        """Trains until the run ends, pauses or fails, and saves a checkpoint in each case."""
        self._console.start(self._run.step, self._parts.learner.length.steps)
        try:
            self._train_until_paused()
            if self._saver.has_unsaved_work:
                self._saver.save()
            self._saver.finish()
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and self._signals.received:  # A second Ctrl-C exits without saving.
                raise
            is_on_all_hosts = error is self._bad_step_error or isinstance(error, InterruptedEverywhere)
            outcome = self._saver.rescue(not self._stepper.failed_mid_step, is_on_all_hosts)
            ending = f"The run ended after step {self._run.step}, {self._saver.doing}. {outcome}"
            if error is self._bad_step_error:  # The last point lies past the checkpoint, so a resumed run drops it.
                self._progress.add_training_point(self._progress.tally.results(), self._run.step + 1)
                self._hooks.log_points()
            if isinstance(error, tf.errors.ResourceExhaustedError):
                raise out_of_memory.explained(self._parts, ending, not self._after_steps.is_validating) from error
            if not isinstance(error, Interrupted):
                error.add_note(ending)
                raise
        if self._progress.is_done and not self._run.already_finished:
            self._parts.directory.mark_finished()
        self._console.close()
        if self._progress.is_done and not self._run.already_finished:
            self._parts.unmoved.warn()
        if self._signals.received or not self._progress.is_last_step:
            self._say_why_paused()

    def _train_until_paused(self) -> None:
        run, progress, saver = self._run, self._progress, self._saver
        max_seconds = intervals.parse(self._settings.max_time).seconds or math.inf
        save_every = intervals.parse(self._settings.checkpoint_every)
        began = saved_at = time.monotonic()
        saver.has_unsaved_work = not progress.is_done
        was_cut_short = progress.step_hooks_due or progress.epoch_ended or progress.row_is_open
        self._after_steps.catch_up()
        is_new_branch = run.step > 0 and not self._parts.resumes  # Saved at once, to be independent of its parent.
        if is_new_branch or (was_cut_short and progress.is_at_a_kept_step):
            saver.save()
        paused = False
        while not paused and not progress.is_last_step:
            self._take_steps()
            epoch_ended = progress.epoch_ended  # Read first, as catching up clears it.
            self._after_steps.catch_up()

            now = time.monotonic()
            ours = [
                self._signals.received,
                now - began >= max_seconds,
                now - saved_at >= (save_every.seconds or math.inf),
            ]
            answers = self._parts.team.gather(ours, "the end of a block")  # Any worker's signal; the chief's clock.
            self._signals.received = self._signals.received or max(received for received, _, _ in answers)
            _, out_of_time, time_to_save = answers[0]
            paused = bool(self._signals.received) or out_of_time

            if time_to_save or progress.is_at_a_kept_step or save_every.ends_at(run.step, run.epoch, epoch_ended):
                saver.save()
                saved_at = time.monotonic()
            elif self._parts.learner.may_raise:
                saver.keep_spare()

    def _take_steps(self) -> None:
        """One block."""
        run, progress = self._run, self._progress
        if progress.loop_callback.is_due_before_steps(run):
            with self._saver.redone_after_an_error("in a callback, before a step"):
                self._hooks.call("before_steps", [progress.loop_callback])
        self._parts.learner.planner.min_rate = run.min_rate
        count = self._steps_until_due()
        self._pace.begin()
        block = self._stepper.advance(run.step, count, run.epoch, run.rate_scale)
        seconds = self._pace.end(block.steps)
        self._note_time(block, seconds)

        if block.steps > block.ends_badly:
            progress.bad_streak = 0
        if block.ends_badly:
            self._skip_or_raise(block, seconds)
        self._count(block, seconds)
        if block.error:
            raise block.error

        epoch_steps = self._settings.steps_per_epoch
        if block.ended_pass or (epoch_steps and run.step % epoch_steps == 0):
            run.epoch += 1
            progress.epoch_ended = True
        progress.step_hooks_due = bool(self._hooks.due_after_step())
        self._console.advance(run.step, progress.step_epoch, progress.tally.row.means() | progress.tally.rates)
        for doubt in self._parts.learner.layout.doubts(block.records.sums):
            if doubt not in self._told:
                self._told.add(doubt)
                warn(doubt)
        last_batches, optimizers = block.edges[1:] - 1, block.records.norms.shape[1]
        self._parts.unmoved.after_steps(block.reported[last_batches, :optimizers], block.records.norms[last_batches])
        self._saver.poll()
        self._parts.directory.check_still_ours()

    def _steps_until_due(self) -> int:
        settings, step, learner = self._settings, self._run.step, self._parts.learner
        periods = [settings.steps_per_epoch, *(int(each.every or 0) for each in self._hooks.following_steps())]
        periods += [self._progress.validate_every.steps, intervals.parse(settings.checkpoint_every).steps]
        if learner.trace.metrics or learner.scaling:  # A log point reads these at its own step.
            periods.append(self._progress.log_every)
        ahead = [period - step % period for period in periods if period]
        if learner.length.max_steps:
            ahead.append(learner.length.max_steps - step)
        return min(self._parts.team.gather(min([self._pace.steps, *ahead]), "the start of a block"))

    def _note_time(self, block: Block, seconds: float) -> None:
        stopwatch = self._parts.stopwatch
        stopwatch.add("input", block.input_seconds)
        stopwatch.add("compiling", block.compiling_seconds)
        stopwatch.add("steps", max(seconds - block.input_seconds - block.compiling_seconds, 0))

    def _skip_or_raise(self, block: Block, seconds: float) -> None:
        """Handles a block whose last step was bad."""
        run, progress, good_steps = self._run, self._progress, block.steps - 1
        bad_step = block.part(good_steps, block.steps)
        bad_steps = BadSteps(run, self._parts.setup, self._parts.learner)
        if progress.bad_streak >= self._settings.max_bad_steps:
            if not progress.loop_callback.stops_at_bad_step(run, bad_steps.loss(bad_step)):
                batches = self._parts.feed.open_batches()
                self._stepper.take_back()
                self._count(block.part(0, good_steps), seconds)
                self._bad_step_error = bad_steps.error(bad_step, batches, self._saver.first_bad_weight())
                self._hooks.log_points()
                raise self._bad_step_error
            run.stop()
        self._stepper.skip()
        progress.bad_streak += 1

    def _count(self, block: Block, seconds: float) -> None:
        """Adds a block's steps to the run's totals, and queues the log points that fall within it."""
        if not block.steps:
            return
        run, progress, period = self._run, self._progress, self._progress.log_every
        inner_points = range(period - run.step % period, block.steps, period) if period else ()
        for start, stop in itertools.pairwise([0, *inner_points, block.steps]):
            part, share = block.part(start, stop), (stop - start) / block.steps
            progress.tally.add(part, seconds * share, block.input_seconds * share)
            progress.points += self._parts.learner.layer_points(part.records, part.edges, run.step)
            run.step += stop - start
            if period and run.step % period == 0:
                progress.add_training_point(progress.tally.results(), run.step)
        progress.step_epoch, self._parts.scored = run.epoch, {}
        self._saver.has_unsaved_work = True
        self._parts.learner.note_steps_in(run.dir)

    def _say_why_paused(self) -> None:
        cause = signal.Signals(self._signals.received).name if self._signals.received else "max_time"
        if self._settings.checkpoint_every is None:
            advice = "Nothing was saved."
        else:
            advice = f"Run it again with run_dir={self._run.history.run_dir!r} to go on."
        self._console.say(f"Paused by {cause} after step {self._run.step}. {advice}")
