"""Sparse and ragged arrays of examples: SciPy's matrices, and TensorFlow's sparse and ragged tensors."""

from typing import Any

import numpy as np
import tensorflow as tf

from trainer.data.arrays import Rules, missing
from trainer.data.source import with_rows
from trainer.data.stream import checksum, to_floatx


def is_sparse(value: Any) -> bool:
    return isinstance(value, tf.SparseTensor | tf.RaggedTensor) or hasattr(value, "tocoo")


def as_tensor(value: Any, rules: Rules) -> Any:
    if hasattr(value, "tocoo"):
        matrix = value.tocoo(copy=True)
        matrix.sum_duplicates()  # Also sorts the indices.
        indices = np.stack(getattr(matrix, "coords", None) or (matrix.row, matrix.col), axis=1).astype(np.int64)
        value = tf.SparseTensor(indices, matrix.data, matrix.shape)
    return value if rules.float64 else to_floatx(value)


def column(value: Any, name: str, rules: Rules) -> "SparseColumn | RaggedColumn":
    with tf.device("CPU:0"):
        tensor = as_tensor(value, rules)
        is_ragged = isinstance(tensor, tf.RaggedTensor)
        values = tensor.flat_values if is_ragged else tensor.values
        if (found := rules.first_nan(values.numpy())) is not None:
            row = found[0]
            for splits in reversed(tensor.nested_row_splits) if is_ragged else ():
                row = np.searchsorted(splits, row, "right") - 1
            raise missing(name, f"row {row if is_ragged else int(tensor.indices[row, 0])}")
        return RaggedColumn(name, tensor) if is_ragged else SparseColumn(name, tf.sparse.reorder(tensor))


class SparseColumn:
    def __init__(self, name: str, tensor: tf.SparseTensor) -> None:
        self.name = name
        self._indices, self._values = tensor.indices.numpy(), tensor.values.numpy()
        self._shape, self._dtype = tensor.dense_shape.numpy(), tensor.dtype
        self._splits = np.searchsorted(self._indices[:, 0], np.arange(len(self) + 1))

    def __len__(self) -> int:
        return int(self._shape[0])

    def read(self, rows: np.ndarray) -> tf.SparseTensor:
        entries, lengths = _entries(self._splits, rows)
        indices = self._indices[entries]
        indices[:, 0] = np.repeat(np.arange(len(rows)), lengths)
        shape = np.array([len(rows), *self._shape[1:]], np.int64)
        return tf.SparseTensor(
            tf.constant(indices), tf.constant(self._values[entries], self._dtype), tf.constant(shape)
        )

    def checksum(self) -> int:
        return checksum([self._indices, self._values])


class RaggedColumn:
    def __init__(self, name: str, tensor: tf.RaggedTensor) -> None:
        self.name = name
        self._values = tensor.flat_values.numpy()
        self._splits = [splits.numpy() for splits in tensor.nested_row_splits]
        self.tensor, self._spec = tensor, with_rows(tensor)

    def __len__(self) -> int:
        return len(self._splits[0]) - 1

    def read(self, rows: np.ndarray) -> tf.RaggedTensor:
        """Gathers the rows in NumPy, which is several times as fast as `tf.gather`."""
        nested = []
        for splits in self._splits:
            rows, lengths = _entries(splits, rows)
            nested.append(np.append(0, np.cumsum(lengths)).astype(splits.dtype))
        parts = [tf.constant(self._values[rows], self._spec.dtype), *map(tf.constant, nested)]
        return tf.nest.pack_sequence_as(self._spec, parts, expand_composites=True)

    def checksum(self) -> int:
        return checksum([self._values, *self._splits])


def _entries(splits: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of these rows' entries, one row after another, and how many each row has."""
    starts, lengths = splits[rows], splits[rows + 1] - splits[rows]
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum()), lengths
