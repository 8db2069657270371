"""Sizes the next block of steps, so that the progress bar moves and signals are handled promptly."""

import time
from collections.abc import Callable

_SECONDS, _MOST_STEPS, _MOST_GROWTH = 0.25, 8192, 8


class Pace:
    """Only the length of blocks follows the clock, and that never changes a result."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._began = clock()
        self.steps = 1

    def begin(self) -> None:
        self._began = self._clock()

    def end(self, steps: int) -> float:
        """Returns the seconds that the block took."""
        seconds = max(self._clock() - self._began, 1e-9)
        affordable = int(_SECONDS * steps / seconds)
        self.steps = max(min(affordable, _MOST_GROWTH * self.steps, _MOST_STEPS), 1)
        return seconds
