"""Which shapes of batch come often enough to be worth compiling for.

The choice depends only on earlier batches, never on timing. A batch gets the same answer whenever it is queried,
even after later batches have been counted, so a resumed run makes the same choices.
"""

from typing import Any

from trainer.backend.data_internals import shape_of
from trainer.data.source import START, Batch, Place

_LEAST_TIMES = 16
_LEAST_SHARE = 1 / 32
_MOST_COMPILED = 16
_MOST_COUNTED = 256


class Recurring:
    def __init__(self) -> None:
        self._total = 0
        self._counts: dict[str, int] = {}
        self._uncounted = START  # The first place whose batch has not been counted.
        self._recurs_from: dict[str, Place] = {}

    def includes(self, batch: Batch) -> bool:
        """Whether the batch's shapes are frequent enough to compile for. Call it for every batch, in order."""
        shapes = str([list(shape_of(leaf)) for leaf in batch.leaves])
        if batch.place >= self._uncounted:
            self._count(shapes, batch.place)
        return shapes in self._recurs_from and batch.place >= self._recurs_from[shapes]

    def get_state(self) -> dict[str, Any]:
        return {
            "total": self._total,
            "counts": dict(self._counts),
            "uncounted": list(self._uncounted),
            "recurs_from": {shapes: list(place) for shapes, place in self._recurs_from.items()},
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._total = state["total"]
        self._counts = dict(state["counts"])
        self._uncounted = Place(*state["uncounted"])
        self._recurs_from = {shapes: Place(*place) for shapes, place in state["recurs_from"].items()}

    def _count(self, shapes: str, place: Place) -> None:
        self._total += 1
        self._uncounted = Place(place.passes, place.position + 1, 0)
        if shapes not in self._counts and len(self._counts) == _MOST_COUNTED:
            return
        self._counts[shapes] = self._counts.get(shapes, 0) + 1
        is_frequent = self._counts[shapes] >= max(_LEAST_TIMES, _LEAST_SHARE * self._total)
        if is_frequent and len(self._recurs_from) < _MOST_COMPILED:
            self._recurs_from.setdefault(shapes, place)
