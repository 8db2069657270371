"""Casts float64 data to Keras's floatx. A float64 model keeps each float64 leaf that its `loss` accepts."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from trainer.data.stream import to_floatx


def is_asked_for(layers: Iterable[keras.Layer]) -> bool:
    """Whether any layer, including an `Input`, uses float64."""
    return any("float64" in (layer.dtype, layer.compute_dtype) for layer in layers)


class Narrowing:
    """Casts to floatx the float64 leaves that `loss` cannot take, such as targets compared with float32 outputs."""

    def __init__(self) -> None:
        self._places: dict[tuple[tf.DType, ...], set[int]] = {}  # Indices of the leaves to cast, by the batch's dtypes.

    def __call__(self, batch: Any) -> Any:
        places = self._places.get(_types(batch))
        if not places:
            return batch
        leaves = tf.nest.flatten(batch)
        for place in places:
            leaves[place] = to_floatx(leaves[place])
        return tf.nest.pack_sequence_as(batch, leaves)

    def settle(self, spec: Any, can_be_traced: Callable[[], bool]) -> None:
        """Finds a minimal set of leaves to cast. If no set traces, all are cast, and the next trace raises."""
        types = _types(spec)
        if types in self._places or tf.float64 not in types or keras.config.floatx() == "float64":
            return
        places = self._places[types] = set()
        if can_be_traced():
            return
        places.update(place for place, dtype in enumerate(types) if dtype == tf.float64)
        for place in sorted(places):
            places.remove(place)
            if not can_be_traced():
                places.add(place)


def _types(batch: Any) -> tuple[tf.DType, ...]:
    return tuple(leaf.dtype for leaf in tf.nest.flatten(batch))
