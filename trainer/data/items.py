"""Anything with `__len__` and `__getitem__`, as one column of examples."""

import contextlib
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.data import collate
from trainer.data.arrays import Rules, is_dense


def has_items(value: Any, name: str, is_part: bool = False) -> bool:
    """Whether examples must be fetched one by one. `is_part` marks a member of a tuple or dict, never batches."""
    if isinstance(value, list):
        return _is_list_of_records(value, name, is_part)
    if isinstance(value, str | bytes | Mapping | tuple | range) or hasattr(value, "__array__"):
        return False
    is_a_stream = any(kind.__name__ == "IterableDataset" for kind in type(value).__mro__)  # PyTorch's may have both.
    return hasattr(value, "__len__") and hasattr(value, "__getitem__") and not is_a_stream


def _is_list_of_records(values: list[Any], name: str, is_part: bool) -> bool:
    """Whether a list holds one dict or tuple per example. A list of numbers, or of tuples of numbers, is an array."""
    if not values or not all(isinstance(value, Mapping | tuple) for value in values[:8]):
        return False
    first = values[0]
    parts = first.values() if isinstance(first, Mapping) else first
    has_rows = [is_dense(part) or isinstance(part, Mapping) for part in parts]
    if isinstance(first, Mapping) and not all(has_rows):  # A batch would have rows in every part.
        return True
    if isinstance(first, tuple) and (is_part or not any(has_rows)):  # Mixed text and numbers cannot be a matrix.
        return len({isinstance(part, str | bytes) for part in parts}) > 1
    kind = "dicts" if isinstance(first, Mapping) else "pairs" if len(first) == 2 else "tuples"
    columns = (
        "{key: np.stack([each[key] for each in data]) for key in data[0]}"
        if isinstance(first, Mapping)
        else "tuple(map(np.stack, zip(*data)))"
    )
    raise ValueError(
        f"{name} is a list of {kind}, each of which could be one example or one batch. For examples, return their "
        f"columns: {columns}. For batches, return iter(data)."
    )


class ItemColumn:
    def __init__(self, name: str, items: Any, rules: Rules) -> None:
        self.name = name
        self._items = items
        self._collator = collate.Collator(name, rules)

    def __len__(self) -> int:
        return len(self._items)

    def read(self, rows: np.ndarray, reseed: Callable[[int], None] | None = None) -> Any:
        """`reseed` is called with each index before that example is fetched."""
        examples = []
        for index in rows.tolist():
            if reseed:
                reseed(index)
            try:
                examples.append(collate.copied(self._items[index]))
            except Exception as error:
                error.add_note(f"It was raised by example {index} of {self.name}.")
                raise
        return self._collator.stack(examples, rows)

    def checksum(self) -> int | None:
        return None


class TableColumn(ItemColumn):
    """A Hugging Face `Dataset`, read a batch at a time: Arrow does that several times as fast as row by row."""

    def __init__(self, name: str, table: Any, rules: Rules) -> None:
        super().__init__(name, table, rules)
        self._rules = rules
        self._first: Any = None
        options = table.format
        self._as_arrays = None
        keeps_float64 = rules.dtype(np.dtype(float)) == np.float64  # Its NumPy format gives float32.
        if options["type"] in (None, "numpy", "torch", "tensorflow") and not keeps_float64:
            own = options["format_kwargs"] if options["type"] == "numpy" else {}
            self._as_arrays = table.with_format("numpy", options["columns"], options["output_all_columns"], **own)

    def read(self, rows: np.ndarray, reseed: Callable[[int], None] | None = None) -> Any:
        """Rows that do not match the first batch are read again one by one, which names the bad example."""
        if self._as_arrays is not None and self._first is not None:
            with contextlib.suppress(Exception):
                return self._like_first(self._as_arrays[rows.tolist()])
        batch = super().read(rows, reseed)
        self._first = self._first or batch
        return batch

    def checksum(self) -> int | None:
        """Hashes 16 sampled rows. The dataset's own fingerprint varies between processes for in-memory data."""
        rows = np.linspace(0, len(self) - 1, 16).astype(int).tolist()
        return zlib.crc32(repr(self._items.with_format("arrow")[rows].to_pydict()).encode())

    def _like_first(self, batch: dict[str, Any]) -> dict[str, np.ndarray]:
        def one(first: np.ndarray, array: np.ndarray) -> np.ndarray:
            # Bytes always fail this check, as NumPy has dropped their trailing NULs.
            is_same_kind = array.dtype.kind == ("U" if first.dtype.kind == "O" else first.dtype.kind)
            if not is_same_kind or array.shape[1:] != first.shape[1:] or self._rules.first_nan(array) is not None:
                raise ValueError
            return array.astype(first.dtype, copy=False)

        return tf.nest.map_structure(one, self._first, batch)


def column(value: Any, name: str, rules: Rules) -> ItemColumn:
    is_table = hasattr(value, "with_format") and hasattr(value, "column_names")
    return (TableColumn if is_table else ItemColumn)(name, value, rules)
