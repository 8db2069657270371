"""Checkpoints that are never pruned."""

from typing import Any

import attrs

from callbacks.keras_names import explained
from trainer import Callback, Run

_NAME = "milestones"


@explained
@attrs.define(eq=False, slots=False)
class Milestones(Callback):
    """Saves a checkpoint at each interval, and spares it from pruning. Example: `Milestones(10_000)`

    `every` is a number of steps, or a text such as "500 steps" or "5 epochs". Branch from a milestone with
    `Trainer(start_from=(run_dir, step))`, or load it with `Trainer.restore(module, step)`.
    """

    interval: int | str = attrs.field(alias="every")
    _parsed: Any = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        self._parsed = Callback.parse_interval(self.interval, "Milestones' every")
        self.every = self._parsed.steps
        setattr(self, "on_step" if self.every else "on_epoch_end", self._keep)

    def on_start(self, run: Run) -> None:
        if run.settings["trainer"]["checkpoint_every"] is None:
            raise ValueError("Milestones needs checkpoints. Leave checkpoint_every out, or give an interval.")

    def _keep(self, run: Run) -> None:
        """The run stores the list, so it survives a change of interval, or a resume without this callback."""
        if self.every or run.epoch % self._parsed.epochs == 0:
            run.keep_checkpoints(_NAME, sorted({run.step, *run.kept_checkpoints.get(_NAME, [])}, reverse=True))
