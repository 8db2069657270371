"""Makes `training=False` the default of Keras's layers. Random preprocessing layers default to True."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import keras

from trainer.backend import patching


class _State(threading.local):
    applies = False
    """True in the user's own code, and False under a layer, where Keras hands `training` down by itself."""


_state = _State()


def patched(only: Iterable[keras.Layer] | None = None) -> contextlib.AbstractContextManager:
    """Enter it outside `strategy.run`. It affects the functions that `call` runs, and in them `only` these layers."""
    chosen = None if only is None else set(map(id, only))
    stack = contextlib.ExitStack()
    stack.enter_context(patching.lock)
    stack.enter_context(patching.wrapped(keras.Layer, "__call__", functools.partial(_call_layer, chosen)))
    return stack


def call(function: Callable, *arguments: Any) -> Any:
    """Inside `patched`: calls the function, and a layer that it calls without `training` gets False."""
    return _with_state(True, function, *arguments)


def _call_layer(chosen: set[int] | None, method: Callable, layer: Any, /, *arguments: Any, **options: Any) -> Any:
    if not _state.applies or (chosen is not None and id(layer) not in chosen):
        return method(layer, *arguments, **options)
    if options.get("training") is None:
        options["training"] = False
    return _with_state(False, method, layer, *arguments, **options)


def _with_state(applies: bool, function: Callable, /, *arguments: Any, **options: Any) -> Any:
    before, _state.applies = _state.applies, applies
    try:
        return function(*arguments, **options)
    finally:
        _state.applies = before
