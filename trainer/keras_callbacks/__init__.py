"""Keras's callbacks, run as they are among the Trainer's own."""

from collections.abc import Iterable
from typing import Any

import keras

from trainer.keras_callbacks.adapter import KerasCallbacks
from trainer.keras_callbacks.stock import own_hooks


def adapted(callbacks: Iterable[Any], **options: Any) -> tuple[Any, ...]:
    """Replaces the Keras callbacks by one `KerasCallbacks(**options)`, where the first of them stood."""
    flat = flattened(callbacks)
    places = [place for place, callback in enumerate(flat) if isinstance(callback, keras.callbacks.Callback)]
    if not places:
        return tuple(flat)
    others = [callback for place, callback in enumerate(flat) if place not in places]
    others.insert(places[0], KerasCallbacks([flat[place] for place in places], **options))
    return tuple(others)


def flattened(callbacks: Any) -> list[Any]:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        kind = type(callbacks)
        if own := own_hooks(kind):
            raise TypeError(
                f"{kind.__name__}.{own[0]} would never be called, as only the members of a CallbackList are. "
                "Move it into a keras.callbacks.Callback."
            )
        return flattened(callbacks.callbacks)
    if isinstance(callbacks, list | tuple):
        return [callback for member in callbacks for callback in flattened(member)]
    return [callbacks]
