"""Finds a model's inputs in a batch, which may also hold targets and weights."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.backend import patching, random_internals
from trainer.backend.variables import Backup
from trainer.data.stream import rows
from trainer.model.built import Built
from trainer.traced import inference_mode

Arguments = dict[int | str, Any]
"""Those of a call, by position or keyword."""


class _Reached(BaseException):
    """Ends `loss` at its call of the model. It is no Exception, so Keras and the user's code let it pass."""


def arguments_from_loss(built: Built, model: keras.Model, batch: Any, training: bool = False) -> Arguments:
    """Runs `loss` as far as its first call of the model, and returns that call's arguments but for `training`."""
    calls: list[Arguments] = []

    def intercept(call: Callable, *positional: Any, **keywords: Any) -> None:
        keywords.pop("training", None)
        calls.append(dict([*enumerate(positional), *keywords.items()]))
        raise _Reached

    with patching.wrapped(model, "call", intercept), contextlib.suppress(_Reached):
        built.loss(batch, training)
    if not calls:
        raise ValueError(f"loss() does not call the model {model.name!r}.")
    uncast = functools.partial(_before_autocast, model)
    return {key: tf.nest.map_structure(uncast, value) for key, value in calls[0].items()}


def parts_that_loss_lacks(built: Built, model: keras.Model, batch: Any) -> int | None:
    """How many of targets and weights `padded` must add for `loss` to prepare the inputs. None if it cannot."""
    return next((count for count in range(3) if _prepared_inputs(built, model, padded(batch, count))), None)


def padded(batch: Any, count: int) -> Any:
    """With None, so that a `loss` whose inputs depend on the targets raises."""
    return (batch, *[None] * count) if count else batch


def loss_would_change(built: Built, model: keras.Model, inputs: Any) -> bool:
    """Whether `loss` would hand the model other values than these, if they had the targets that it needs."""
    given = tf.nest.flatten(inputs, expand_composites=True)
    prepared = _prepared_inputs(built, model, (inputs,) * 2) or _prepared_inputs(built, model, (inputs,) * 3)
    return not all(any(_is_a_cast(tensor, leaf) for leaf in given) for tensor in prepared or ())


def _is_a_cast(tensor: tf.Tensor, source: tf.Tensor) -> bool:
    one, other = np.ravel(tensor), np.ravel(source)
    if one.size != other.size or tf.string in (tensor.dtype, source.dtype):
        return np.array_equal(one, other)
    return np.allclose(one.astype(float), other.astype(float), rtol=1e-2, atol=1e-6, equal_nan=True)  # For 16 bits.


def _prepared_inputs(built: Built, model: keras.Model, batch: Any) -> list[tf.Tensor] | None:
    """What `loss` hands the model. None if it raises, changes the number of rows, draws noise or changes state."""
    state = [variable for variable in built.variables().values() if not variable.trainable]
    try:
        with (
            built.hardware.scope(),
            Backup(state) as before,
            random_internals.stateless_ops(),
            inference_mode.by_default(),
        ):
            inputs = tf.nest.flatten(list(arguments_from_loss(built, model, batch).values()))
            tensors = list(filter(tf.is_tensor, inputs))
            given = list(filter(tf.is_tensor, tf.nest.flatten(batch)))
            if int(rows(tensors[0])) != int(rows(given)) or before.changed():
                return None
            return tf.nest.flatten(tensors, expand_composites=True)
    except Exception:  # As for a split that has no targets.
        return None


def _before_autocast(model: keras.Model, value: Any) -> Any:
    """Under mixed precision Keras has cast the inputs by the time that `call` gets them."""
    was_cast = tf.is_tensor(value) and value.dtype == model.compute_dtype != model.variable_dtype
    return tf.cast(value, model.variable_dtype) if was_cast else value


def call(model: keras.Model, arguments: Arguments) -> Any:
    positional = [value for key, value in arguments.items() if isinstance(key, int)]
    keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
    return model(*positional, **keywords, training=False)


def ways_to_call(model: Any, spec: Any) -> list[Callable[[Any], Any]]:
    """Data made for training has targets too, which the model cannot take."""

    def with_all(batch: Any) -> Any:
        return model(batch, training=False)

    def without_targets(batch: Any) -> Any:
        return model(batch[0], training=False)

    def with_all_unless_stacked(batch: Any) -> Any:
        outputs = with_all(batch)
        if _was_stacked_implicitly(batch):
            raise TypeError("The model takes one tensor, and not a tuple.")
        return outputs

    if type(spec) is not tuple or len(spec) not in (2, 3):
        return [with_all]
    if isinstance(model, keras.Sequential) and not model.built:
        return [without_targets]
    inputs = getattr(model, "inputs", None) if model.built else None
    if inputs is None:
        return [without_targets] if _was_built_on_one_tensor(model) else [with_all_unless_stacked, without_targets]
    takes_all = len(tf.nest.flatten(spec)) == len(tf.nest.flatten(inputs))
    return [with_all if takes_all else without_targets]


def _was_built_on_one_tensor(model: Any) -> bool:
    shape = (model.get_build_config() or {}).get("input_shape")
    return isinstance(shape, tuple | list) and bool(shape) and all(isinstance(size, int | None) for size in shape)


def _was_stacked_implicitly(batch: tuple) -> bool:
    """An op that wants one tensor makes one of a tuple, if the shapes allow. `tf.stack` gives its op its own name."""
    if not tf.is_symbolic_tensor(batch[0]):
        return False
    return any(op.type == "Pack" and "stack" not in op.name.rpartition("/")[2] for op in batch[0].consumers())
