"""The order of indexable examples. It depends only on the seed and the pass, so a resume needs no replay."""

import math
from typing import Any

import numpy as np

from trainer.data.source import Place


class Order:
    def __init__(
        self, count: int, batch_size: int, seed: int, shuffle: bool, keep_order: bool = False, limit: int | None = None
    ) -> None:
        """`keep_order`, for a model that carries state between batches, and `limit` each turn `shuffle` off."""
        self.count = count
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.size = min(batch_size, count)
        """The rows of a full batch."""
        self.examples = count if limit is None else min(count, limit * self.size)
        """The number of examples in a pass."""
        self.length = self.batches_from(0)
        self.is_limited = limit is not None
        self._seed = seed
        self._shuffles = shuffle and not keep_order and limit is None
        self._shuffled_pass: int | None = None  # A pass that began shuffled before a resume turned shuffling off.
        self._cached: tuple[int | None, np.ndarray] | None = None

    def batches_from(self, examples: int) -> int:
        return math.ceil((self.examples - examples) / self.size)

    def key(self, passes: int) -> int | None:
        """Identifies a pass's order: its number if it is shuffled, else None."""
        return passes if self._shuffles or passes == self._shuffled_pass else None

    def indices(self, key: int | None) -> np.ndarray:
        cached = self._cached
        if cached is None or cached[0] != key:
            indices = np.arange(self.count) if key is None else permutation(self.count, self._seed, key)
            cached = self._cached = key, indices[: self.examples]
        return cached[1]

    def place(self, passes: int, examples: int) -> Place:
        return Place(passes, self.length - self.batches_from(examples), examples)

    def get_state(self, passes: int) -> dict[str, Any]:
        return {"count": self.count, "shuffled_pass": self.key(passes)}

    def resume(self, place: Place, state: dict[str, Any] | None) -> Place:
        """The nearest valid place in the current data. A pass that began shuffled is finished in that order."""
        if place.examples and self.shuffle and (not state or state["shuffled_pass"] == place.passes):
            self._shuffled_pass = place.passes
        return self.place(place.passes, min(place.examples, self.examples - 1))

    def change(self, name: str, place: Place, state: dict[str, Any] | None) -> list[str]:
        """A warning, in a list, if the number of examples differs from the saved one."""
        if not state or state["count"] == self.count:
            return []
        message = f"{name} had {state['count']} examples, and now has {self.count}."
        if place.examples:
            message += f" It goes on after {place.examples} of them, so this epoch may repeat or miss some."
        return [message]


def permutation(count: int, seed: int, passes: int) -> np.ndarray:
    # RandomState, because NumPy promises that its draws stay the same in later versions.
    return np.random.RandomState([seed, passes]).permutation(count)
