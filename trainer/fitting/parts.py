"""Makes the parts of a run. Each is tracked in the run's state as soon as it is made, which resumes it."""

from typing import Any, NamedTuple

import tensorflow as tf

from trainer.backend.variables import read
from trainer.callback import Run
from trainer.checkpoints import format
from trainer.checkpoints.directory import RunDirectory
from trainer.data import Stream
from trainer.fitting.feed import Feed
from trainer.fitting.learner import Learner, make_learner
from trainer.fitting.progress import Progress
from trainer.fitting.tally import Tally
from trainer.history import History
from trainer.inference.evaluation import Evaluator
from trainer.model import adapted, loading
from trainer.resuming import comparison
from trainer.resuming.state import RunState
from trainer.setup import Setup


class Data(NamedTuple):
    feed: Feed
    validation: dict[str, Stream]
    caveats: list[str]
    """Why a resumed run would not see the same batches. They are looked for at a run's first start."""

    @property
    def training(self) -> Stream:
        return self.feed.stream


def data(setup: Setup, state: RunState) -> Data:
    settings = setup.settings
    training = setup.stream("train", training=True)
    validation = setup.validation_streams()
    setup.warn_of_unused_batch_size()
    if state.checkpoint:
        differences = comparison.data_differences(state.checkpoint.saved.identity, training)
        comparison.refuse_another_run(state.checkpoint.path, differences)
    feed = Feed(training)
    shows_bar = settings.progress and setup.built.hardware.team.is_chief

    def validation_state() -> dict[str, Any]:
        return {split: stream.get_state() for split, stream in validation.items()}

    def resume_validation(saved: dict[str, Any]) -> None:
        for split, stream in validation.items():
            if split in saved:
                stream.set_state(saved[split], shows_bar)

    state.track("validation_data", validation_state, resume_validation)
    state.track("training_data", feed.get_state, lambda saved: training.set_state(saved, shows_bar), steady=True)
    caveats = []
    if not state.resumes:
        caveats = [caveat for stream in [*validation.values(), training] for caveat in stream.caveats()]
    return Data(feed, validation, caveats)


def learner(setup: Setup, state: RunState, stream: Stream) -> Learner:
    """Refuses another run's checkpoint before the module keeps any of it."""
    built, checkpoint = setup.built, state.checkpoint
    learner = make_learner(setup, stream, checkpoint.saved.trainable if checkpoint else None)
    if checkpoint:
        identity = comparison.identity(setup.settings, built, learner.optimizers, stream, setup.seed)
        misfits = loading.misfits(checkpoint.saved.variables, learner.variables(), format.ESSENTIAL_TO_THE_RUN)
        differences = comparison.differences(checkpoint.saved.identity, identity) + list(misfits.values())[:1]
        comparison.refuse_another_run(checkpoint.path, differences)
        setup.finish_resuming(learner.variables())
    built.past.seed = setup.seed

    # The set-up has loaded these, as the verbs that only read need them too.
    state.track("variables", lambda: {name: read(variable) for name, variable in learner.variables().items()})
    state.track("averages", learner.names_of_averages)
    state.track("adapted", lambda: adapted.tables(built.module), steady=True)
    state.track("input_shapes", lambda: adapted.input_shapes(built.module), steady=True)
    state.track("frames", lambda: built.past.frames, steady=True)
    return learner


def progress(
    setup: Setup,
    state: RunState,
    learner: Learner,
    evaluators: dict[str, Evaluator],
    directory: RunDirectory,
    history: History,
) -> Progress:
    tally = Tally(
        learner.layout.places,
        learner.trace.metrics,
        learner.planner.reported_names,
        [group.tag("gradient_norm") for group in learner.optimizers.groups],
        learner.scaling,
        may_skip=setup.settings.max_bad_steps > 0,
    )
    if not state.resumes:
        tally.reset_metrics()
    names = [*learner.layout.names, *tally.results()]
    for split, evaluator in evaluators.items():
        names += [f"{split}_{name}" for name in evaluator.names]
    run = Run(
        module=setup.built.module,
        optimizer=learner.optimizers.as_given(),
        dir=directory.path,
        is_chief=setup.built.hardware.team.is_chief,
        writer=tf.summary.create_noop_writer(),
        history=history,
        names=names + learner.planner.reported_names,
        callbacks=tuple(setup.settings.callbacks),
        note_output=directory.note_output,
    )
    progress = Progress(run, tally, learner.length)
    state.track("loop", progress.get_state, progress.set_state)
    run.already_finished = progress.is_done
    return progress


def circumstances(setup: Setup, state: RunState, data: Data, learner: Learner, progress: Progress) -> list[str]:
    """Returns what has changed since the checkpoint."""
    streams = {"train": data.training, **data.validation}
    now = comparison.circumstances(setup.settings, setup.built, learner.optimizers, streams, learner.mode)

    def samples(schedules: dict[str, Any]) -> dict[str, list[list[float]]]:
        step = max(progress.run.step, 1)
        return {name: schedule.sample(step, progress.step_epoch) for name, schedule in schedules.items()}

    state.track("circumstances", lambda: now, steady=True)
    state.track("rates", lambda: list(samples(learner.planner.rates).values()), steady=True)
    state.track("scheduled", lambda: samples(learner.planner.scheduled), steady=True)
    if state.checkpoint is None:
        return []
    ignored = ("devices", "compile mode") if progress.is_done else ()  # A finished run may be opened anywhere.
    compared = {name: value for name, value in now.items() if name not in ignored}
    return comparison.changes(
        state.checkpoint.saved, compared, learner.planner.rates, learner.planner.scheduled, learner.variables()
    )
