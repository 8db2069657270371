"""`Trainer.fit`: sets a run up, from nothing or from its checkpoint, and hands it to the loop."""

import contextlib
import os
import secrets

from trainer.backend.devices import Hardware
from trainer.backend.workers import Team
from trainer.checkpoints import directory as run_directory
from trainer.checkpoints import format
from trainer.checkpoints.directory import RunDirectory
from trainer.checkpoints.store import Checkpoints
from trainer.checks import threads
from trainer.fitting import description, parts, startup
from trainer.fitting.bad_steps import BadSteps
from trainer.fitting.hooks import CallbackStates, Hooks
from trainer.fitting.loop import Loop
from trainer.fitting.reporter import Reporter
from trainer.fitting.retracing import Retracing
from trainer.fitting.saver import Saver
from trainer.fitting.signals import Signals
from trainer.fitting.stepper import Stepper
from trainer.history import History
from trainer.inference.evaluation import Evaluator
from trainer.model import built
from trainer.module import Module
from trainer.resuming import comparison
from trainer.resuming.state import Checkpoint, RunState
from trainer.settings import Settings
from trainer.setup import Setup


def fit(settings: Settings, module: Module, hardware: Hardware, path: str) -> History:
    team, signals, history = hardware.team, Signals(), History(path)
    with contextlib.ExitStack() as stack:
        stack.enter_context(threads.fitting(is_seeded=settings.seed is not None))
        comparison.check_workers(team, description.arguments_of(settings))
        directory = stack.enter_context(RunDirectory(path, team.is_chief))
        store = Checkpoints(directory.path, settings.keep_checkpoints)
        state = RunState(_newest(store, team, path))
        seed = team.gather(_seed(settings, module, directory.path, state.checkpoint))[0]
        setup = Setup(settings, module, hardware, seed, state.checkpoint, trains=True, waiting=signals.while_waiting)
        stack.enter_context(setup)

        # The parts. Nothing is written yet, so whatever refuses the run leaves its directory as it was.
        data = parts.data(setup, state)
        learner = parts.learner(setup, state, data.training)
        evaluators = {split: Evaluator(setup, stream) for split, stream in data.validation.items()}
        progress = parts.progress(setup, state, learner, evaluators, directory, history)
        run = progress.run
        retracing = Retracing(setup, state, learner, data.training, progress, directory)
        callback_states = CallbackStates(run)
        state.track("callbacks", callback_states.get_state, callback_states.set_state)
        startup.check(setup, data, learner, progress, state.resumes)
        if not progress.is_done:
            learner.prepare()
            setup.checks.warn_of_counting_updates()
        startup.tell_of_changes(progress, parts.circumstances(setup, state, data, learner, progress))
        state.forget_checkpoint()
        history.settings = description.as_json(settings, setup.built, learner, seed, data.training.batch_size)
        comparison.check_workers(team, retracing.identity)

        reporter = Reporter(settings.progress and team.is_chief, settings.validate_on)
        stack.enter_context(reporter.closing())
        checkpoints = None if settings.checkpoint_every is None else store
        if team.is_chief and not progress.is_done:
            startup.open_directory(setup, learner, run, directory, checkpoints, state.resumes)
            startup.open_logs(setup, data, learner, run, reporter)

        saver = Saver(run, state, checkpoints, team, learner.names_of_unchanging_weights, reporter.events.flush)
        hooks = Hooks(progress, team, reporter, saver, retracing.around)
        loop = Loop(
            settings=settings,
            run=run,
            progress=progress,
            learner=learner,
            stepper=Stepper(learner, data.feed, settings.accumulate, settings.steps_per_epoch is None, team),
            bad_steps=BadSteps(run, setup.built, setup.objective, learner, settings.max_bad_steps),
            evaluators=evaluators,
            hooks=hooks,
            saver=saver,
            reporter=reporter,
            signals=signals,
            team=team,
            directory=directory,
        )
        with signals, team.giving_up_after(lambda: signals.heard), hooks.closing():
            hooks.call("on_start")
            if checkpoints:
                callback_states.check()
            loop.train()
            if not signals.heard:
                learner.take_averages()
                hooks.call("on_end")
                hooks.log_points()
            reporter.events.close()  # Before a signal that was held back ends the process.
    return history


def _newest(store: Checkpoints, team: Team, path: str) -> Checkpoint | None:
    state = store.load()
    if not team.agree(store.newest and os.path.basename(store.newest)):
        raise RuntimeError(f"The workers see different checkpoints in {path}. Put it on storage that all share.")
    return None if state is None else Checkpoint(str(store.newest), format.from_disk(state))


def _seed(settings: Settings, module: Module, path: str, checkpoint: Checkpoint | None) -> int:
    if settings.seed is not None:
        return settings.seed
    if checkpoint is not None:
        return checkpoint.saved.identity["seed"]
    stored = run_directory.stored_seed(path)
    if stored is not None:
        return stored
    past = built.past_of(module)
    if past is not None and past.trained:  # So that `data` holds out the rows that it held out before.
        return past.seed
    return secrets.randbelow(2**31)
