"""Regularizers and `add_loss` terms, which count once, whether `loss` adds `model.losses` itself or not."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from trainer.backend import internals, patching
from trainer.traced.values import tensors_of


class Penalties:
    def __init__(self, models: dict[str, keras.Model], per_model: bool) -> None:
        """`per_model`: each model is trained on the value of its own name."""
        self._models, self._per_model = models, per_model
        self.added_by_hand: set[tuple[str, int]] = set()
        """In the last call of `loss`: each name, and the id of each model whose `losses` its value holds."""

    def call(self, loss: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Runs `loss`. If that reads `model.losses`, a tape tells which values are computed from all of them."""
        readings: list[tuple[keras.Model, list[tf.Tensor]]] = []
        tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)

        def on_losses(losses: Callable, layer: keras.Layer) -> Any:
            penalties = losses(layer)
            tensors = list(filter(tf.is_tensor, penalties))
            if tensors and any(layer is model for model in self._models.values()):
                if not readings:
                    stack.enter_context(tape)
                tape.watch(tensors)
                readings.append((layer, tensors))
            return penalties

        with contextlib.ExitStack() as stack, patching.wrapped(keras.Layer, "losses", on_losses):
            values = loss()
        self.added_by_hand = {
            (name, id(model))
            for model, tensors in readings
            for name in self._owners(values)
            if all(gradient is not None for gradient in tape.gradient(tensors_of(values[name]), tensors))
        }
        return values

    def still_to_add(self, names: Collection[str]) -> Iterator[tuple[str, list[Any], list[Any]]]:
        """Yields (name, weight penalties, activation penalties) for penalties that `loss` did not add itself."""
        for name, owned in self._owners(names).items():
            if models := [model for model in owned if (name, id(model)) not in self.added_by_hand]:
                parent = _parent(models)
                added = internals.added_losses(internals.all_layers(parent))
                added_ids = set(map(id, added))
                yield name, [penalty for penalty in parent.losses if id(penalty) not in added_ids], added

    def _owners(self, names: Collection[str]) -> dict[str, list[keras.Model]]:
        owners = {"loss": list(self._models.values())}
        if self._per_model or "loss" not in names:
            owners |= {key: [model] for key, model in self._models.items()}
        return {name: models for name, models in owners.items() if name in names}


def _parent(models: Sequence[keras.Model]) -> keras.Layer:
    """A common parent, whose `losses` count a shared layer once and include unfrozen layers of a frozen model."""
    if len(models) == 1 and models[0].trainable:
        return models[0]
    parent = keras.Layer(name="models")
    parent.models = list(models)
    return parent
