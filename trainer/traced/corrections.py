"""Patches that fix TensorFlow and Keras behavior while the user's code is traced."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from trainer.backend import patching, random_internals
from trainer.traced import recomputation


@contextlib.contextmanager
def applied(models: Sequence[keras.Model]) -> Iterator[None]:
    """Makes `tf.random` use saved seeds, `keras.remat` reuse its dropout masks, and second derivatives correct."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(random_internals.stateless_ops())
        stack.enter_context(recomputation.in_place_of_remat(models))
        if _moments_stop_the_means_gradient():
            stack.enter_context(patching.wrapped(tf.nn, "moments", _moments))
        yield


@functools.cache
def _moments_stop_the_means_gradient() -> bool:
    """True in TensorFlow 2.19 and 2.20, where a gradient penalty through a normalization layer comes out wrong."""
    with tf.init_scope(), tf.Graph().as_default() as graph:
        tf.nn.moments(tf.zeros([2]), [0])
    # Later versions stop it too, but subtract a term that makes up for that. Theirs is faster than `_moments`.
    return {"StopGradient", "SquaredDifference"} <= {op.type for op in graph.get_operations()}


def _moments(_: Callable, x: Any, axes: Any, shift: Any = None, keepdims: bool = False, name: Any = None) -> Any:
    x = tf.convert_to_tensor(x)
    values = tf.cast(x, tf.float32) if x.dtype == tf.float16 else x
    mean = tf.reduce_mean(values, axes, keepdims=True)
    variance = tf.reduce_mean(tf.math.squared_difference(values, mean), axes, keepdims=keepdims)
    return tf.cast(mean if keepdims else tf.squeeze(mean, axes), x.dtype), tf.cast(variance, x.dtype)
