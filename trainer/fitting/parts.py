"""The live parts of a run. `make` resumes them from a checkpoint, and `Parts.state` turns them into the next one."""

import math
import os
from collections.abc import Iterable
from typing import Any

import attrs

from trainer.backend.variables import Partitioned, raw, read
from trainer.backend.workers import Team
from trainer.callback import Run
from trainer.checkpoints import format
from trainer.checkpoints.directory import RunDirectory, read_settings
from trainer.checks.unmoved import UnmovedWeights
from trainer.data import Stream
from trainer.fitting import description
from trainer.fitting.callback_states import CallbackStates
from trainer.fitting.feed import Feed
from trainer.fitting.learner import Learner, length_of_run, make_learner
from trainer.fitting.progress import Progress, new_progress
from trainer.fitting.timing import Stopwatch
from trainer.history import History
from trainer.inference.evaluation import Evaluator
from trainer.model import adapted, loading
from trainer.model.rates import Length
from trainer.resuming import comparison, setting_changes
from trainer.resuming.origin import Origin
from trainer.resuming.state import Checkpoint
from trainer.settings import Settings
from trainer.setup import Setup


@attrs.define(eq=False, kw_only=True)
class Parts:
    setup: Setup
    directory: RunDirectory
    feed: Feed
    learner: Learner
    evaluators: dict[str, Evaluator]
    progress: Progress
    callback_states: CallbackStates
    stopwatch: Stopwatch
    unmoved: UnmovedWeights
    resumes: bool
    """Whether the run goes on from a checkpoint of its own."""
    trainable: dict[str, list[int]] | None = None
    """The flags, if a hook has changed them."""
    final: dict[str, Any] = attrs.Factory(dict)
    """For a run that was found finished, what its `on_end` changed when it did finish."""
    scored: dict[str, Any] = attrs.Factory(dict)
    """At a kept step, the weights that were validated, where a hook has changed them since."""
    identity: dict[str, Any]
    circumstances: dict[str, Any] = attrs.Factory(dict)

    @property
    def run(self) -> Run:
        return self.progress.run

    @property
    def settings(self) -> Settings:
        return self.setup.settings

    @property
    def team(self) -> Team:
        return self.setup.built.hardware.team

    @property
    def streams(self) -> dict[str, Stream]:
        return {"train": self.feed.stream} | {split: each.stream for split, each in self.evaluators.items()}

    @property
    def state_is_on_several_hosts(self) -> bool:
        """Then no host can write a checkpoint without the others."""
        if len(self.team.names) == 1:
            return False
        is_sharded = any(isinstance(variable, Partitioned) for variable in self.learner.variables().values())
        return is_sharded or self.feed.stream.state_is_local

    def snapshot(self) -> dict[str, Any]:
        """The entries of the state that a hook or a validation can change. A variable is copied only when written."""
        callbacks, absent_callbacks = self.callback_states.get_state()
        return {
            "variables": {name: _value(variable) for name, variable in self.learner.variables().items()},
            "averages": self.learner.names_of_averages(),
            "scored": self.scored,
            "trainable": self.trainable,
            "validation_data": {split: each.stream.get_state() for split, each in self.evaluators.items()},
            "loop": self.progress.get_state(),
            "callbacks": callbacks,
            "absent_callbacks": absent_callbacks,
            "identity": self.identity,
        }

    def state(self, snapshot: dict[str, Any] | None = None) -> format.Saved:
        """As it is now, or as it was at a snapshot of this step."""
        built, planner = self.setup.built, self.learner.planner
        moment = max(self.run.step, 1), self.progress.step_epoch
        return format.Saved(
            **(snapshot or self.snapshot()),
            adapted=adapted.tables(built.module),
            input_shapes=adapted.input_shapes(built.module),
            frames=built.past.frames,
            first_rows=built.past.first_rows,
            training_data=self.feed.get_state(),
            timing=self.stopwatch.totals(),
            unmoved=self.unmoved.get_state(),
            circumstances=self.circumstances,
            rates=[rates.sample(*moment) for rates in planner.rates.values()],
            scheduled={name: values.sample(*moment) for name, values in planner.scheduled.items()},
            settings=self.run.settings,
        )

    def follow_trainable(self) -> None:
        """After a hook has changed which weights train."""
        with self.stopwatch.measuring("compiling"):
            self.learner.follow_trainable()
            for split, old in self.evaluators.items():  # A frozen weight has no penalty, in validation too.
                self.evaluators[split] = Evaluator(self.setup, old.stream)
        self.trainable = self.setup.built.trainable_flags().get_state()
        self.identity = _identity(self.setup, self.learner, self.feed.stream)
        self.run.optimizer = self.learner.optimizers.as_given()
        self.unmoved.watch(self.learner.optimizers.groups)

    def variable_bytes(self, names: Iterable[str] | None = None) -> int:
        """What those variables, or all, take in a checkpoint."""
        named = self.learner.variables()
        chosen = named.values() if names is None else map(named.__getitem__, names)
        return sum(variable.shape.num_elements() * raw(variable).dtype.size for variable in chosen)

    def describe(self, checkpoint: Checkpoint | None) -> None:
        """Fills in the settings and the circumstances. Call it once the compile mode is known."""
        setup, learner, run = self.setup, self.learner, self.run
        self.circumstances = comparison.circumstances(
            setup.settings, setup.built, learner.optimizers, self.streams, learner.mode
        )
        settings = description.as_json(setup.settings, setup.built, learner, setup.seed, self.feed.stream.batch_size)
        if checkpoint is not None:
            before = checkpoint.saved.settings or read_settings(os.path.dirname(os.path.dirname(checkpoint.path)))
            settings = before or settings if run.already_finished else setting_changes.noted(before, settings, run.step)
        run.history.settings = settings

    def changes_since(self, saved: format.Saved) -> list[str]:
        ignored = ("devices", "compile mode") if self.progress.is_done else ()  # A finished run opens anywhere.
        now = {name: value for name, value in self.circumstances.items() if name not in ignored}
        planner = self.learner.planner
        return comparison.changes(saved, now, planner.rates, planner.scheduled, self.learner.variables())


