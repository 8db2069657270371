"""Warns of seeded fits in threads. Hooks and layers that build late draw from global RNGs, which threads share."""

import contextlib
import threading
from collections.abc import Iterator

from trainer.messages import warn

_fits: list[tuple[int, bool]] = []  # For each running fit: its thread, and whether it was given a seed.


@contextlib.contextmanager
def fitting(is_seeded: bool) -> Iterator[None]:
    thread = threading.get_ident()
    _fits.append((thread, is_seeded))
    try:
        if any(other != thread and (is_seeded or has_seed) for other, has_seed in list(_fits)):
            warn(
                "Another thread is in fit too. The two share the process's global random numbers, so neither seed "
                "gives the run that it gives alone. Run them one after the other, or in a process each."
            )
        yield
    finally:
        _fits.remove((thread, is_seeded))
