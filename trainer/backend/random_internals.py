"""Makes `tf.random` draw from Keras's global seed generator, through stateless ops.

A stateful op keeps its RNG state inside its kernel, where no checkpoint reaches and every worker has the same. The
generator is a variable, which is saved, and offset on each replica. The public functions can be imported by name, so
the patches are on the generated ops that they all call.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.random import seed_generator
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import gen_image_ops, gen_random_ops
from tensorflow.python.ops.parallel_for import control_flow_ops as parallel_for

from trainer.backend import patching


def _uniform(seed: Any, shape: Any, dtype: Any) -> Any:
    return tf.random.stateless_uniform(shape, seed, dtype=dtype)


def _uniform_int(seed: Any, shape: Any, minval: Any, maxval: Any) -> Any:
    return tf.random.stateless_uniform(shape, seed, minval, maxval, tf.convert_to_tensor(minval).dtype)


def _normal(seed: Any, shape: Any, dtype: Any) -> Any:
    return tf.random.stateless_normal(shape, seed, dtype=dtype)


def _truncated_normal(seed: Any, shape: Any, dtype: Any) -> Any:
    return tf.random.stateless_truncated_normal(shape, seed, dtype=dtype)


def _shuffle(seed: Any, value: Any) -> Any:
    """Shuffles by sorting random keys, which XLA compiles on every device."""
    value = tf.convert_to_tensor(value)
    if value.shape.rank == 0:
        return value
    keys = tf.random.stateless_uniform(tf.shape(value)[:1], seed, 0, tf.int32.max, tf.int32)
    return tf.ensure_shape(tf.gather(value, tf.argsort(keys)), value.shape)


def _categorical(seed: Any, logits: Any, num_samples: Any, output_dtype: Any = None) -> Any:
    return tf.random.stateless_categorical(logits, num_samples, seed, output_dtype or tf.int64)


def _gamma(seed: Any, shape: Any, alpha: Any) -> Any:
    return tf.random.stateless_gamma(_for_each(alpha, shape), seed, alpha, dtype=alpha.dtype)


def _poisson(seed: Any, shape: Any, rate: Any, dtype: Any = tf.int64) -> Any:
    return tf.random.stateless_poisson(_for_each(rate, shape), seed, rate, dtype)


def _bounding_box(seed: Any, image_size: Any, bounding_boxes: Any, **options: Any) -> Any:
    return tf.image.stateless_sample_distorted_bounding_box(image_size, bounding_boxes, seed, **options)


def _for_each(parameter: Any, shape: Any) -> Any:
    """The full output shape for a stateless op. A stateful op appends the parameter's shape by itself."""
    return tf.concat([tf.cast(shape, tf.int32), tf.shape(parameter)], 0)


_STATELESS: list[tuple[Any, str, Callable]] = [
    (gen_random_ops, "random_uniform", _uniform),
    (gen_random_ops, "random_uniform_int", _uniform_int),
    (gen_random_ops, "random_standard_normal", _normal),
    (gen_random_ops, "truncated_normal", _truncated_normal),
    (gen_random_ops, "random_shuffle", _shuffle),
    (gen_random_ops, "multinomial", _categorical),
    (gen_random_ops, "random_gamma", _gamma),
    (gen_random_ops, "random_poisson_v2", _poisson),
    (gen_image_ops, "sample_distorted_bounding_box_v2", _bounding_box),
]
_LEFT_STATEFUL = [
    (keras.Layer, "_maybe_build"),  # Initial weights are drawn once, outside the step.
    (parallel_for, "_pfor_impl"),  # `tf.vectorized_map` would give every row the same random numbers.
]


@contextlib.contextmanager
def stateless_ops() -> Iterator[None]:
    """Replaces the stateful random ops that this thread creates in the context with stateless ones."""
    draws = _Draws()
    with contextlib.ExitStack() as stack:
        for owner, name, stateless in _STATELESS:
            stack.enter_context(patching.wrapped(owner, name, functools.partial(draws.draw, stateless)))
        for owner, name in _LEFT_STATEFUL:
            stack.enter_context(patching.wrapped(owner, name, draws.suspended))
        stack.enter_context(patching.wrapped(random_seed, "get_seed", draws.note_op_seed))
        stack.enter_context(patching.wrapped(function_context, "make_function_context", draws.trace_key))
        yield


class _Draws:
    def __init__(self) -> None:
        self._is_traced = not tf.executing_eagerly()
        self._suspensions = 0
        self._op_seed: Any = None  # The `seed=` of the op that is being made.
        self._by_op_seed: dict[tuple[tf.Graph, Any], tf.Tensor] = {}

    @property
    def _is_active(self) -> bool:
        return not self._suspensions and not (self._is_traced and tf.executing_eagerly())  # As under tf.init_scope.

    def suspended(self, function: Callable, *arguments: Any, **options: Any) -> Any:
        self._suspensions += 1
        try:
            return function(*arguments, **options)
        finally:
            self._suspensions -= 1

    def note_op_seed(self, get_seed: Callable, op_seed: Any) -> Any:
        self._op_seed = op_seed
        return get_seed(op_seed)

    def trace_key(self, make_key: Callable, *arguments: Any, **options: Any) -> Any:
        """Adds the generator to `tf.function`'s cache key, so that patched and unpatched traces are not shared."""
        key = make_key(*arguments, **options)
        if not self._is_active:
            return key
        return key._replace(context=(key.context, weakref.ref(seed_generator.global_seed_generator())))

    def draw(self, stateless: Callable, stateful: Callable, *arguments: Any, **options: Any) -> Any:
        if not self._is_active:
            return stateful(*arguments, **options)
        op_seed = self._op_seed if options.get("seed") or options.get("seed2") else None
        options = {name: value for name, value in options.items() if name not in ("seed", "seed2", "name")}
        if op_seed is None or tf.executing_eagerly():
            return stateless(_next_seed(), *arguments, **options)
        # In a graph, TensorFlow gives ops with one `seed=` the same numbers, as for an image and its mask.
        key = tf.compat.v1.get_default_graph(), op_seed
        if key not in self._by_op_seed:
            self._by_op_seed[key] = _next_seed()
        return stateless(self._by_op_seed[key], *arguments, **options)


def _next_seed() -> tf.Tensor:
    seed = seed_generator.global_seed_generator().next()
    return tf.cast(seed % tf.int32.max, tf.int32)  # XLA takes no other type.
