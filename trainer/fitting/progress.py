"""How far a run has come, and what is still due at its present step."""

import functools
import math

import attrs
import tensorflow as tf

from trainer import intervals
from trainer.callback import LoopCallback, Run
from trainer.checkpoints import format
from trainer.checkpoints.directory import RunDirectory
from trainer.data import Stream
from trainer.fitting.learner import Learner
from trainer.fitting.tally import Tally
from trainer.history import History
from trainer.inference import export
from trainer.inference.evaluation import Evaluator
from trainer.model.rates import Length
from trainer.setup import Setup

_ENDLESS_VALIDATION = intervals.Interval(steps=1000)


@attrs.define(eq=False, kw_only=True)
class Progress:
    run: Run
    tally: Tally
    length: Length
    validate_every: intervals.Interval
    log_every: int | None
    loop_callback: LoopCallback
    step_epoch: int = 0
    """The epoch of the last step, from 0."""
    step_hooks_due: bool = False
    epoch_ended: bool = False
    """Whether an epoch has ended and `on_epoch_end` is still to run."""
    points: list[tuple[int, dict[str, float]]] = attrs.Factory(list)
    """Pending (step, values) log points, named as in the history. They are sent once their step's hooks have run."""
    bad_streak: int = 0
    """How many consecutive bad steps have just been skipped."""
    rate_factors: dict[str, float] = attrs.Factory(dict)
    """What each class of callback has contributed to `run.rate_scale`."""

    @property
    def is_last_step(self) -> bool:
        return self.run.stopped or self.length.reached(self.run.step, self.run.epoch)

    @property
    def row_is_open(self) -> bool:
        steps = self.run.history.steps
        return self.run.step > (steps[-1] if steps else 0)

    @property
    def is_done(self) -> bool:
        """Whether nothing at all is left to do."""
        is_due = self.step_hooks_due or self.epoch_ended or self.row_is_open or self.points
        return self.is_last_step and not is_due

    @property
    def is_at_a_kept_step(self) -> bool:
        return any(self.run.step in steps for steps in self.run.kept_checkpoints.values())

    def add_training_point(self, results: dict[str, float], step: int) -> None:
        if self.log_every and (point := self.tally.end_point(results)):
            self.points.append((step, point))

    def end_row(self, validation: dict[str, float]) -> None:
        run = self.run
        if validation:
            self.points.append((run.step, validation))
        run.metrics = self.tally.end_row() | validation | self.tally.rates
        run.history.add(run.step, self.step_epoch, run.metrics)

    def note_rate_change(self, callback: str, scale_before: float) -> None:
        scale = self.run.rate_scale
        if scale == scale_before:
            return
        if scale_before:
            factor = self.rate_factors.get(callback, 1) * scale / scale_before
            self.rate_factors = self.rate_factors | {callback: factor}
        else:
            self.rate_factors = {callback: scale}

    def get_state(self) -> format.Progress:
        run = self.run
        return format.Progress(
            step=run.step,
            epoch=run.epoch,
            epoch_steps=self.length.epoch_steps,
            extra_steps=self.length.extra_steps,
            rate_scale=run.rate_scale,
            rate_factors=self.rate_factors,
            stopped=run.stopped,
            metrics=dict(run.metrics),
            matrices=dict(run.matrices),
            history={name: list(column) for name, column in run.history.history.items()},
            row_steps=list(run.history.steps),
            row_epochs=list(run.history.epoch),
            kept_checkpoints=dict(run.kept_checkpoints),
            tally=self.tally.get_state(),
            step_epoch=self.step_epoch,
            step_hooks_due=self.step_hooks_due,
            epoch_ended=self.epoch_ended,
            points=list(self.points),
            bad_streak=self.bad_streak,
        )

    def set_state(self, saved: format.Progress) -> None:
        run, history = self.run, self.run.history
        run.step, run.epoch, run.stopped = saved.step, saved.epoch, saved.stopped
        run.metrics, run.matrices, run.kept_checkpoints = saved.metrics, saved.matrices, saved.kept_checkpoints
        history.history, history.steps, history.epoch = saved.history, saved.row_steps, saved.row_epochs
        self.tally.set_state(saved.tally)
        self.step_epoch, self.step_hooks_due = saved.step_epoch, saved.step_hooks_due
        self.epoch_ended, self.points, self.bad_streak = saved.epoch_ended, saved.points, saved.bad_streak

        # A factor on the rate counts only while its callback is in the run.
        self.rate_factors = saved.rate_factors
        present = {"", *(type(callback).__name__ for callback in run.callbacks)}
        scale = math.prod(factor for callback, factor in saved.rate_factors.items() if callback in present)
        run.rate_scale = saved.rate_scale if math.isclose(scale, saved.rate_scale) else scale


def new_progress(
    setup: Setup,
    learner: Learner,
    training: Stream,
    evaluators: dict[str, Evaluator],
    directory: RunDirectory,
    history: History,
) -> Progress:
    """The progress of a run at step 0."""
    settings, length = setup.settings, learner.length
    tally = Tally(learner, setup.built.hardware, may_skip=settings.max_bad_steps > 0)
    names = [*learner.layout.names, *tally.results()]
    for split, evaluator in evaluators.items():
        names += [f"{split}_{name}" for name in evaluator.names]
    history.params = {"epochs": length.max_epochs, "steps": length.epoch_steps, "verbose": int(settings.progress)}
    sample = next((each.stream for each in evaluators.values()), training)
    run = Run(
        module=setup.built.module,
        optimizer=learner.optimizers.as_given(),
        dir=directory.path,
        is_chief=setup.built.hardware.team.is_chief,
        writer=tf.summary.create_noop_writer(),
        history=history,
        names=names + learner.planner.reported_names,
        callbacks=tuple(settings.callbacks),
        directory=directory,
        export=functools.partial(export.during_fit, setup.built, sample),
    )
    validate_every = intervals.parse(settings.validate_every)
    return Progress(
        run=run,
        tally=tally,
        length=length,
        validate_every=validate_every if length.has_epochs or validate_every.steps else _ENDLESS_VALIDATION,
        log_every=intervals.parse(settings.log_every).steps,
        loop_callback=next((each for each in run.callbacks if isinstance(each, LoopCallback)), LoopCallback()),
    )
