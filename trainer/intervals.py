"""How often, or how long: 200, "5 epochs", "30 s"."""

import numbers
import re

import attrs

from trainer.messages import suggest

_UNITS = {
    **dict.fromkeys(["step", "steps"], ("steps", 1)),
    **dict.fromkeys(["epoch", "epochs"], ("epochs", 1)),
    **dict.fromkeys(["s", "sec", "second", "seconds"], ("time", 1)),
    **dict.fromkeys(["min", "minute", "minutes"], ("time", 60)),
    **dict.fromkeys(["h", "hour", "hours"], ("time", 3600)),
}
_EXAMPLES = {"steps": '"200 steps"', "epochs": '"1 epoch"', "time": '"10 min"'}


@attrs.frozen
class Interval:
    """A length in one unit. The fields of the other units are None."""

    steps: int | None = None
    epochs: int | None = None
    seconds: float | None = None

    def ends_at(self, step: int, epoch: int, epoch_ended: bool) -> bool:
        if self.steps:
            return step % self.steps == 0
        return bool(self.epochs and epoch_ended and epoch % self.epochs == 0)


def parse(value: object, name: str = "interval", units: tuple[str, ...] = ("steps", "epochs", "time")) -> Interval:
    """Reads an interval in one of `units`. None is the interval that never ends."""
    if value is None:
        return Interval()
    expected = f"{name} must be an interval above zero, such as {' or '.join(_EXAMPLES[unit] for unit in units)}"
    text = f"{value} steps" if isinstance(value, numbers.Real) else str(value)
    match = re.fullmatch(r"\s*(\d[\d_]*\.?\d*|\.\d+)\s*([a-z]+)\s*", text.lower())
    if match and match[2] not in _UNITS:
        raise ValueError(f"{expected}, but {value!r} has an unknown unit. {suggest(match[2], _UNITS)}")
    if match:
        unit, factor = _UNITS[match[2]]
        size = float(match[1]) * factor
        if unit in units and size > 0 and unit == "time":
            return Interval(seconds=size)
        if unit in units and size > 0 and size.is_integer():
            return Interval(**{unit: int(size)})
    raise ValueError(f"{expected}; got {value!r}.")
