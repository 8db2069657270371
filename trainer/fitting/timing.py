"""Measures where a run's time goes, and gives advice when one part dominates."""

import collections
import contextlib
import time
from collections.abc import Iterator

PARTS = ("compiling", "steps", "input", "validation", "hooks", "checkpoints")
_LEAST_SECONDS = 1.0  # Shorter times get no advice.
_ADVICE = {
    "input": "The steps mostly wait for input. Give slow maps num_parallel_calls, cache() what is the same in every "
    "epoch, or give the loader more workers.",
    "validation": "Validation takes most of the time. Raise validate_every, or set validation_steps.",
    "checkpoints": "Checkpoints take most of the time. Raise checkpoint_every.",
    "compiling": "Compiling again for each new shape of batch takes most of the time. Pad the batches to a few fixed "
    "lengths, as bucket_by_sequence_length does with pad_to_bucket_boundary=True.",
}


class Stopwatch:
    """Wall-clock time by part of the run. No training result depends on it."""

    def __init__(self) -> None:
        self.earlier: dict[str, float] = {}
        """Seconds by part from before the last resume, as saved in the checkpoint."""
        self.by_callback: dict[str, float] = collections.defaultdict(float)
        self._began = time.monotonic()
        self._seconds = dict.fromkeys(PARTS, 0.0)
        self._start_up = dict(self._seconds)

    def add(self, part: str, seconds: float) -> None:
        self._seconds[part] += seconds

    @contextlib.contextmanager
    def measuring(self, part: str) -> Iterator[None]:
        """Times the body, minus any time that is added to other parts meanwhile."""
        began, counted = time.monotonic(), sum(self._seconds.values())
        try:
            yield
        finally:
            self.add(part, max(time.monotonic() - began - (sum(self._seconds.values()) - counted), 0))

    def end_start_up(self) -> None:
        """Marks the end of the start-up, whose one-time costs are left out of the advice."""
        self._start_up = dict(self._seconds)

    def totals(self) -> dict[str, float]:
        now = {"total": time.monotonic() - self._began, **self._seconds}
        return {part: seconds + self.earlier.get(part, 0) for part, seconds in now.items()}

    def since_start_up(self) -> dict[str, float]:
        return {part: seconds - self._start_up[part] for part, seconds in self._seconds.items()}

    def closing_line(self, workers: dict[str, dict[str, float]], has_many_shapes: bool = False) -> str:
        """`workers` has each worker's `since_start_up`, by its name."""
        totals = self.totals()
        total = totals.pop("total")
        shares = [f"{part} {seconds / total:.0%}" for part, seconds in totals.items() if seconds / total >= 0.005]
        advice = _straggler(workers) or self._advice(has_many_shapes)
        return f"Took {duration(total)}: {', '.join(shares)}. {advice}".strip()

    def _advice(self, has_many_shapes: bool) -> str:
        seconds = self.since_start_up()
        part = max(seconds, key=seconds.__getitem__)
        if not _is_most(seconds[part], sum(seconds.values())) or (part == "compiling" and not has_many_shapes):
            return ""
        if part == "hooks":
            slowest = max(self.by_callback, key=self.by_callback.__getitem__, default="a callback")
            return f"Hooks take most of the time, above all {slowest}. Raise its `every`, or do less in it."
        return _ADVICE.get(part, "")


def _straggler(workers: dict[str, dict[str, float]]) -> str:
    """Names a slow worker, if any. Waiting for it counts as step time, so only input and hook times can reveal it."""
    for part in ("input", "hooks"):
        own = {name: seconds[part] for name, seconds in workers.items()}
        slowest, *others = sorted(own, key=own.__getitem__, reverse=True)
        if others and _is_most(own[slowest] - own[others[len(others) // 2]], sum(workers[slowest].values())):
            return f"The others mostly wait for {slowest}, which is slow in its {part}. Check its data and machine."
    return ""


def _is_most(seconds: float, whole: float) -> bool:
    return seconds >= max(_LEAST_SECONDS, whole / 2)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
