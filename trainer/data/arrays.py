"""Examples as users hold them (NumPy, tensors, lists, pandas, Arrow, polars), as NumPy arrays of one length."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

MAX_PARTS = 8  # A longer list is read as rows, not as separate inputs, unless the other arrays' lengths disagree.


@dataclasses.dataclass(frozen=True)
class Rules:
    allow_nan: bool = False
    float64: bool = False
    """Whether to keep float64 instead of casting it to Keras's floatx."""

    def dtype(self, given: np.dtype) -> np.dtype:
        dtype = given.newbyteorder("=")
        if dtype.kind == "f" and dtype.itemsize > 4:
            return np.dtype("float64" if self.float64 else keras.config.floatx())
        return dtype

    def first_nan(self, values: np.ndarray) -> np.ndarray | None:
        """The index of the first NaN, unless NaN is allowed."""
        if not self.allow_nan and values.dtype.kind == "f" and values.size and np.isnan(values.min()):
            return np.argwhere(np.isnan(values))[0]
        return None


@dataclasses.dataclass(frozen=True, eq=False)  # Not attrs, whose classes tf.nest takes apart.
class Column:
    """One array of the examples. Rows are converted as they are read, so a memory map is never loaded whole."""

    name: str
    array: np.ndarray
    rules: Rules
    labels: list[str]
    """The column labels, if it was a DataFrame."""

    def __len__(self) -> int:
        return len(self.array)

    @property
    def dtype(self) -> np.dtype:
        return self.rules.dtype(self.array.dtype)

    def read(self, rows: np.ndarray | None = None) -> np.ndarray:
        values = np.asarray(self.array if rows is None else self.array[rows], self.dtype, order="C")
        if (found := self.rules.first_nan(values)) is not None:
            row, *rest = found
            column = f", column {rest[0]}" if values.ndim == 2 else ""
            raise missing(self.name, f"row {row if rows is None else rows[row]}{column}")
        return values


def convert(data: Any, name: str, rules: Rules, special: Callable[[Any, str], Any]) -> Any:
    """Maps nested tuples and dicts: each leaf becomes `special(leaf, name)`, or a `Column` if that returns None."""
    dense = list(filter(is_dense, _leaves(data)))
    lengths = {len(leaf) for leaf in dense if not _is_list_of_arrays(leaf)}
    lengths = lengths or {len(leaf) for leaf in dense if len(leaf) > MAX_PARTS}

    def one(data: Any, name: str) -> Any:
        if isinstance(data, Mapping):
            return {key: one(value, f"{name}[{key!r}]") for key, value in data.items()}
        if isinstance(data, tuple) or (_is_list_of_arrays(data) and _are_inputs(data, name, lengths)):
            return like_tuple(data, [one(value, f"{name}[{i}]") for i, value in enumerate(data)])
        if (found := special(data, name)) is not None:
            return found
        return Column(name, to_array(data, name, rules.allow_nan), rules, list(map(str, _frame_columns(data) or ())))

    return one(data, name)


def like_tuple(original: Any, members: list[Any]) -> tuple:
    return type(original)(*members) if hasattr(original, "_fields") else tuple(members)


def _leaves(data: Any) -> list[Any]:
    if not isinstance(data, Mapping | tuple):
        return [data]
    return [leaf for member in (data.values() if isinstance(data, Mapping) else data) for leaf in _leaves(member)]


def is_dense(value: Any) -> bool:
    """Whether the value is a list or a dense array of rank 1 or more. Arrow arrays have no `shape`."""
    if isinstance(value, list | range):
        return True
    if isinstance(value, tf.RaggedTensor) or not (hasattr(value, "__array__") and hasattr(value, "__len__")):
        return False
    return len(getattr(value, "shape", [None])) > 0


def is_text(array: np.ndarray) -> bool:
    return all(isinstance(item, str | bytes) for item in array.flat)


