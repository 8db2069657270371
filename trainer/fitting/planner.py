"""Works out, on the host, what each batch of a page is to do: its place in its step, its turn and its rates."""

from collections.abc import Sequence

import numpy as np

from trainer.backend.variables import unique
from trainer.model.optimizers import Group
from trainer.model.rates import Length, Rates
from trainer.scheduled import Scheduled
from trainer.traced.blocks import CAPACITY
from trainer.traced.columns import Columns, Plan


class Planner:
    def __init__(
        self,
        groups: Sequence[Group],
        scheduled: dict[str, Scheduled],
        turns: Sequence[int],
        length: Length,
        measure_every: Sequence[int] = (),
    ) -> None:
        """`turns` has the update's index for each step of the `update=` cycle. `measure_every` is for `LayerStats`."""
        self._applied = [member.rates for group in groups for member in group.members]
        self._turns, self._measure_every = np.array(turns), measure_every
        self.rates = {group.tag("learning_rate"): group.rates for group in groups}
        self.scheduled = {name: Rates(each.schedule, length, name=name) for name, each in scheduled.items()}
        self.columns = Columns(Plan(None, None, None, None, len(self._applied), len(self.scheduled)))
        self.min_rate = 0.0
        """The floor for rates lowered by `rate_scale`. A schedule itself may go below it."""

    @property
    def reported_names(self) -> list[str]:
        return [*self.rates, *self.scheduled]

    def check(self) -> None:
        """Fails early if a schedule would raise later in the run."""
        for schedule in self._schedules():
            schedule.check()

    def blank(self) -> np.ndarray:
        return self.columns.pack_table(Plan([], [], [], [], np.zeros((0, 1)), np.zeros((0, 1))), CAPACITY)

    def plan(
        self, steps: np.ndarray, is_first_batch: np.ndarray, is_last_batch: np.ndarray, epoch: int, rate_scale: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the plan table for the device, and each batch's values of `reported_names`."""
        first, count = int(steps[0]), int(steps[-1] - steps[0]) + 1
        values = {id(each): each.block(first, count, epoch)[steps - first] for each in self._schedules()}

        def table(schedules: Sequence[Rates]) -> np.ndarray:
            return np.array([values[id(each)] for each in schedules]).reshape(len(schedules), len(steps)).T

        def scaled(schedules: Sequence[Rates]) -> np.ndarray:
            rates = table(schedules)
            return np.maximum(rates * rate_scale, np.minimum(rates, self.min_rate))

        scheduled = table(list(self.scheduled.values()))
        turns = self._turns[steps % len(self._turns)]
        measures = np.zeros(len(steps), bool)
        for every in self._measure_every:  # Measure a whole cycle of turns, to cover each optimizer's layers.
            measures |= -(steps + 1) % every < len(self._turns)
        plan = Plan(is_first_batch, is_last_batch, turns, measures, scaled(self._applied), scheduled)
        reported = np.concatenate([scaled(list(self.rates.values())), scheduled], axis=1)
        return self.columns.pack_table(plan, CAPACITY), reported

    def _schedules(self) -> list[Rates]:
        return unique([*self._applied, *self.rates.values(), *self.scheduled.values()])
