"""The record, in a run's settings, of the step at which each of them changed."""

from collections.abc import Iterator
from typing import Any

_NOT_OF_THE_RUN = ("changes", "trainer.run_dir", "trainer.start_from", "trainer.progress")


def noted(before: dict[str, Any], now: dict[str, Any], step: int) -> dict[str, Any]:
    """`now`, with "changes": the earlier ones and those since `before`. It has no such key if nothing changed."""
    new = [{"step": step, "setting": name, "from": old, "to": value} for name, old, value in _changes(before, now, "")]
    changes = [*before.get("changes", []), *new]
    return now | {"changes": changes} if changes else now


def _changes(before: dict[str, Any], now: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any, Any]]:
    for key, value in now.items():
        name, old = prefix + key, before.get(key, value)
        if isinstance(value, dict) and isinstance(old, dict):
            yield from _changes(old, value, f"{name}.")
        elif old != value and name not in _NOT_OF_THE_RUN:
            yield name, old, value
