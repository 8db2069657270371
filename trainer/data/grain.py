"""What a Grain dataset says about itself. Its iterators have a state, so they need no more than `own_state`."""

from collections.abc import Iterator
from typing import Any

_ENDLESS = 2**44  # `repeat()` has the length 2**63 - 1, which a later `batch` divides.


def is_dataset(data: Any) -> bool:
    return hasattr(data, "parents") and hasattr(data, "random_map")


def has_index(data: Any) -> bool:
    """Whether it is a `MapDataset`."""
    return is_dataset(data) and hasattr(data, "to_iter_dataset")


def stages(data: Any, *kinds: str) -> list[Any]:
    """Those with one of these words in the name of their class."""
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
        self._dataset = _with_fixed_splits(dataset) if epoch else dataset
        self._length = dataset.__len__()
        self._offset = 0 if is_endless(dataset) else epoch * self._length
        self._index = 0

    def __next__(self) -> Any:
        while self._index < self._length:
            item = self._dataset[self._offset + self._index]
            self._index += 1
            if item is not None:  # What a filter has dropped.
                return item
        raise StopIteration

    def get_state(self) -> int:
        return self._index

    def set_state(self, index: int) -> None:
        self._index = index


def _with_fixed_splits(dataset: Any) -> Any:
    """In a later epoch, `shuffled[:n]` would cut another order, and so take rows of the split `shuffled[n:]`.

    Grain has only a private switch to keep the first cut. That keeps its order too, so the whole is shuffled again.
    A slice with a step is a shard, and a `repeat` has the epochs that the user asked for.
    """
    splits = [cut for cut in stages(dataset, "Slice") if stages(cut, "Shuffle") and getattr(cut, "_step", 1) == 1]
    if not splits or stages(dataset, "Repeat"):
        return dataset
    for split in splits:
        split._wrap_around = True
    return dataset.shuffle(seed=0)
