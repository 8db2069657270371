"""Holds back SIGTERM, SIGHUP and Ctrl-C until the run has been saved."""

import signal
import threading
import time
from types import TracebackType
from typing import Any, Self

_HELD = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_PATIENCE = 2.0  # Seconds for which a run that has heard a signal still waits for its input.


class Interrupted(Exception):
    """A signal has cut short a wait or a validation."""


class Signals:
    """Inside this context a signal only sets `heard`. On leaving, it goes to the handler that it was meant for."""

    def __init__(self) -> None:
        self.heard = 0
        self._waiting_since: float | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
            for number in _HELD:
                if signal.getsignal(number) != signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._hear) or signal.SIG_DFL
        return self

    def _hear(self, number: int, frame: object) -> None:
        if self.heard == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.heard = self.heard or number

    def while_waiting(self) -> None:
        """For an input that may have stalled for good."""
        if not self.heard:
            return
        self._waiting_since = self._waiting_since or time.monotonic()
        if time.monotonic() - self._waiting_since > _PATIENCE:
            raise Interrupted

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        was_cut_short = isinstance(error, Interrupted)
        if self.heard and (error is None or was_cut_short):
            signal.raise_signal(self.heard)
        return was_cut_short
