"""The private names that recomputing a layer needs: those of the gradient tape, and of Keras's call in progress."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops import custom_gradient

from trainer.backend import internals, patching

_CALL_STATE = ("current_call_ctx", "autocast_scope", "global_seed_generator")


def is_recording() -> bool:
    """Whether a tape is watching, and the call is not one of Keras's stateless or symbolic ones."""
    return record.could_possibly_record() and internals.keras_global("stateless_scope") is None


def unrecorded(function: Callable[[], Any]) -> tuple[Any, list[tf.Variable]]:
    """Runs `function` hidden from every tape. Returns its result and the trainable variables that it read."""
    with record.VariableWatcher() as watcher, record.stop_recording():
        result = function()
    return result, list(watcher.watched_variables())


def record_operation(outputs: list[tf.Tensor], inputs: list[tf.Tensor], backward: Callable) -> None:
    """Records a custom backward pass. Unlike `tf.custom_gradient`, it keeps output masks and no global references."""
    record.record_operation("Recomputed", outputs, inputs, backward)


def call_state() -> dict[str, Any]:
    """Keras's thread-local state while a layer runs: the inherited `training`, the autocast type, the global seeds."""
    return _with_own_context({name: internals.keras_global(name) for name in _CALL_STATE})


def under_call_state(state: dict[str, Any]) -> contextlib.AbstractContextManager:
    return internals.keras_globals(_with_own_context(state))


def _with_own_context(state: dict[str, Any]) -> dict[str, Any]:
    return state | {"current_call_ctx": copy.copy(state["current_call_ctx"])}  # Sublayers write to it.


def without_autocast() -> contextlib.AbstractContextManager:
    """Turns autocast off. Inside a mixed-precision layer, a Keras variable's `value` would be a cast tensor."""
    return internals.keras_globals({"autocast_scope": None})


def logits_of(tensor: tf.Tensor) -> list[tf.Tensor]:
    """What Keras's cross-entropies would read in place of these probabilities."""
    if hasattr(tensor, "_keras_logits"):
        return [tensor._keras_logits]
    return list(tensor.op.inputs) if tf.is_symbolic_tensor(tensor) and tensor.op.type in ("Softmax", "Sigmoid") else []


def set_mask(tensor: tf.Tensor, mask: Any) -> None:
    tensor._keras_mask = mask


@contextlib.contextmanager
def in_place_of_recompute_grad(recompute: Callable[[Callable, tuple, dict], Any]) -> Iterator[None]:
    """Routes `tf.recompute_grad`, `keras.remat` and `RematScope` to `recompute`, even if applied beforehand."""

    def decorate(plain: Callable, function: Callable, arguments: tuple, options: dict) -> Any:
        if getattr(function, "__qualname__", "") != "recompute_grad.<locals>.inner":
            return plain(function, arguments, options)
        return recompute(inspect.getclosurevars(function).nonlocals["f"], arguments, options)

    with (
        patching.wrapped(custom_gradient, "_graph_mode_decorator", decorate),
        patching.wrapped(custom_gradient, "_eager_mode_decorator", decorate),
    ):
        yield


def layer_behind(function: Any) -> Any:
    """The layer that `keras.remat` was given, or whose method it was given, or None."""
    owner = inspect.unwrap(function, stop=lambda each: hasattr(each, "__self__"))
    owner = getattr(owner, "__self__", owner)
    return owner if isinstance(owner, keras.Layer) else None


def hooks_work() -> bool:
    """Whether Keras keeps its call state under these names, and `tf.recompute_grad` is recognised."""
    states = []

    def note_state(x: tf.Tensor) -> tf.Tensor:
        states.append(call_state())
        return x

    with in_place_of_recompute_grad(lambda function, arguments, options: None):
        is_rerouted = tf.recompute_grad(tf.identity)(tf.ones(1)) is None
    keras.layers.Lambda(note_state, dtype="mixed_float16", name="trial")(tf.ones(1))
    return is_rerouted and all(states[-1].get(name) is not None for name in ("current_call_ctx", "autocast_scope"))
