"""Between the set-up and the first step: the last checks, and then the first writes."""

import math
import os

from trainer import intervals
from trainer.checkpoints.store import Checkpoints
from trainer.checks import hooks as hook_checks
from trainer.fitting import description
from trainer.fitting.parts import Parts
from trainer.fitting.reporter import Reporter
from trainer.messages import warn
from trainer.model import adapted
from trainer.resuming import comparison
from trainer.resuming.origin import Origin
from trainer.settings import DEFAULT_OPTIMIZER


def check(parts: Parts, origin: Origin) -> None:
    """Runs the last checks. It also traces and compiles the step, as some faults show only then."""
    setup, settings, learner, progress = parts.setup, parts.settings, parts.learner, parts.progress
    checks = setup.checks
    if origin.is_branch and progress.is_last_step:
        raise ValueError(
            f"start_from is at step {parts.run.step}, after {parts.run.epoch} epochs, so the branch has nothing to "
            "train. Its limits of steps and epochs count from the parent's start: raise them."
        )
    if not parts.resumes:
        caveats = [caveat for stream in reversed(parts.streams.values()) for caveat in stream.caveats()]
        for caveat in [*caveats, *checks.caveats(learner.trace, learner.update_graphs)]:
            warn(f"{caveat}. As it is, a resumed run goes on from the right place, but will not be the same run.")
    if origin.checkpoint is None:
        checks.warn_of_a_warm_start(parts.run.dir)
    hook_checks.check_callbacks(settings.callbacks)
    given = [name for name in ("schedule", "update", "callbacks") if getattr(settings, name)]
    given += [] if settings.optimizer is DEFAULT_OPTIMIZER else ["optimizer"]
    checks.warn_of_foreign_methods(parts.feed.stream, settings.callbacks, given)
    if not learner.length.has_epochs and intervals.parse(settings.checkpoint_every).epochs:
        warn("The data is endless, so no epoch ends to save at. Give checkpoint_every in steps or minutes.")
    if not progress.is_done:
        with parts.stopwatch.measuring("compiling"):
            checks.warn_of_doubts(learner.trace, parts.feed.stream, setup.built.hardware.replicas, settings.accumulate)
            if not parts.run.is_trial:  # A trial is shorter than the run that its schedules are made for.
                learner.planner.check()
            learner.prepare()
        checks.warn_of_counting_updates()
    parts.describe(origin.checkpoint)
    if origin.checkpoint is not None and parts.resumes:
        _tell_of_changes(parts, "; ".join(parts.changes_since(origin.checkpoint.saved)))
    comparison.check_workers(parts.team, parts.identity | {"the batches in a pass": parts.feed.stream.length})


def _tell_of_changes(parts: Parts, changes: str) -> None:
    if parts.progress.is_done:
        warn(description.already_finished(parts.run, parts.progress.length, changes))
    elif changes:
        warn(f"This run differs from the one that it resumes at step {parts.run.step}: {changes}.")


def open_directory(parts: Parts, store: Checkpoints | None, reporter: Reporter) -> None:
    if parts.directory.begin(parts.setup.seed, parts.resumes, saves=store is not None):
        reporter.console.say("The run ended before its first checkpoint, so it starts again. See checkpoint_every.")
    parts.directory.write_settings(parts.run.settings)
    if store is not None:
        _check_room(parts, store.room())
        adapted.tables(parts.run.module)  # Fails now, not at the first checkpoint, if a vocabulary cannot be saved.


def _check_room(parts: Parts, room: float) -> None:
    """Checks disk space. A checkpoint is deleted only after the next is written; frozen weights are stored once."""
    learner, settings = parts.learner, parts.settings
    frozen = parts.variable_bytes(learner.names_of_unchanging_weights())
    each = parts.variable_bytes() - frozen
    every, steps = intervals.parse(settings.checkpoint_every), learner.length.steps
    period = every.steps or (every.epochs or 0) * (learner.length.epoch_steps or 0)
    saves = math.ceil(steps / period) if steps and period else None
    most = min(settings.keep_checkpoints + 1, saves or math.inf)
    if frozen + most * each <= room:
        return
    message = (
        f"The disk of {parts.run.dir} has {room / 1e6:,.0f} MB free for checkpoints. One takes "
        f"{(frozen + each) / 1e6:,.0f} MB, and with keep_checkpoints={settings.keep_checkpoints} there are up to "
        f"{most} at a time. Free some space, lower keep_checkpoints, or choose another run_dir."
    )
    if saves or frozen + each > room:
        raise OSError(message)
    warn(message)  # The run may end before it writes that many checkpoints.


def open_logs(parts: Parts, reporter: Reporter) -> None:
    run, learner = parts.run, parts.learner
    if parts.settings.log_every is not None:
        reporter.events.open(run.dir, run.step, list(parts.streams))
        run.writer = reporter.events.writer
        results = [name for name in run.names if name not in learner.planner.reported_names]
        name = os.path.basename(os.path.normpath(run.dir))
        reporter.events.describe(name, run.step, run.settings, reporter.tags(results), learner.trace.graph)
    if run.step and not parts.resumes:
        reporter.console.say(description.branch(run, parts.settings.start_from))
    description.announce(reporter.console, parts.settings, parts.setup.built, learner, run.step, run.history.run_dir)
