"""Evaluates any form of schedule on the host, giving validated rates for a block of steps."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

import attrs
import numpy as np

from trainer.messages import warn
from trainer.model.keras_schedules import KerasSchedule, PagedSchedule
from trainer.schedules import Constant, Schedule

# Limits on trying a schedule before the first step. Every rate is checked again when its step comes.
_MOST_CHECKED, _SECONDS_CHECKING = 1_000_000, 1.0


@attrs.frozen
class Length:
    """How long a run is, as far as can be known before it starts."""

    max_steps: int | None
    max_epochs: int | None
    epoch_steps: int | None
    has_epochs: bool = True
    extra_steps: int = 0
    """How many more steps the epochs before a resume took than they would now, as with another batch size."""

    @classmethod
    def from_limits(cls, max_steps: int | None, max_epochs: int | None, max_time: Any) -> Self:
        """A run with no limit lasts one epoch."""
        return cls(max_steps, max_epochs if max_steps or max_epochs or max_time else 1, epoch_steps=None)

    @property
    def steps(self) -> int | None:
        limits = [self.max_steps] if self.max_steps else []
        if self.max_epochs and self.epoch_steps:
            limits.append(self.max_epochs * self.epoch_steps + self.extra_steps)
        return min(limits, default=None)

    def reached(self, step: int, epoch: int) -> bool:
        return step >= (self.max_steps or math.inf) or epoch >= (self.max_epochs or math.inf)


class Rates:
    """One optimizer's rate, or one `Scheduled` value, at each step of a run."""

    def __init__(self, schedule: Any, length: Length, factor: float = 1.0, name: str | None = None) -> None:
        """`name` is given for a `Scheduled`, whose values, unlike rates, may be negative."""
        self._length, self._factor, self._name = length, factor, name
        self._by_epoch = isinstance(schedule, Schedule) and schedule.by_epoch
        self._warmup = 0
        """The warm-up steps of a schedule that takes its length from the run. Otherwise 0."""
        self._function: Callable[[int, int], Any]
        if isinstance(schedule, KerasSchedule):
            self._function = PagedSchedule(schedule, length.steps)
        elif isinstance(schedule, Schedule):
            self._function = _fit_to(schedule, length)
            self._warmup = 0 if self._function is schedule else getattr(schedule, "warmup", 0)
        elif callable(schedule):
            self._function = lambda step, epoch: schedule(step)
        else:
            self._function, self._factor = Constant(abs(schedule)), -factor if schedule < 0 else factor

    @property
    def is_constant(self) -> bool:
        return isinstance(self._function, Constant) and not self._function.warmup

    def replace(self, rate: float) -> None:
        """From now on the rate is this constant."""
        self._function, self._factor, self._by_epoch = Constant(rate), 1.0, False

    def block(self, step: int, count: int, epoch: int) -> np.ndarray:
        """The rates of `count` steps, all in one epoch."""
        if isinstance(self._function, PagedSchedule):
            self._function.refresh()
        return np.array([self._rate(at, epoch) for at in range(step, step + count)]) * self._factor

    def check(self) -> None:
        """Fails early if the schedule would raise later. A slow schedule is sampled at fewer steps."""
        if isinstance(self._function, Constant):
            return
        warmup, steps = self._warmup, self._length.steps
        if steps and warmup > steps:
            warn(f"The warm-up of {warmup} steps outlasts the run's {steps}, so the rate never peaks. Shorten it.")
        self._rate(0, 0)  # The first call may be far slower than the rest.
        began = time.perf_counter()
        first = list(itertools.islice(self._points(_MOST_CHECKED), 8))
        for step, epoch in first:
            self._rate(step, epoch)
        affordable = math.ceil(_SECONDS_CHECKING * len(first) / (time.perf_counter() - began + 1e-9))
        for step, epoch in self._points(min(affordable, 1000 if self._is_built_in() else _MOST_CHECKED)):
            self._rate(step, epoch)

    def sample(self, step: int, epoch: int) -> list[list[float]]:
        """Samples of the schedule, including the last step taken, each as [step, epoch, rate]."""
        points = [*self._points(32), (step - 1, epoch)]
        return [[*point, self._rate(*point) * self._factor] for point in points]

    def passes_through(self, sample: list[list[float]]) -> bool:
        """Whether this schedule gives the rates in a checkpoint's `sample`."""
        return all(
            math.isclose(self._rate(int(step), int(epoch)) * self._factor, rate, rel_tol=1e-6)
            for step, epoch, rate in sample
            if step < (self._length.steps or math.inf) and not self._length.reached(int(step), int(epoch))
        )

    def _is_built_in(self) -> bool:
        return isinstance(self._function, Schedule) and not self._by_epoch

    def _points(self, most: int) -> Iterator[tuple[int, int]]:
        """(step, epoch), spread evenly over the run."""
        steps, per_epoch = self._length.steps, self._length.epoch_steps
        if self._by_epoch:
            epochs = math.ceil(steps / per_epoch) if steps and per_epoch else self._length.max_epochs or 1
            return ((epoch * (per_epoch or 0), epoch) for epoch in range(0, epochs, math.ceil(epochs / most)))
        return ((step, 0) for step in range(0, steps or 1, math.ceil((steps or 1) / most)))

    def _rate(self, step: int, epoch: int) -> float:
        try:
            value = self._function(step, epoch)
        except Exception as error:
            error.add_note(f"The schedule raised this for {self._where(step, epoch)}.")
            raise
        try:
            rate = math.nan if isinstance(value, str | bool) else float(value)
        except (TypeError, ValueError):
            rate = math.nan
        if self._name and not math.isfinite(rate):
            raise ValueError(
                f"The schedule of {self._name} returned {value} for {self._where(step, epoch)}. Return a finite number."
            )
        if not self._name and not 0 <= rate < math.inf:
            raise ValueError(
                f"schedule returned {value} for {self._where(step, epoch)}. "
                f"Return a finite rate of at least 0 for every {'epoch' if self._by_epoch else 'step'}."
            )
        return rate

    def _where(self, step: int, epoch: int) -> str:
        return f"epoch {epoch}" if self._by_epoch else f"step {step}"


def _fit_to(schedule: Any, length: Length) -> Schedule:
    if schedule.by_epoch and not length.has_epochs:
        raise ValueError(
            "The schedule goes by epochs, but the training data is endless, so the rate would never change. "
            "Give steps_per_epoch."
        )
    warmup = getattr(schedule, "warmup", 0)
    if getattr(schedule, "steps", 0) is not None:
        return schedule
    if length.steps is None:
        raise ValueError(
            f"{type(schedule).__name__} takes its length from the run, which is not known in advance here. "
            "Give the schedule steps=, or give the Trainer max_steps, or max_epochs with steps_per_epoch."
        )
    after_warmup = attrs.fields(type(schedule)).steps.metadata.get("after_warmup")
    return attrs.evolve(schedule, steps=max(length.steps - warmup, 1) if after_warmup else length.steps)
