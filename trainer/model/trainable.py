"""Which weights train, and the `trainable` flags of layers and weights, which a hook may change."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras

from trainer.backend import internals


def trainable_weights(model: keras.Model) -> list[keras.Variable]:
    """Like `model.trainable_weights`, but it includes layers that were unfrozen inside a frozen model."""
    if model.trainable:
        return model.trainable_weights
    thawed = set(map(id, _thawed_weights(model)))
    return [weight for weight in model.weights if id(weight) in thawed]


def _thawed_weights(layer: keras.Layer) -> Iterator[keras.Variable]:
    if layer.trainable:
        yield from layer.trainable_weights
        return
    sublayers = internals.sublayers(layer)
    # Layers created after their parent was frozen are all trainable, though nobody unfroze them.
    if not all(each.trainable for each in sublayers):
        for each in sublayers:
            yield from _thawed_weights(each)


class Flags:
    def __init__(self, layers: Sequence[Any], weights: Sequence[Any]) -> None:
        self._layers, self._weights = layers, weights

    def get_state(self) -> dict[str, list[int]]:
        """The indices of the frozen layers and weights."""
        return {"layers": _frozen(self._layers), "weights": _frozen(self._weights)}

    def set_state(self, frozen: dict[str, list[int]]) -> None:
        layers, weights = set(frozen["layers"]), set(frozen["weights"])
        for index, layer in enumerate(self._layers):
            internals.set_own_trainable(layer, index not in layers)
        for index, weight in enumerate(self._weights):
            weight.trainable = index not in weights


def _frozen(items: Sequence[Any]) -> list[int]:
    return [index for index, item in enumerate(items) if not item.trainable]
