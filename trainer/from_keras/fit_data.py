"""The arguments of `Model.fit` that describe data, as the splits of a module."""

import contextlib
import math
import numbers
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from trainer import arguments
from trainer.backend import compile_internals, seeds
from trainer.from_keras import batches

_MOST_KEPT_BYTES = 256 << 20


class Split(NamedTuple):
    data: Any = None
    batch_size: int | None = None
    """None where the data comes in batches."""
    steps: int | None = None
    """The number of batches in an epoch, or None if an epoch is the whole of the data."""
    nominal_steps: int | None = None
    """The `steps` that Keras reports to its callbacks."""

    @classmethod
    def of(cls, parts: tuple | None, batch_size: int | None, steps: int | None) -> "Split":
        """`parts` are x, y and sample_weight."""
        if parts is None:
            return cls()
        steps = steps if steps and steps > 0 else None
        if most := keras.config.max_steps_per_epoch():
            steps = min(steps or most, most)
        x, y, sample_weight = compile_internals.undistributed(parts[0]), *parts[1:]
        if _is_batched(x):
            for name, value in (("y", y), ("sample_weight", sample_weight)):
                if value is not None:
                    raise ValueError(
                        f"When x is a {type(x).__name__}, `{name}` should not be passed. Put it in the batches."
                    )
            data = _Replayed(x) if isinstance(x, types.GeneratorType) else x
            batch_size, length = None, _batch_count(x)
        else:
            data = batches.as_fit_reads(parts)
            rows = _row_count(data)
            batch_size = arguments.to_count(batch_size or (math.ceil(rows / steps) if steps else 32), "batch_size")
            length = math.ceil(rows / batch_size)
            if len(data) == 1 and not isinstance(data[0], tuple):
                (data,) = data
        takes_all = steps is not None and length is not None and steps >= length
        return cls(data, batch_size, None if takes_all else steps, steps or length)


class _Replayed:
    """Makes a one-shot generator repeatable by caching its batches, up to `_MOST_KEPT_BYTES`."""

    def __init__(self, generator: Iterator[Any]) -> None:
        self._generator = generator
        self._kept: list[Any] = []
        self._bytes = 0
        self._draws: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    def __call__(self) -> Iterator[Any]:
        """Replays the cache, and then continues the generator with its earlier RNG state, as a resumed run needs."""
        is_later = bool(self._kept)
        yield from list(self._kept)
        while True:
            with self._draws() if is_later else contextlib.nullcontext():
                batch = next(map(batches.without_nones, self._generator), None)
                self._draws = seeds.bookmark()
            if batch is None:
                return
            if self._bytes <= _MOST_KEPT_BYTES:
                self._keep(batch)
            yield batch

    def _keep(self, batch: Any) -> None:
        self._bytes += sum(map(_bytes, tf.nest.flatten(batch)))
        # Copy, as a generator may reuse its buffers.
        self._kept.append(tf.nest.map_structure(lambda leaf: leaf.copy() if type(leaf) is np.ndarray else leaf, batch))
        if self._bytes > _MOST_KEPT_BYTES:
            self._kept = []


def as_fit_begins(data: Any) -> Any:
    """Calls a `PyDataset`'s `on_epoch_end` before the first epoch, as `fit` does: many shuffle only there."""
    if not isinstance(data, keras.utils.PyDataset):
        return data

    def begun() -> keras.utils.PyDataset:  # The Trainer calls it under the run's seed.
        data.on_epoch_end()
        return data

    return begun


def evaluation(model: keras.Model, parts: tuple, batch_size: int | None, steps: int | None) -> Callable[..., Any]:
    """`model.evaluate`, with the arguments that `fit` gives it at each epoch."""
    x, y, sample_weight = batches.with_nones(parts)
    replayed = _Replayed(x) if isinstance(x, types.GeneratorType) else None

    def evaluate(callbacks: keras.callbacks.CallbackList) -> Any:
        return model.evaluate(
            x=x if replayed is None else (batches.with_nones(batch) for batch in replayed()),
            y=y,
            sample_weight=sample_weight,
            batch_size=batch_size,
            steps=steps,
            callbacks=callbacks,
            return_dict=True,
        )

    return evaluate


def _bytes(leaf: Any) -> int:
    """A rough size, including the object's overhead."""
    return 200 + getattr(leaf, "nbytes", 4 * math.prod(size or 1 for size in getattr(leaf, "shape", ())))


def splits(parts: tuple, validation_data: Any, fraction: float) -> tuple[tuple, tuple | None]:
    """(x, y, sample_weight) for training and for validation. `fraction` takes the last rows, before any shuffle."""
    if parts[0] is None:
        raise ValueError("fit_keras needs training data as x, such as an array or a dataset; got None.")
    if validation_data is not None:
        return parts, keras.utils.unpack_x_y_sample_weight(validation_data)
    if not fraction:
        return parts, None
    if not isinstance(fraction, numbers.Real) or not 0 < fraction < 1:
        raise ValueError(f"validation_split must lie between 0 and 1; got {fraction!r}.")
    if _is_batched(parts[0]):
        raise ValueError(
            f"Argument `validation_split` is only supported for tensors or NumPy arrays, and x is a "
            f"{type(parts[0]).__name__}. Give validation_data instead."
        )
    data = (*batches.as_fit_reads(parts), None, None)[:3]
    rows = _row_count(data)
    cut = math.floor(rows * (1.0 - fraction))
    if cut in (0, rows):
        raise ValueError(
            f"Training data contains {rows} samples, which is not sufficient to split it into a validation and "
            f"training set with validation_split={fraction}. Give more data, or another fraction."
        )
    return _sliced(data, 0, cut), _sliced(data, cut, rows)


def _is_batched(x: Any) -> bool:
    if batches.is_array(x):
        return False
    is_indexed = hasattr(x, "__getitem__") and not type(x).__module__.startswith("grain")
    return isinstance(x, keras.utils.PyDataset) or not is_indexed


def _batch_count(x: Any) -> int | None:
    if isinstance(x, tf.data.Dataset):
        count = int(x.cardinality())
        return count if count >= 0 else None
    if isinstance(x, keras.utils.PyDataset):
        return x.num_batches
    try:
        return len(x)
    except TypeError:
        return None


def _arrays(data: Any) -> Iterator[Any]:
    if isinstance(data, Mapping | tuple):
        for member in data.values() if isinstance(data, Mapping) else data:
            yield from _arrays(member)
    elif data is not None:
        yield data


def _row_count(data: Any) -> int:
    counts = [each.shape[0] if batches.is_array(each) else len(each) for each in _arrays(data)]
    if len(set(counts)) != 1:
        raise ValueError(
            f"Data cardinality is ambiguous: the arrays have {counts} rows. Give each one row for each example."
        )
    return counts[0]


def _sliced(data: Any, start: int, stop: int) -> Any:
    if data is None:
        return None
    if isinstance(data, Mapping):
        return {key: _sliced(member, start, stop) for key, member in data.items()}
    if isinstance(data, tuple):
        return tuple(_sliced(member, start, stop) for member in data)
    if isinstance(data, tf.SparseTensor):
        return tf.sparse.slice(data, [start] + [0] * (data.shape.rank - 1), [stop - start, *data.shape[1:]])
    rows = data.tocsr() if hasattr(data, "tocsr") else getattr(data, "iloc", data)
    return rows[start:stop]
