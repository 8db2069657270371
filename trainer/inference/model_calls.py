"""Finds a model's inputs in a batch, which may also hold targets and weights."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from trainer.backend import patching, random_internals
from trainer.backend.variables import Backup
from trainer.data.stream import rows
from trainer.model.built import Built
from trainer.traced import inference_mode

Arguments = dict[int | str, Any]
"""A call's arguments, by position or keyword."""
Pad = Callable[[Any, Any], Any]
"""(batch, filler) -> the batch with the filler in place of its missing targets and weights."""


class _Reached(BaseException):
    """Aborts `loss` when it calls the model. A BaseException, so that `except Exception` does not catch it."""


def arguments_from_loss(built: Built, model: keras.Model, batch: Any, training: bool = False) -> Arguments:
    """Runs `loss` up to its first call of the model, and returns that call's arguments except `training`."""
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


class Preparation(NamedTuple):
    """What `loss` does to a split's inputs before it calls the model."""

    pad: Pad | None
    """Completes a batch so that `loss` reaches the model. None if `loss` reads the missing targets first."""
    is_plain: bool
    """Whether `loss` keeps the number of rows and changes no state, including RNG state."""
    changes_values: bool
    """Whether `loss` changes the input values, not counting Gaussian noise, masking and appended rows."""


def preparation(built: Built, model: keras.Model, batch: Any) -> Preparation | None:
    """Probes what `loss` does to the inputs. None if `loss` cannot be run as far as the model."""
    given = list(filter(tf.is_tensor, tf.nest.flatten(batch)))
    sources, size = tf.nest.flatten(batch, expand_composites=True), int(rows(given))
    keys: list[Any] = []
    pads: list[Callable] = [lambda x, y, n=n: (x, *[y] * n) if n else x for n in range(3)]
    if type(batch) is tuple:
        pads += [lambda x, y, n=n: (*x, *[y] * n) for n in (1, 2)]
    state = [variable for variable in built.variables().values() if not variable.trainable]
    first = None
    for target in (None, given[0], tf.zeros([size], tf.int32)):  # With None, inputs that depend on the targets raise.
        for pad in pads:
            try:
                with (
                    built.hardware.scope(),
                    Backup(state) as before,
                    random_internals.stateless_ops(),
                    patching.wrapped(tf.random, "stateless_normal", _without_spread),
                    patching.wrapped(tf.random.Generator, "normal", _without_spread),
                    inference_mode.by_default(),
                ):
                    arguments = arguments_from_loss(built, model, pad(batch, target))
                    tensors = list(filter(tf.is_tensor, tf.nest.flatten(list(arguments.values()))))
                    keeps_rows, keeps_state = int(rows(tensors[0])) == size, not before.changed()
                leaves = tf.nest.flatten(tensors, expand_composites=True)
                keeps_values = all(any(_begins_with(leaf, source) for source in sources) for leaf in leaves)
            except Exception as error:
                if isinstance(error, KeyError) and isinstance(batch, dict) and not set(error.args) <= set(keys):
                    keys.extend(error.args)
                    pads.append(lambda x, y: dict.fromkeys(keys, y) | x)
                continue
            found = Preparation(pad if target is None else None, keeps_rows and keeps_state, not keeps_values)
            if keeps_rows and not (tf.is_tensor(batch) and tensors[0].shape == batch.shape[1:]):
                return found
            first = first or found  # Keep looking: `batch[0]` may have picked a row, not the inputs.
        if first:
            break
    return first


def _without_spread(draw: Callable, *arguments: Any, **options: Any) -> Any:
    return tf.zeros_like(draw(*arguments, **options)) + options.get("mean", 0)


def _begins_with(tensor: tf.Tensor, source: tf.Tensor) -> bool:
    """Whether `tensor` starts with `source`, up to a cast and a mask, which fills in tokens or a constant or two."""
    other = np.ravel(source)
    one = np.ravel(tensor)[: other.size]
    if one.size != other.size or object in (one.dtype, other.dtype):
        return np.array_equal(one, other)
    kept = np.isclose(one.astype(float), other.astype(float), rtol=1e-2, atol=1e-6, equal_nan=True)  # For 16 bits.
    is_filled_in = one.dtype.kind != "f" or np.setdiff1d(one[~kept], other).size <= 2
    return bool(kept.all() or (is_filled_in and kept[other != 0].sum() > 0.1 * np.count_nonzero(other)))


def _before_autocast(model: keras.Model, value: Any) -> Any:
    """Under mixed precision Keras has cast the inputs by the time that `call` gets them."""
    was_cast = tf.is_tensor(value) and value.dtype == model.compute_dtype != model.variable_dtype
    return tf.cast(value, model.variable_dtype) if was_cast else value


def call(model: keras.Model, arguments: Arguments) -> Any:
    positional = [value for key, value in arguments.items() if isinstance(key, int)]
    keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
    return model(*positional, **keywords, training=False)


def ways_to_call(model: Any, spec: Any) -> list[Callable[[Any], Any]]:
    """The calls to try, as a batch made for training also holds targets, which the model cannot take."""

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
    """Whether an op auto-packed the tuple into one tensor. An explicit `tf.stack` is told apart by its op's name."""
    if not tf.is_symbolic_tensor(batch[0]):
        return False
    return any(op.type == "Pack" and "stack" not in op.name.rpartition("/")[2] for op in batch[0].consumers())