def _is_list_of_arrays(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(getattr(each, "ndim", 0) for each in value[:MAX_PARTS])


def _are_inputs(arrays: list[Any], name: str, lengths: set[int]) -> bool:
    """Tells Keras's list of inputs from a list of rows, by the `lengths` of the other parts."""
    if lengths and len(arrays) > MAX_PARTS:
        return len(arrays) not in lengths and all(len(array) in lengths for array in arrays)
    if lengths:  # If both fit, as with two inputs of two rows each, read it as Keras's list of inputs.
        return len(arrays) not in lengths or all(len(array) in lengths for array in arrays)
    if len({tuple(array.shape) for array in arrays}) > 1:
        return True
    raise ValueError(
        f"{name} is a list of {len(arrays)} arrays, which could be rows or separate inputs. "
        "Use np.stack(...) for rows, or a tuple for inputs."
    )


def to_array(value: Any, name: str, allow_nan: bool) -> np.ndarray:
    """Converts to one NumPy array of numbers or strings, keeping its precision."""
    if not is_dense(value):
        raise TypeError(
            f"{name} is {'None' if value is None else 'a ' + type(value).__name__}, which is not an array of "
            "examples. Return arrays, something with __len__ and __getitem__, a dataset, or an iterable of batches."
        )
    if (columns := _frame_columns(value)) is not None:
        return _from_frame(value, columns, name, allow_nan)
    if hasattr(value, "isna") and not allow_nan and (absent := np.asarray(value.isna())).any():
        raise missing(f"{name} ({getattr(value, 'name', None)!r})", f"row {absent.argmax()}")
    if np.ma.is_masked(value):
        raise TypeError(f"{name} is a masked array. Return value.filled(0) and the mask, and use the mask in Weighted.")
    try:
        array = value if isinstance(value, np.memmap) else as_array(value)
        if array.dtype == object and not is_text(array):
            return _from_objects(array, name)
    except ValueError as error:
        raise ValueError(
            f"The rows of {name} differ in shape. Pad them, or return a dataset made with padded_batch or ragged_batch."
        ) from error
    if array.dtype.kind in "mM" or array.dtype.names:
        raise TypeError(f"{name} has the type {array.dtype}, which no tensor has. Turn it into numbers or strings.")
    return array.astype(object) if array.dtype.kind in "UST" else array


def as_array(value: Any) -> np.ndarray:
    """Like `np.asarray`, but Python strings stay objects.

    NumPy's own strings drop trailing zero bytes, turn the numbers beside them into text, and are all padded to the
    longest.
    """
    first = value
    while type(first) in (list, tuple) and first:
        first = first[0]
    if type(first) not in (str, bytes):
        array = np.asarray(value)
        if array.dtype.kind not in "US" or not isinstance(first, numbers.Number):
            return array
    return np.array(value, object)


def _from_objects(objects: np.ndarray, name: str) -> np.ndarray:
    """Converts an object array that holds numbers or rows, such as a Series of lists."""
    array = np.array(objects.tolist())
    if array.dtype.kind in "biufc" or is_text(array := np.array(objects.tolist(), object)):
        return array
    kinds = ", ".join(sorted({type(item).__name__ for item in objects.flat}))
    raise TypeError(f"{name} holds values of type {kinds}. Make them all numbers or all strings, with no None.")


def _frame_columns(value: Any) -> list[Any] | None:
    """The labels of a DataFrame of pandas or polars, or of an Arrow table."""
    labels = getattr(value, "column_names", None) or getattr(value, "columns", None)
    return None if labels is None else list(labels)


def _from_frame(frame: Any, labels: list[Any], name: str, allow_nan: bool) -> np.ndarray:
    columns = [series for _, series in frame.items()] if hasattr(frame, "items") else [frame[each] for each in labels]
    arrays = [to_array(series, f"a column of {name}", allow_nan) for series in columns]
    text = [label for label, array in zip(labels, arrays, strict=True) if array.dtype == object or array.ndim > 1]
    if not arrays:
        raise ValueError(f"{name} is a DataFrame with no columns.")
    if 0 < len(text) < len(arrays):
        raise TypeError(
            f"{name} mixes numbers with the list or text columns {text}, so it cannot be one matrix. "
            "Encode those, or return a dict of its columns, as dict(frame) is in pandas, for a tensor each."
        )
    return np.stack(arrays, axis=1)


def missing(name: str, where: str) -> ValueError:
    return ValueError(f"{name} has NaN or a missing value at {where}. Drop or fill it; Weighted can mask filled rows.")
