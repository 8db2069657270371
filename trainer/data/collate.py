"""Turns what Python code gives into tensors: a ready-made batch, or examples that are stacked into one.

Everything is copied immediately, as the user's code may reuse its buffers.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.data import arrays, sparse


def batch_tensors(batch: Any, name: str, rules: arrays.Rules) -> Any:
    """Converts a ready-made batch to tensors. Scalars stay scalars."""

    def sparse_or_scalar(value: Any, name: str) -> Any:
        if sparse.is_sparse(value):
            return sparse.as_tensor(value, rules)
        if isinstance(value, int | float | str | bytes) or getattr(value, "ndim", None) == 0:
            row = arrays.to_array(arrays.as_array(value)[np.newaxis], name, allow_nan=True)
            return tf.constant(row.astype(rules.dtype(row.dtype))[0])
        return None

    def tensor(leaf: Any) -> Any:
        return tf.constant(leaf.read()) if isinstance(leaf, arrays.Column) else leaf

    with tf.device("CPU:0"):
        if type(batch) is tuple and all(map(_is_plain, batch)):  # Fast path for a tuple of numeric arrays.
            return tuple(tensor(arrays.Column(f"{name}[{i}]", part, rules, [])) for i, part in enumerate(batch))
        return tf.nest.map_structure(tensor, arrays.convert(_with_tuples(batch), name, rules, sparse_or_scalar))


def _is_plain(part: Any) -> bool:
    return type(part) is np.ndarray and part.dtype.kind in "fiub" and part.ndim > 0


def _with_tuples(batch: Any, is_top: bool = True) -> Any:
    """Normalises a batch: PyTorch collates parts into a list and strings into a tuple; Keras allows a last None."""
    if isinstance(batch, Mapping):
        return {key: _with_tuples(value, False) for key, value in batch.items()}
    if isinstance(batch, tuple) and batch and not is_top and all(isinstance(part, str | bytes) for part in batch):
        return list(batch)
    if isinstance(batch, tuple) or (isinstance(batch, list) and _are_parts(batch, is_top)):
        parts = batch[:-1] if is_top and len(batch) > 1 and batch[-1] is None else batch
        return arrays.like_tuple(parts, [_with_tuples(part, False) for part in parts])
    return batch


def _are_parts(values: list[Any], is_top: bool) -> bool:
    """Whether a list holds the parts of an example or of a batch, and is not itself an array."""
    if len(values) > arrays.MAX_PARTS:
        return False
    if any(isinstance(value, Mapping) or sparse.is_sparse(value) for value in values):
        return True
    return is_top and any(hasattr(value, "shape") and len(value.shape) > 0 for value in values)


def copied(example: Any, is_top: bool = True) -> Any:
    """Copies one example into tuples and dicts of NumPy arrays."""
    if type(example) is np.ndarray:
        return example.copy()
    if isinstance(example, tuple) or (isinstance(example, list) and _are_parts(example, is_top)):
        return arrays.like_tuple(example, [copied(part, False) for part in example])
    if isinstance(example, Mapping):
        return {key: copied(value, False) for key, value in example.items()}
    return arrays.as_array(example).copy()


class Collator:
    """Stacks examples, which must all have the parts, shapes and types of the first."""

    def __init__(self, name: str, rules: arrays.Rules) -> None:
        self._name, self._rules = name, rules
        self._first: tuple[int, Any] | None = None
        self._dtypes: dict[str, np.dtype] = {}

    def stack(self, examples: list[Any], indices: Sequence[int] | np.ndarray) -> Any:
        """Stacks results of `copied` into a batch. `indices` are only for error messages."""
        self._first = self._first or (indices[0], examples[0])
        return self._stack(examples, self._first[1], indices, "")

    def _stack(self, values: list[Any], first: Any, indices: Any, path: str) -> Any:
        if isinstance(first, np.ndarray):
            is_alike = [isinstance(value, np.ndarray) and value.shape == first.shape for value in values]
        elif isinstance(first, dict):
            is_alike = [isinstance(value, dict) and value.keys() == first.keys() for value in values]
        else:
            is_alike = [isinstance(value, tuple) and len(value) == len(first) for value in values]
        if not all(is_alike):
            assert self._first is not None
            odd = is_alike.index(False)
            raise ValueError(
                f"{self._example(indices[odd], path)} has {_outline(values[odd])}, where example {self._first[0]} has "
                f"{_outline(first)}. Pad or resize the examples to one shape, or batch them yourself."
            )
        if isinstance(first, np.ndarray):
            return self._array(values, indices, path)
        keys = first if isinstance(first, dict) else range(len(first))
        parts = [self._stack([each[key] for each in values], first[key], indices, f"{path}[{key!r}]") for key in keys]
        return dict(zip(keys, parts, strict=True)) if isinstance(first, dict) else arrays.like_tuple(first, parts)

    def _array(self, values: list[np.ndarray], indices: Any, path: str) -> np.ndarray:
        kinds = {value.dtype.kind for value in values}
        if kinds <= set("biufc"):
            array = np.array(values)
            dtype = self._dtypes.setdefault(path, self._rules.dtype(array.dtype))
        else:
            array = np.stack([value.astype(object) for value in values])
            dtype = self._dtypes.setdefault(path, np.dtype(object) if arrays.is_text(values[0]) else np.dtype(float))
        if array.dtype != dtype or dtype.kind == "O":
            for index, value in zip(indices, values, strict=True):
                if not _fits(value, dtype):
                    raise TypeError(
                        f"{self._example(index, path)} is {np.array2string(value, threshold=6):.80}, where "
                        f"{'text' if dtype.kind == 'O' else dtype} was expected. Give each part one type of number, "
                        "or text, and no None."
                    )
            array = array.astype(dtype)
        if (found := self._rules.first_nan(array)) is not None:
            raise arrays.missing(self._name, f"example {indices[found[0]]}{path and ', part ' + path}")
        return array

    def _example(self, number: int, path: str) -> str:
        return f"{f'Part {path} of example' if path else 'Example'} {number} of {self._name}"


def _fits(value: np.ndarray, dtype: np.dtype) -> bool:
    if dtype.kind == "O":
        return arrays.is_text(value)
    if value.dtype.kind not in "biufc":
        return False
    return value.dtype.kind == dtype.kind == "f" or np.array_equal(value.astype(dtype), value)


def _outline(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return "None" if value.shape == () and value.item() is None else f"the shape {value.shape}"
    return f"the keys {list(value)}" if isinstance(value, dict) else f"{len(value)} parts"


def tensors(batch: Any) -> Any:
    """The same structure, with a tensor for each NumPy array."""
    with tf.device("CPU:0"):
        return tf.nest.map_structure(lambda leaf: tf.constant(leaf) if isinstance(leaf, np.ndarray) else leaf, batch)
