"""Learning-rate schedules. Each is a function of the steps done so far: 0 for the first update.

A warm-up of n steps rises linearly and reaches the full rate at its n-th step, so no step is spent at rate 0.
If you leave out a schedule's `steps` argument, it is taken from the length of the run.
"""

import math
import numbers
from collections.abc import Callable
from typing import Any

import attrs

from trainer import arguments as fields
from trainer import intervals

__all__ = [
    "Constant",
    "Cosine",
    "Exponential",
    "InverseTime",
    "Linear",
    "Noam",
    "OneCycle",
    "PerEpoch",
    "Schedule",
    "StepDecay",
    "WarmupStableDecay",
]


class Schedule:
    """The base of the built-in schedules."""

    @property
    def by_epoch(self) -> bool:
        """Whether the rate depends on `epoch`."""
        return False

    def __call__(self, step: int, epoch: int = 0) -> float:
        raise NotImplementedError


def _rise(step: int, warmup: int) -> float:
    return (step + 1) / warmup if step < warmup else 1.0


def _length(schedule: Any) -> int:
    if schedule.steps is None:
        raise ValueError(f"{schedule} has no length outside a run. Give it steps=.")
    return schedule.steps


def _fraction(step: int, start: int, end: int) -> float:
    return min(max(step - start, 0) / max(end - start, 1), 1.0)


