"""Between the set-up and the first step: the last checks, and then the first writes."""

import os

from trainer import intervals
from trainer.backend.variables import raw
from trainer.callback import Run
from trainer.checkpoints.directory import RunDirectory
from trainer.checkpoints.store import Checkpoints
from trainer.checks import hooks as hook_checks
from trainer.checks import uncalled_methods
from trainer.fitting import description
from trainer.fitting.learner import Learner
from trainer.fitting.parts import Data
from trainer.fitting.progress import Progress
from trainer.fitting.reporter import Reporter
from trainer.messages import warn
from trainer.model import adapted
from trainer.setup import Setup


def check(setup: Setup, data: Data, learner: Learner, progress: Progress, resumes: bool) -> None:
    settings, checks = setup.settings, setup.checks
    if not resumes:
        for caveat in [*data.caveats, *checks.caveats(learner.trace, learner.update_graphs)]:
            warn(f"{caveat}. As it is, a resumed run goes on from the right place, but will not be the same run.")
        checks.warn_of_a_warm_start(progress.run.dir)
    hook_checks.check_callbacks(settings.callbacks)
    functions = [settings.optimizer, settings.schedule, *(settings.update or ())]
    for message in uncalled_methods.methods(setup.built.module, settings.callbacks, functions):
        warn(message)
    if not learner.length.has_epochs and intervals.parse(settings.checkpoint_every).epochs:
        warn("The data is endless, so no epoch ends to save at. Give checkpoint_every in steps or minutes.")
    if not progress.is_done:
        checks.warn_of_doubts(learner.trace, data.training, setup.built.hardware.replicas, settings.accumulate)
        learner.planner.check()


def tell_of_changes(progress: Progress, changes: list[str]) -> None:
    listed = "; ".join(changes)
    if progress.is_done:
        warn(description.already_finished(progress.run, progress.length, listed))
    elif changes:
        warn(f"This run differs from the one that it resumes at step {progress.run.step}: {listed}.")


def open_directory(
    setup: Setup, learner: Learner, run: Run, directory: RunDirectory, store: Checkpoints | None, resumes: bool
) -> None:
    directory.begin(setup.seed, resumes, saves=store is not None)
    directory.write_settings(run.settings)
    if store is not None:
        variables = learner.variables().values()
        store.check_room(sum(variable.shape.num_elements() * raw(variable).dtype.size for variable in variables))
        adapted.tables(run.module)  # What cannot be saved raises now, and not at the first checkpoint.


def open_logs(setup: Setup, data: Data, learner: Learner, run: Run, reporter: Reporter) -> None:
    if setup.settings.log_every is not None:
        reporter.events.open(run.dir, run.step, ["train", *data.validation])
        run.writer = reporter.events.writer
        results = [name for name in run.names if name not in learner.planner.reported_names]
        name = os.path.basename(os.path.normpath(run.dir))
        reporter.events.describe(name, run.step, run.settings, reporter.tags(results), learner.trace.graph)
    description.announce(reporter.console, setup.settings, setup.built, learner, run.step, run.history.run_dir)
