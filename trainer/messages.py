"""Helpers for warnings and error messages."""

import difflib
import inspect
import warnings
from collections.abc import Iterable
from types import FrameType

from trainer.masking import masked_text

_NOT_THE_USERS = {"trainer", "callbacks", "keras", "tensorflow", "contextlib", "functools"}


class TrainerWarning(UserWarning):
    """The run goes on, but may not be the one that you meant.

    Example: `warnings.simplefilter("error", TrainerWarning)` makes each one stop the run.
    """

    def __init__(self, message: object = "") -> None:
        super().__init__(masked_text(str(message)))


def warn(message: str) -> None:
    """Issues a `TrainerWarning`, attributed to the nearest line of the user's code."""
    _, depth = users_frame()
    warnings.warn(message, TrainerWarning, stacklevel=depth)


def users_frame() -> tuple[FrameType | None, int]:
    """The nearest stack frame of the user's code, and how many calls up it is."""
    frame, depth = inspect.currentframe(), 0
    while frame and not is_the_users(frame):
        frame = frame.f_back
        depth += 1
    return frame, depth


def is_the_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS


def nearest(word: object, choices: Iterable[str]) -> str | None:
    """The choice that `word` may be a misspelling of, ignoring case."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them all where none is near."""
    distinct = {choice.lower(): choice for choice in choices}.values()
    if (near := nearest(word, distinct)) is not None:
        return f"Did you mean {near!r}?"
    return f"The choices are {', '.join(map(repr, distinct))}."


def difference(before: object, now: object) -> str:
    """A phrase such as "was 1 and is now 2". For long lists it shows the first elements that differ."""
    if isinstance(before, list) and isinstance(now, list) and max(len(before), len(now)) > 4:
        if len(before) != len(now):
            return f"had {len(before)} parts and now has {len(now)}"
        before, now = next(pair for pair in zip(before, now, strict=True) if pair[0] != pair[1])
    return f"was {before} and is now {now}"
