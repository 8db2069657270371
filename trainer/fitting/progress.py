"""How far a run has come, and what is still due at its present step."""

import attrs

from trainer.callback import Run
from trainer.checkpoints import format
from trainer.fitting.tally import Tally
from trainer.model.rates import Length


@attrs.define(eq=False)
class Progress:
    run: Run
    tally: Tally
    length: Length
    step_epoch: int = 0
    """The epoch of the last step, from 0."""
    step_hooks_due: bool = False
    epoch_ended: bool = False
    """And `on_epoch_end` has not yet been told."""
    points: list[tuple[int, dict[str, float]]] = attrs.Factory(list)
    """Each with its step, and named as in the history. They wait here until the hooks of their step have run."""
    bad_streak: int = 0
    """The bad steps in a row that were skipped just now."""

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

    def get_state(self) -> format.Progress:
        run = self.run
        return format.Progress(
            step=run.step,
            epoch=run.epoch,
            rate_scale=run.rate_scale,
            stopped=run.stopped,
            metrics=dict(run.metrics),
            history={name: list(column) for name, column in run.history.history.items()},
            row_steps=list(run.history.steps),
            kept_checkpoints=dict(run.kept_checkpoints),
            tally=self.tally.get_state(),
            step_epoch=self.step_epoch,
            step_hooks_due=self.step_hooks_due,
            epoch_ended=self.epoch_ended,
            points=list(self.points),
            bad_streak=self.bad_streak,
        )

    def set_state(self, saved: format.Progress) -> None:
        run = self.run
        run.step, run.epoch, run.rate_scale, run.stopped = saved.step, saved.epoch, saved.rate_scale, saved.stopped
        run.metrics, run.kept_checkpoints = saved.metrics, saved.kept_checkpoints
        run.history.history, run.history.steps = saved.history, saved.row_steps
        self.tally.set_state(saved.tally)
        self.step_epoch, self.step_hooks_due, self.epoch_ended = (
            saved.step_epoch,
            saved.step_hooks_due,
            saved.epoch_ended,
        )
        self.points, self.bad_streak = saved.points, saved.bad_streak