def make(setup: Setup, origin: Origin, directory: RunDirectory, history: History, stopwatch: Stopwatch) -> Parts:
    """It writes nothing, so a checkpoint that is refused leaves the directory and the module as they were."""
    saved = origin.checkpoint.saved if origin.checkpoint else None
    with stopwatch.measuring("input"):
        training, validation = _open_data(setup, origin)
    with stopwatch.measuring("compiling"):
        trainable, saved_names = (saved.trainable, saved.variables) if saved else (None, {})
        length = _length(setup.settings, origin, training)
        learner = make_learner(setup, training, trainable, saved_names, length=length)
        _load_variables(setup, origin, learner, training)
        evaluators = {split: Evaluator(setup, stream) for split, stream in validation.items()}
    progress = new_progress(setup, learner, training, evaluators, directory, history)
    parts = Parts(
        setup=setup,
        directory=directory,
        feed=Feed(training),
        learner=learner,
        evaluators=evaluators,
        progress=progress,
        callback_states=CallbackStates(progress.run.callbacks),
        stopwatch=stopwatch,
        unmoved=UnmovedWeights(setup.built),
        resumes=saved is not None and not origin.is_branch,
        identity=_identity(setup, learner, training),
    )
    progress.loop_callback.attach(setup.built, learner)
    if saved is None:
        progress.tally.reset_metrics()
    else:
        _resume(parts, saved)
    parts.unmoved.watch(learner.optimizers.groups)
    return parts


def _open_data(setup: Setup, origin: Origin) -> tuple[Stream, dict[str, Stream]]:
    setup.built.traits.begin_run(resumes=origin.checkpoint is not None)
    limit = setup.settings.overfit_batches
    training = setup.stream("train", training=True, limit=limit)
    if limit is None:
        validation = setup.validation_streams()
    else:
        validation = {split: setup.stream("train", limit=limit) for split in setup.settings.validate_on}
    setup.warn_of_unused_batch_size()
    if origin.checkpoint is None:
        return training, validation
    saved = origin.checkpoint.saved
    if not origin.is_branch:
        comparison.refuse_another_run(
            origin.checkpoint.path, comparison.data_differences(saved.identity, training, limit)
        )
    elif not comparison.has_the_same_data(saved, training, limit, setup.seed):
        return training, validation
    shows_bar = setup.settings.progress and setup.built.hardware.team.is_chief
    for split in validation.keys() & saved.validation_data.keys():
        validation[split].set_state(saved.validation_data[split], shows_bar)
    training.set_state(saved.training_data, shows_bar)
    return training, validation


def _length(settings: Settings, origin: Origin, training: Stream) -> Length:
    """A schedule must end with the run, also where the epochs so far had another number of steps."""
    length = length_of_run(settings, training)
    if origin.checkpoint is None or length.epoch_steps is None:
        return length
    loop = origin.checkpoint.saved.loop
    if loop.epoch_steps == length.epoch_steps and not origin.is_branch:
        return attrs.evolve(length, extra_steps=loop.extra_steps)
    if settings.steps_per_epoch:
        left = length.epoch_steps - loop.step % length.epoch_steps
    else:
        left = math.ceil((training.batches_left or 0) / settings.accumulate)
    return attrs.evolve(length, extra_steps=loop.step + left - (loop.epoch + 1) * length.epoch_steps)


def _load_variables(setup: Setup, origin: Origin, learner: Learner, training: Stream) -> None:
    if origin.checkpoint is not None:
        path, saved = origin.checkpoint
        variables, identity = learner.variables(), _identity(setup, learner, training)
        comparison.refuse_another_model(path, saved, identity, variables)
        misfits = list(loading.misfits(saved.variables, variables, format.ESSENTIAL_TO_THE_RUN).values())
        if not origin.is_branch:
            comparison.refuse_another_run(path, comparison.differences(saved.identity, identity) + misfits[:1])
        elif not comparison.keeps_the_optimizer(saved.identity, identity, misfits):
            variables = {name: each for name, each in variables.items() if not name.startswith("optimizer")}
        setup.finish_resuming(variables)
    setup.built.past.seed = setup.seed


def _resume(parts: Parts, saved: format.Saved) -> None:
    run, progress = parts.run, parts.progress
    progress.set_state(saved.loop)
    run.already_finished = progress.is_done
    parts.trainable, parts.scored = saved.trainable, saved.scored
    parts.unmoved.set_state(saved.unmoved)
    parts.callback_states.set_state(saved.callbacks, saved.absent_callbacks)
    parts.stopwatch.earlier = run.history.timing = saved.timing
    if run.already_finished:
        parts.final = saved.final


def _identity(setup: Setup, learner: Learner, training: Stream) -> dict[str, Any]:
    return comparison.identity(setup.settings, setup.built, learner.optimizers, training, setup.seed)


def _value(variable: Any) -> Any:
    if isinstance(variable, Partitioned):
        return format.Slices(list(variable.shape), list(variable.own_slices().items()))
    return read(variable)
