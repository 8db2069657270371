"""Names for a module's layers that are the same in every process.

Keras's counter for unnamed layers is process-wide, so one model has `dense` in one run and `dense_30` in the next.
"""

import collections
import re
from collections.abc import Iterator
from typing import Any

import keras

from trainer.backend import internals


def weights_by_layer(models: dict[str, keras.Model]) -> dict[str, list[keras.Variable]]:
    """Each weight once, under a path to its layer such as "encoder/block_3/dense_1"."""
    found: dict[str, list[keras.Variable]] = {}
    seen: set[int] = set()
    for key, model in models.items():
        prefix = f"{key}/" if key else ""
        for name, layer in [*_under(model, prefix), (f"{prefix}model", model)]:
            own = [weight for weight in layer.weights if id(weight) not in seen]
            seen.update(map(id, own))
            if own:
                found.setdefault(name, []).extend(own)
    return found


def _under(parent: keras.Layer, prefix: str) -> Iterator[tuple[str, keras.Layer]]:
    """The sublayers that have weights, with their paths, in post-order."""
    counts: collections.Counter[str] = collections.Counter()
    layers = [layer for layer in internals.sublayers(parent) if layer.weights]
    numbered_by_user = {_stem(layer) for layer in layers if _has_a_number_that_keras_never_gave(layer)}
    for layer in layers:
        stem = layer.name if _stem(layer) in numbered_by_user else _stem(layer)
        name = f"{prefix}{stem}_{counts[stem]}" if counts[stem] else prefix + stem
        counts[stem] += 1
        yield from _under(layer, f"{name}/")
        yield name, layer


def _has_a_number_that_keras_never_gave(layer: Any) -> bool:
    stem, _, number = layer.name.rpartition("_")
    return number.isdecimal() and not 0 < int(number) < internals.count_of_automatic_names(stem)


def _stem(layer: Any) -> str:
    """The layer's name, without the numeric suffix if Keras generated the name from the class."""
    stem = re.sub(r"_\d+$", "", layer.name)
    is_automatic = stem.replace("_", "") == re.sub(r"[\W_]", "", type(layer).__name__).lower()
    return stem if is_automatic else layer.name
