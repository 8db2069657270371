"""Likely mistakes in the model that `build` returned. Each generator yields warnings."""

import weakref
from collections.abc import Iterator
from typing import Any

import keras

from trainer.backend.subclassing import is_stock
from trainer.model.built import Built, TrainingRecord
from trainer.traits import Traits

_trained_by: weakref.WeakKeyDictionary[keras.Layer, tuple[str, TrainingRecord]] = weakref.WeakKeyDictionary()
"""For each layer, the class name and the `TrainingRecord` of the last module that was fitted with it."""


def unused_precision(built: Built) -> Iterator[str]:
    wanted = built.policy.compute_dtype
    if "mixed" in built.policy.name and all(layer.compute_dtype != wanted for layer in built.layers if layer.weights):
        yield (
            f"The precision is {built.policy.name}, but no layer computes in {wanted}. A layer keeps the policy that "
            "it was made or saved with, so make it inside build(), or set its dtype_policy."
        )


def late_regularizers(built: Built) -> Iterator[str]:
    """Finds regularizers set after `build`. A layer attaches them to its weights only as it creates those."""
    for layer in built.layers:
        for name, regularizer in vars(layer).items():
            if name.endswith("_regularizer") and regularizer and is_stock(type(layer).build):
                stem = name.removesuffix("_regularizer")
                for weight in layer.trainable_weights:
                    is_its = weight.name in (stem, f"{stem}_kernel") and weight.path.startswith(f"{layer.path}/")
                    if is_its and not _are_alike(weight.regularizer, regularizer):
                        yield (
                            f"{layer.name}.{name} was set after the layer was built, so that penalty does nothing. "
                            f"Pass it when you make the layer, or set layer.{weight.name}.regularizer."
                        )
                        return


def _are_alike(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and repr(vars(one)) == repr(vars(other)))


def note_training(built: Built) -> None:
    for layer in built.layers:
        if layer.trainable_weights:
            _trained_by[layer] = type(built.module).__qualname__, built.past


def trained_before(built: Built) -> Iterator[str]:
    """Warns of layers trained by another instance of this class, as in a search. Other classes reuse on purpose."""
    if built.past.trained or isinstance(built.module, Traits):  # A `Traits` module wraps an existing model.
        return
    for layer in built.layers:
        kind, past = _trained_by.get(layer, ("", built.past))
        is_another_trial = kind == type(built.module).__qualname__ and past is not built.past
        if is_another_trial and past.run_dir and layer.trainable_weights:
            yield (
                f"build() returned {layer.name}, whose weights an earlier run has trained, in {past.run_dir}. So this "
                "run does not start where that one did. Make or load the model inside build(); to go on training on "
                "purpose, fit the same module again."
            )
            return
