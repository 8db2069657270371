"""Makes `training=False` the default of Keras's layers. Random preprocessing layers default to True."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import keras

from trainer.backend import patching


def by_default(only: Iterable[keras.Layer] | None = None) -> contextlib.AbstractContextManager:
    """Inside it a layer that this thread calls without `training` gets False. `only` limits that to some layers."""
    chosen = None if only is None else set(map(id, only))
    is_under_a_layer = False  # Keras itself propagates `training` to nested layers.

    def call_layer(call: Callable, layer: keras.Layer, /, *arguments: Any, **options: Any) -> Any:
        nonlocal is_under_a_layer
        is_told = options.get("training") is not None
        if is_under_a_layer or not (is_told or chosen is None or id(layer) in chosen):
            return call(layer, *arguments, **options)
        if not is_told:
            options["training"] = False
        is_under_a_layer = True
        try:
            return call(layer, *arguments, **options)
        finally:
            is_under_a_layer = False

    return patching.wrapped(keras.Layer, "__call__", call_layer)
