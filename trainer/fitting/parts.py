"""The live parts of a run. `Parts.state` turns them into the record that a checkpoint holds."""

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
from trainer.fitting.learner import Learner
from trainer.fitting.progress import Progress
from trainer.fitting.timing import Stopwatch
from trainer.inference.evaluation import Evaluator
from trainer.model import adapted
from trainer.resuming import comparison, setting_changes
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
    trainable: dict[str, Any] | None = None
    """The layers' and weights' `trainable` flags, if a hook has changed them."""
    final: dict[str, Any] = attrs.Factory(dict)
    """For a run that had already finished: the variables that `on_end` changed at the time."""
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
        """If so, all hosts must take part in writing a checkpoint."""
        if len(self.team.names) == 1:
            return False
        is_sharded = any(isinstance(variable, Partitioned) for variable in self.learner.variables().values())
        return is_sharded or self.feed.stream.state_is_local

    def snapshot(self) -> dict[str, Any]:
        """The state entries that a hook or a validation can change. Variable values are copy-on-write."""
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
        """The run's state, either now or as of a `snapshot` taken at this step."""
        built, planner = self.setup.built, self.learner.planner
        moment = max(self.run.step, 1), self.progress.step_epoch
        return format.Saved(
            **(snapshot or self.snapshot()),
            adapted=adapted.tables(built.module),
            input_shapes=adapted.input_shapes(built.module),
            frames=built.past.dataframe_columns,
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
        """Rebuilds the step and the evaluators after a hook has frozen or unfrozen weights."""
        with self.stopwatch.measuring("compiling"):
            self.learner.follow_trainable()
            for split, old in self.evaluators.items():  # A frozen weight has no penalty, in validation too.
                self.evaluators[split] = Evaluator(self.setup, old.stream)
        self.identity = identity_of(self.setup, self.learner, self.feed.stream)
        self.run.optimizer = self.learner.optimizers.as_given()
        self.unmoved.watch(self.learner.optimizers.groups)

    def variable_bytes(self, names: Iterable[str] | None = None) -> int:
        """The checkpoint size of the named variables, or of all."""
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
        ignored = ("devices", "compile mode") if self.progress.is_done else ()  # A finished run opens on any device.
        now = {name: value for name, value in self.circumstances.items() if name not in ignored}
        planner = self.learner.planner
        return comparison.changes(saved, now, planner.rates, planner.scheduled, self.learner.variables())


def identity_of(setup: Setup, learner: Learner, training: Stream) -> dict[str, Any]:
    return comparison.identity(setup.settings, setup.built, learner.optimizers, training, setup.seed)


def _value(variable: Any) -> Any:
    if isinstance(variable, Partitioned):
        return format.Slices(list(variable.shape), list(variable.own_slices().items()))
    return read(variable)
