"""What the host and the compiled loop tell each other: a line for each batch, in columns with names."""

from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from trainer.backend.variables import sum_dtype

NO_NORM = -1.0
"""Recorded as the gradient norm of an optimizer that did not run in this step."""


class Plan(NamedTuple):
    """The host's instructions for one batch. Under `accumulate` a step has several batches."""

    is_first_batch: Any
    """Whether the batch is its step's first."""
    is_last_batch: Any
    """Whether the batch is its step's last."""
    turn: Any
    """Which of the updates runs."""
    measures: Any
    """Whether the step measures each layer, for `LayerStats`."""
    rates: Any
    """The learning rate of each optimizer."""
    scheduled: Any
    """The value of each `Scheduled`."""


class Records(NamedTuple):
    """What the compiled loop reports to the host for each batch."""

    sums: Any
    """In `Layout` order. Under `accumulate` a step's last batch has the step's sums, and the others have zeros."""
    norms: Any
    """Each optimizer's gradient norm. Valid only for a step's last batch."""
    rows: Any
    again: Any
    """Whether the batch closed a step that must be rolled back and rerun. The block ends there."""
    bad: Any
    """Whether the batch closed a bad step. The block ends there."""
    layers: Any = ()
    """What a `LayerMeter` measured, if the run has one."""


_Fields = TypeVar("_Fields", Plan, Records)


class Columns(Generic[_Fields]):
    """Packs the fields side by side, so that they cross to or from the device as one tensor."""

    def __init__(self, widths: _Fields) -> None:
        """A field's width is None where it is a single number, and () where the run has no such column."""
        self._make: Any = type(widths)._make
        self._places: list[int | slice] = []
        self.width = 0
        for width in widths:
            width = 0 if width == () else width
            self._places.append(self.width if width is None else slice(self.width, self.width + width))
            self.width += 1 if width is None else width

    def unpack(self, packed: Any) -> _Fields:
        """Takes a line or a table, as an array or a tensor."""
        if not tf.is_tensor(packed):
            return self._make(packed[..., place] for place in self._places)
        sizes = [1 if isinstance(place, int) else place.stop - place.start for place in self._places]
        parts = zip(self._places, tf.split(packed, sizes, axis=-1), strict=True)  # Slices are slow to trace.
        return self._make(tf.squeeze(part, -1) if isinstance(place, int) else part for place, part in parts)

    def pack_table(self, fields: _Fields, lines: int) -> np.ndarray:
        """Packs on the host, padding with zeros to `lines` lines."""
        table = np.zeros((lines, self.width), sum_dtype().as_numpy_dtype)
        for place, field in zip(self._places, fields, strict=True):
            table[: len(field), place] = field
        return table

    def pack_line(self, fields: _Fields) -> tf.Tensor:
        """Packs one batch's fields inside the trace."""
        return tf.concat([tf.reshape(tf.cast(field, sum_dtype()), [-1]) for field in fields], 0)
