"""Workarounds for Hugging Face's `IterableDataset`, whose stages have no public API."""

from collections.abc import Iterator
from typing import Any


def is_stream(data: Any) -> bool:
    return hasattr(data, "with_format") and hasattr(data, "state_dict")


def has_shuffle_buffer(data: Any) -> bool:
    """Whether it shuffles through a buffer. `state_dict` omits the buffer, so loading would drop those examples."""
    return any("BufferShuffled" in type(stage).__name__ for stage in _stages(data))


def takes_epochs(data: Any) -> bool:
    """Whether `data`, of any type, has a `set_epoch` that is safe to call.

    On an `IterableDataset` it also reseeds a shuffle before a `take` or `skip`, which would leak between those splits.
    """
    cuts = [stage for stage in _stages(data) if type(stage).__name__.startswith(("Take", "Skip"))]
    splits_at_random = any(hasattr(stage, "shift_rngs") for cut in cuts for stage in _stages(cut))
    return hasattr(data, "set_epoch") and not splits_at_random


def _stages(data: Any) -> Iterator[Any]:
    """All stages upstream of an `IterableDataset`, or of one of its stages."""
    inputs = [getattr(data, name, None) for name in ("_ex_iterable", "ex_iterable")]
    for stage in [*inputs, *getattr(data, "ex_iterables", ())]:
        if stage is not None:
            yield stage
            yield from _stages(stage)