def _half_cosine(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


@attrs.frozen
class PerEpoch(Schedule):
    """A rate for each epoch, 0 for the first. Example: `PerEpoch(lambda epoch: 0.1 * 0.5**epoch)`"""

    function: Callable[[int], float] = attrs.field(validator=attrs.validators.is_callable())

    @property
    def by_epoch(self) -> bool:
        return True

    def __call__(self, step: int, epoch: int = 0) -> float:
        return self.function(epoch)


@attrs.frozen
class Constant(Schedule):
    """One rate, after the warm-up. Example: `Constant(1e-3, warmup=100)`"""

    rate: float = fields.number(zero=True)
    warmup: int = fields.count(0, least=0)

    def __call__(self, step: int, epoch: int = 0) -> float:
        return self.rate * _rise(step, self.warmup)


def _milestones(values: Any) -> tuple[intervals.Interval, ...]:
    values = [values] if isinstance(values, str | numbers.Real) else values
    return tuple(
        value if isinstance(value, intervals.Interval) else intervals.parse(value, "at", ("steps", "epochs"))
        for value in values
    )


@attrs.frozen
class StepDecay(Schedule):
    """Multiplies the rate by `factor` after `every` interval, or `at` each of some points. Plain numbers are steps.

    Examples: `StepDecay(0.1, 0.5, every=1000)`, `StepDecay(0.1, 0.2, at=["2 epochs", "4 epochs", "6 epochs"])`
    """

    rate: float = fields.number()
    factor: float = fields.number()
    every: int | str | None = fields.interval(None, "steps", "epochs")
    at: tuple[intervals.Interval, ...] = attrs.field(default=(), converter=_milestones)
    warmup: int = fields.count(0, least=0)
    _period: intervals.Interval = attrs.field(
        init=False, repr=False, default=attrs.Factory(lambda self: intervals.parse(self.every), takes_self=True)
    )

    def __attrs_post_init__(self) -> None:
        if (self.every is None) == (not self.at):
            raise ValueError('StepDecay needs one of every= and at=, such as every="2 epochs" or at=[1000, 3000].')

    @property
    def by_epoch(self) -> bool:
        return any(point.epochs for point in (self._period, *self.at))

    def __call__(self, step: int, epoch: int = 0) -> float:
        def passed(point: intervals.Interval) -> int:
            return step // point.steps if point.steps else epoch // (point.epochs or 1)

        drops = sum(passed(point) > 0 for point in self.at) if self.at else passed(self._period)
        return self.rate * self.factor**drops * _rise(step, self.warmup)


@attrs.frozen
class Exponential(Schedule):
    """Falls smoothly, by `factor` over each `steps` after the warm-up. Example: `Exponential(1e-3, 0.5, steps=1000)`

    Without `steps` it falls by `factor` once, over the rest of the run.
    """

    rate: float = fields.number()
    factor: float = fields.number()
    warmup: int = fields.count(0, least=0)
    steps: int | None = fields.count(None, kw_only=True, metadata={"after_warmup": True})

    def __call__(self, step: int, epoch: int = 0) -> float:
        return self.rate * self.factor ** (max(step - self.warmup, 0) / _length(self)) * _rise(step, self.warmup)


@attrs.frozen
class InverseTime(Schedule):
    """rate / (1 + decay * step), as the `decay` argument of old Keras optimizers. Example: `InverseTime(0.1, 1e-6)`"""

    rate: float = fields.number()
    decay: float = fields.number(zero=True)
    warmup: int = fields.count(0, least=0)

    def __call__(self, step: int, epoch: int = 0) -> float:
        return self.rate / (1 + self.decay * max(step - self.warmup, 0)) * _rise(step, self.warmup)


@attrs.frozen
class Linear(Schedule):
    """Decays linearly from `peak` to `end`. Example: `Linear(5e-5, warmup=500)`"""

    peak: float = fields.number()
    warmup: int = fields.count(0, least=0)
    end: float = fields.number(0.0, zero=True, kw_only=True)
    steps: int | None = fields.count(None, kw_only=True)

    def __call__(self, step: int, epoch: int = 0) -> float:
        left = 1 - _fraction(step, self.warmup, _length(self))
        return (self.end + (self.peak - self.end) * left) * _rise(step, self.warmup)


@attrs.frozen
class Cosine(Schedule):
    """Cosine decay from `peak` to `end`, restarted `restarts` times. Example: `Cosine(3e-3, warmup=100)`"""

    peak: float = fields.number()
    warmup: int = fields.count(0, least=0)
    end: float = fields.number(0.0, zero=True, kw_only=True)
    restarts: int = fields.count(0, least=0, kw_only=True)
    steps: int | None = fields.count(None, kw_only=True)

    def __call__(self, step: int, epoch: int = 0) -> float:
        span, done = max(_length(self) - self.warmup, 1), max(step - self.warmup, 0)
        # Whole numbers, so that rounding cannot move a restart by a step.
        fraction = done * (self.restarts + 1) % span / span if done < span else 1.0
        return _half_cosine(self.peak, self.end, fraction) * _rise(step, self.warmup)


@attrs.frozen
class OneCycle(Schedule):
    """Rises from peak / 25 for the first `rise` of the run, then falls to peak / 250,000. Example: `OneCycle(0.1)`"""

    peak: float = fields.number()
    rise: float = fields.number(0.3, validator=attrs.validators.lt(1))
    steps: int | None = fields.count(None, kw_only=True)

    def __call__(self, step: int, epoch: int = 0) -> float:
        top = round(self.rise * _length(self))
        if step < top:
            return _half_cosine(self.peak / 25, self.peak, step / top)
        return _half_cosine(self.peak, self.peak / 250_000, _fraction(step, top, _length(self)))


@attrs.frozen
class WarmupStableDecay(Schedule):
    """Holds `peak`, then decays linearly over the last `decay` of a run. Example: `WarmupStableDecay(1e-3, 100)`"""

    peak: float = fields.number()
    warmup: int = fields.count(0, least=0)
    decay: float = fields.number(0.2, validator=attrs.validators.le(1))
    end: float = fields.number(0.0, zero=True, kw_only=True)
    steps: int | None = fields.count(None, kw_only=True)

    def __call__(self, step: int, epoch: int = 0) -> float:
        steps = _length(self)
        left = 1 - _fraction(step, steps - round(self.decay * steps), steps)
        return (self.end + (self.peak - self.end) * left) * _rise(step, self.warmup)


@attrs.frozen
class Noam(Schedule):
    """The Transformer's schedule: a linear warm-up, then inverse square root decay. Example: `Noam(512)`"""

    d_model: int = fields.count()
    warmup: int = fields.count(4000)

    def __call__(self, step: int, epoch: int = 0) -> float:
        return self.d_model**-0.5 * min((step + 1) ** -0.5, (step + 1) * self.warmup**-1.5)
