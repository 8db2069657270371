"""`Trainer.fit`: sets a run up, from nothing or from a checkpoint, and hands it to the loop."""

import contextlib

import tensorflow as tf

from trainer.backend.hardware import Hardware
from trainer.checkpoints.directory import RunDirectory
from trainer.checkpoints.store import Checkpoints
from trainer.checks import threads
from trainer.fitting import description, out_of_memory, startup
from trainer.fitting.assembly import make_parts
from trainer.fitting.hooks import Hooks
from trainer.fitting.loop import Loop
from trainer.fitting.parts import Parts
from trainer.fitting.reporter import Reporter
from trainer.fitting.saver import Saver
from trainer.fitting.signals import Signals
from trainer.fitting.timing import Stopwatch
from trainer.history import History
from trainer.module import Module
from trainer.resuming import comparison, origin
from trainer.settings import Settings
from trainer.setup import Setup


def fit(settings: Settings, module: Module, hardware: Hardware, path: str, is_trial: bool = False) -> History:
    team, stopwatch = hardware.team, Stopwatch()
    signals = Signals(team, can_resume=settings.run_dir is not None and settings.checkpoint_every is not None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(signals.while_starting())
        stack.enter_context(threads.fitting(is_seeded=settings.seed is not None))
        comparison.check_workers(team, description.arguments_of(settings))
        origin.check_run_dir(path)
        directory = stack.enter_context(RunDirectory(path, team.is_chief))
        store = Checkpoints(directory.path, settings.keep_checkpoints)
        start = origin.find(settings, module, directory.path, store, team)
        setup = Setup(
            settings, module, hardware, start.seed, start.checkpoint, trains=True, waiting=signals.while_waiting
        )
        stack.enter_context(setup)

        # Nothing is written yet, so whatever refuses the run leaves its directory as it was.
        try:
            parts = make_parts(setup, start, directory, History(path), stopwatch)
        except tf.errors.ResourceExhaustedError as error:
            raise out_of_memory.while_setting_up(setup.built) from error
        parts.run.is_trial = is_trial
        parts.learner.share_state()  # Before the step is traced, as a loss may read `optimizer.iterations`.
        try:
            startup.check(parts, start)
        except tf.errors.ResourceExhaustedError as error:
            raise out_of_memory.explained(parts, "No step was taken.", in_training=True) from error
        del start  # Its checkpoint holds a copy of every variable.

        reporter = Reporter(settings.progress and team.is_chief, settings.validate_on)
        stack.enter_context(reporter.closing())
        checkpoints = None if settings.checkpoint_every is None else store
        if team.is_chief and not parts.progress.is_done:
            startup.open_directory(parts, checkpoints, reporter)
            startup.open_logs(parts, reporter)
        with signals:
            _train(parts, checkpoints, reporter, signals)
    return parts.run.history


def _train(parts: Parts, checkpoints: Checkpoints | None, reporter: Reporter, signals: Signals) -> None:
    saver = Saver(parts, checkpoints, reporter.events.flush)
    hooks = Hooks(parts, reporter, saver)
    with hooks.closing():
        hooks.call("on_start")
        if checkpoints:
            parts.callback_states.check()
        parts.stopwatch.end_start_up()
        Loop(parts, hooks, saver, reporter, signals).train()
        if not signals.received:
            with saver.keeping_the_final_model():
                hooks.call("on_end")
            hooks.log_points()
        parts.setup.built.traits.end_run(parts.run.history)
        _tell_the_time(parts, reporter, is_paused=bool(signals.received))
        reporter.events.close()  # Flush now: the deferred signal is about to end the process.


def _tell_the_time(parts: Parts, reporter: Reporter, is_paused: bool) -> None:
    if parts.run.already_finished:
        return
    stopwatch, team = parts.stopwatch, parts.team
    parts.run.history.timing = stopwatch.totals()
    if not is_paused:
        workers = dict(zip(team.names, team.gather(stopwatch.since_start_up(), "the end of the run"), strict=True))
        loops = [parts.learner.blocks, *(each.blocks for each in parts.evaluators.values())]
        reporter.console.say(stopwatch.closing_line(workers, any(loop.has_met_many_shapes for loop in loops)))
