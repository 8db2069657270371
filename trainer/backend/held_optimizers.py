"""The optimizers that a Keras model holds, and the ones inside those."""

from typing import Any

import keras

from trainer.backend import internals
from trainer.backend.variables import unique


def held_optimizers(model: keras.Model) -> dict[str, keras.Optimizer]:
    """The optimizers of the model and its sublayers, each named for its attribute."""
    found: dict[int, tuple[str, keras.Optimizer]] = {}
    for index, layer in enumerate(internals.all_layers(model)):
        for attribute, value in vars(layer).items():
            for path, member in _members(value):
                if isinstance(member, keras.Optimizer):
                    words = [attribute.lstrip("_"), *path, *([index] if index else [])]
                    found.setdefault(id(member), ("_".join(map(str, words)), member))
    return dict(found.values())


def parts_of(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizers that have a learning rate: itself, or what a `LossScaleOptimizer` or a `MultiOptimizer` wraps."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return list(getattr(inner, "optimizers", [inner]))


def held_parts(model: keras.Model) -> list[keras.Optimizer]:
    """The `parts_of` all the optimizers that the model holds, each once."""
    return unique(part for optimizer in held_optimizers(model).values() for part in parts_of(optimizer))


def _members(value: Any) -> list[tuple[tuple, Any]]:
    if isinstance(value, dict):
        return [((key,), member) for key, member in value.items()]
    if isinstance(value, list | tuple):
        return [((place,), member) for place, member in enumerate(value)]
    return [((), value)]
