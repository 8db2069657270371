"""Cuts the frameworks' frames out of an error, so that the user's own lines and the explanation are what is left."""

import functools
import re
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast

import keras
import tensorflow as tf

from trainer.backend import graphs, internals
from trainer.messages import is_the_users

_Function = TypeVar("_Function", bound=Callable)
_FRAME_IN_TEXT = re.compile(r'^ *File "(?P<path>[^"]*)", line \d+, in .*\n\n?', re.MULTILINE)


def shortened(function: _Function) -> _Function:
    """Filters the tracebacks of a verb's errors. `keras.config.disable_traceback_filtering()` turns it off."""

    @functools.wraps(function)
    def verb(*arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except Exception as error:
            if keras.config.is_traceback_filtering_enabled():
                _shorten(error, set())
            raise

    return cast(_Function, verb)


def last_line(error: BaseException) -> str:
    """Where the user's code raised, as " at file:line", or ""."""
    entries = [entry for entry in _entries(error) if is_the_users(entry.tb_frame)]
    if not entries:
        return ""
    return f" at {entries[-1].tb_frame.f_code.co_filename}:{entries[-1].tb_lineno}"


def _shorten(error: BaseException | None, seen: set[int]) -> None:
    """Keeps the user's frames, or else the raising one. An op's error also has frames in its message to filter."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    entries = _entries(error)
    kept = [entry for entry in entries if is_the_users(entry.tb_frame)]
    if not kept and not isinstance(error, tf.errors.OpError):
        kept = entries[-1:]
    traceback = None
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = traceback
    if isinstance(error, tf.errors.OpError):
        internals.set_message(error, _FRAME_IN_TEXT.sub(_if_the_users, error.message))
    _shorten(error.__cause__, seen)
    _shorten(error.__context__, seen)


def _if_the_users(frame: re.Match) -> str:
    return "" if frame["path"].startswith(graphs.LIBRARIES) else frame[0].rstrip() + "\n"


def _entries(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries
