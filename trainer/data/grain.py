"""Inspects Grain datasets. Their iterators have `get_state` and `set_state`, so `own_state` resumes them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from trainer.backend import patching

_ENDLESS = 2**44  # `repeat()` has the length 2**63 - 1, which a later `batch` divides.


def is_dataset(data: Any) -> bool:
    return hasattr(data, "parents") and hasattr(data, "random_map")


def has_index(data: Any) -> bool:
    """Whether it is a `MapDataset`."""
    return is_dataset(data) and hasattr(data, "to_iter_dataset")


def stages(data: Any, *kinds: str) -> list[Any]:
    """The dataset's stages whose class name contains one of `kinds`."""
    own = [data] if any(kind in type(data).__name__ for kind in kinds) else []
    return own + [stage for parent in data.parents for stage in stages(parent, *kinds)]


def is_endless(data: Any) -> bool:
    if has_index(data):
        return data.__len__() > _ENDLESS  # `len` may overflow.
    return bool(data.parents) and "Limit" not in type(data).__name__ and all(map(is_endless, data.parents))


def length(data: Any) -> int | None:
    return len(data) if has_index(data) and not is_endless(data) and not stages(data, "Filter", "FlatMap") else None


class ByIndex(Iterator[Any]):
    """One pass over a `MapDataset`. Its own iterator would repeat the first epoch's order and random numbers."""

    def __init__(self, dataset: Any, epoch: int) -> None:
        self._splits = _splits_of_a_shuffle(dataset) if epoch else []
        # A split pinned to its first cut needs a reshuffle each epoch.
        self._dataset = dataset.shuffle(seed=0) if self._splits else dataset
        self._length = dataset.__len__()
        self._offset = 0 if is_endless(dataset) else epoch * self._length
        self._index = 0

    def __next__(self) -> Any:
        while self._index < self._length:
            with contextlib.ExitStack() as stack:
                for split in self._splits:  # A private Grain flag: keep the slice's first-epoch examples.
                    stack.enter_context(patching.replaced(split, "_wrap_around", True))
                item = self._dataset[self._offset + self._index]
            self._index += 1
            if item is not None:  # None marks an item that a filter dropped.
                return item
        raise StopIteration

    def get_state(self) -> int:
        return self._index

    def set_state(self, index: int) -> None:
        self._index = index


def _splits_of_a_shuffle(dataset: Any) -> list[Any]:
    """The slices of a shuffle that act as splits. In later epochs `shuffled[:n]` would leak rows of `shuffled[n:]`.

    Excluded: a slice with a step, which is a shard, and a dataset with `repeat`, whose epochs the user chose.
    """
    if stages(dataset, "Repeat"):
        return []
    return [cut for cut in stages(dataset, "Slice") if stages(cut, "Shuffle") and getattr(cut, "_step", 1) == 1]
