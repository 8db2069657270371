"""attrs fields that convert and validate user input, with errors that name the argument."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import attrs

from trainer import intervals
from trainer.messages import suggest


def _field(convert: Callable[[Any, str], Any], default: Any, optional: bool = False, **options: Any) -> Any:
    def converter(value: Any, field: Any) -> Any:
        return None if value is None and (optional or default is None) else convert(value, field.name)

    return attrs.field(default=default, converter=attrs.Converter(converter, takes_field=True), **options)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def to_count(value: Any, name: str, least: int = 1, most: float = math.inf) -> int:
    if not (_is_number(value) and value == int(value) and least <= value <= most):
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a whole number {limits}; got {value!r}.")
    return int(value)


def count(default: Any = attrs.NOTHING, *, least: int = 1, most: float = math.inf, **options: Any) -> Any:
    return _field(lambda value, name: to_count(value, name, least, most), default, **options)


def number(default: Any = attrs.NOTHING, *, zero: bool = False, **options: Any) -> Any:
    def convert(value: Any, name: str) -> float:
        if not (_is_number(value) and (value > 0 or (zero and value == 0))):
            raise ValueError(f"{name} must be a number {'of at least' if zero else 'above'} 0; got {value!r}.")
        return float(value)

    return _field(convert, default, **options)


def flag(default: bool) -> Any:
    def convert(value: Any, name: str) -> bool:
        if value not in (True, False):
            raise ValueError(f"{name} must be True or False; got {value!r}.")
        return bool(value)

    return _field(convert, default)


def choice(default: str | None, *choices: str) -> Any:
    def convert(value: Any, name: str) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise ValueError(f"{name} cannot be {value!r}. {suggest(value, choices)}")
        return word

    return _field(convert, default)


def interval(default: Any, *units: str, optional: bool = True) -> Any:
    """Keeps the value as it was typed, once `intervals.parse` has accepted it."""

    def convert(value: Any, name: str) -> Any:
        intervals.parse("None" if value is None else value, name, units)
        return value

    return _field(convert, default, optional)
