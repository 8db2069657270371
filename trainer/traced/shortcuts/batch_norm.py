"""Batch statistics in one kernel each way, where Keras makes some twenty passes over the activations."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from trainer.backend import internals, patching

_BatchNorm = keras.layers.BatchNormalization
_KNOWN_OPTIONS = ("name", "trainable", "dtype", "axis", "momentum", "epsilon", "center", "scale")
_OUTSIDE_CALL = ("_initializer", "_regularizer", "_constraint")


@contextlib.contextmanager
def fused_batch_norms(layers: Iterable[keras.Layer]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in filter(_is_plain_batch_norm, layers):
            stack.enter_context(patching.wrapped(layer, "call", functools.partial(_batch_norm, layer)))
        yield


def _is_plain_batch_norm(layer: keras.Layer) -> bool:
    """Any other option must have its default, so one that a later Keras adds is never ignored."""
    if type(layer) is not _BatchNorm or "call" in vars(layer) or layer.variable_dtype != "float32":
        return False
    defaults = _BatchNorm(name="defaults").get_config()
    others = (key for key in defaults if key not in _KNOWN_OPTIONS and not key.endswith(_OUTSIDE_CALL))
    return all(getattr(layer, key, None) == defaults[key] for key in others)


def _batch_norm(layer: Any, call: Callable, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    fits = (
        training is True
        and layer.trainable
        and mask is None
        and isinstance(inputs, tf.Tensor)
        and inputs.dtype in (tf.float32, tf.float16, tf.bfloat16)
        and (inputs.shape.rank or 0) > 2  # A matrix is often too small to gain.
        and layer.axis in (-1, inputs.shape.rank - 1)
        and inputs.shape[-1] != 1  # There Keras's sums are the more exact.
    )
    if not fits or internals.is_tracing_for_xla():  # XLA fuses by itself.
        return call(inputs, training=training, mask=mask)
    outputs, mean, variance = _normalized(layer, tf.cast(inputs, tf.float32))
    for moving, latest in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(moving * layer.momentum + latest * (1 - layer.momentum))
    return tf.cast(outputs, layer.compute_dtype)


def _normalized(layer: Any, inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The layer's outputs, and the batch's mean and variance."""
    channels = layer.moving_mean.shape[0]
    # The kernel adds row by row in float32, which loses the variance of values far from 0. A shift changes no output.
    shift = tf.stop_gradient(tf.reduce_mean(tf.reshape(inputs[:1], [-1, channels]), 0))
    images = inputs if inputs.shape.rank == 4 else tf.reshape(inputs, [-1, 1, 1, channels])
    outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=tf.nn.bias_add(images, -shift),
        scale=layer.gamma if layer.scale else tf.ones(channels),
        offset=layer.beta if layer.center else tf.zeros(channels),
        mean=[],
        variance=[],
        epsilon=layer.epsilon,
    )
    count = tf.cast(tf.size(inputs, tf.int64) // channels, tf.float32)
    variance *= (count - 1) / count  # The kernel reports the unbiased variance, and Keras keeps the biased one.
    outputs = tf.reshape(outputs, tf.shape(inputs))
    outputs.set_shape(inputs.shape)
    return outputs, mean + shift, variance
