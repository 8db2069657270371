"""The stateless twin of each random op, and the other bits of graph that `stateless.py` puts into a function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.backend import data_internals

_ops = tf.raw_ops
_PHILOX = 1


class Seed(NamedTuple):
    key: tf.Tensor
    salt: int

    def pair(self) -> tf.Tensor:
        return tf.stack([self.key, self.salt])

    def philox(self) -> dict[str, Any]:
        """Arguments for the V2 ops, which take the Philox key and counter directly and so save an op per draw."""
        key = tf.bitcast(tf.reshape(self.key, [1]), tf.uint64)
        return {"key": key, "counter": tf.constant([0, self.salt], tf.uint64), "alg": _PHILOX}


def _of_shape(op: Callable) -> Callable:
    return lambda seed, attrs, shape: op(shape=shape, dtype=attrs["dtype"].type, **seed.philox())


def _with_shape_of(shape: tf.Tensor, parameter: tf.Tensor) -> tf.Tensor:
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)


def _bounding_box(seed: Seed, attrs: Any, size: tf.Tensor, boxes: tf.Tensor, covered: tf.Tensor) -> Any:
    return _ops.StatelessSampleDistortedBoundingBox(
        image_size=size,
        bounding_boxes=boxes,
        min_object_covered=covered,
        seed=seed.pair(),
        aspect_ratio_range=list(attrs["aspect_ratio_range"].list.f),
        area_range=list(attrs["area_range"].list.f),
        max_attempts=attrs["max_attempts"].i,
        use_image_if_no_bounding_boxes=attrs["use_image_if_no_bounding_boxes"].b,
    )


def _generator_state(seed: tf.Tensor, size: int, dtype: Any, limit: int) -> tf.Tensor:
    low, high = tf.constant(0, dtype), tf.constant(limit, dtype)
    return _ops.StatelessRandomUniformInt(shape=[size], seed=seed, minval=low, maxval=high)


TWINS: dict[str, Callable[..., Any]] = {
    "RandomUniform": _of_shape(_ops.StatelessRandomUniformV2),
    "RandomStandardNormal": _of_shape(_ops.StatelessRandomNormalV2),
    "TruncatedNormal": _of_shape(_ops.StatelessTruncatedNormalV2),
    "RandomUniformInt": lambda seed, attrs, shape, low, high: _ops.StatelessRandomUniformIntV2(
        shape=shape, minval=low, maxval=high, **seed.philox()
    ),
    "Multinomial": lambda seed, attrs, logits, count: _ops.StatelessMultinomial(
        logits=logits, num_samples=count, seed=seed.pair(), output_dtype=attrs["output_dtype"].type
    ),
    "RandomGamma": lambda seed, attrs, shape, alpha: _ops.StatelessRandomGammaV2(
        shape=_with_shape_of(shape, alpha), seed=seed.pair(), alpha=alpha
    ),
    "RandomPoissonV2": lambda seed, attrs, shape, rate: _ops.StatelessRandomPoisson(
        shape=_with_shape_of(shape, rate), seed=seed.pair(), lam=rate, dtype=attrs["dtype"].type
    ),
    "RandomShuffle": lambda seed, attrs, value: tf.random.experimental.stateless_shuffle(
        value, seed.pair(), alg="philox"
    ),
    "SampleDistortedBoundingBoxV2": _bounding_box,
    # These two only where they read a Keras `SeedGenerator` or a `tf.random.Generator`.
    "ReadVariableOp": lambda seed, attrs: _generator_state(seed.pair(), 2, tf.as_dtype(attrs["dtype"].type), 2**30),
    "RngReadAndSkip": lambda seed, attrs, algorithm, delta: _generator_state(seed.pair(), 3, tf.int64, 2**62),
}
"""Each takes the seed, and then the op's attributes and inputs."""

SHUFFLE_FLAGS = {
    "ShuffleDatasetV3": "reshuffle_each_iteration",
    "RandomDatasetV2": "rerandomize_each_iteration",
    "RandomDataset": None,
}
"""The datasets that take seeds, each with the attribute that asks for other numbers on each pass."""


def shuffle_seed(salt: int, is_fixed: bool, key: tf.Tensor, seed: tf.Tensor, seed2: tf.Tensor) -> tf.Tensor:
    """The `seed` for a shuffle made inside a stage's function. A seeded shuffle with a fixed order keeps its own."""
    return tf.where((seed == 0) & (seed2 == 0), key + (salt << 40), seed if is_fixed else seed + key)


def seeds_of_pass(seed: int, seed2: int, number: tf.Tensor) -> tf.Tensor:
    """The two seeds that a shuffle draws for pass `number`: consecutive Philox words, four per counter value."""
    key, counter = tf.constant([seed], tf.int64), tf.stack([number // 2, seed2])
    words = _ops.StatelessRandomUniformFullIntV2(
        shape=[2, 2],
        key=tf.bitcast(key, tf.uint64),
        counter=tf.bitcast(counter, tf.uint64),
        alg=_PHILOX,
        dtype=tf.uint32,
    )
    return tf.cast(words, tf.int64)[number % 2]


def loop_key(key: tf.Tensor, iteration: tf.Tensor) -> tf.Tensor:
    return first_key(key, tf.cast(iteration, tf.int64))


def first_key(seed: Any, number: tf.Tensor) -> tf.Tensor:
    """A pseudorandom first key, so that ranges of keys for different seeds and numbers are unlikely to overlap."""
    return _generator_state(tf.stack([seed, number]), 1, tf.int64, 2**61)[0]


def keyed_elements(key: tf.Tensor, dataset: tf.Tensor, types: list[tf.DType]) -> tf.Tensor:
    """Zips a dataset made inside a function with a key per element. Each repetition gets fresh keys."""
    keys = _ops.RandomDatasetV2(
        seed=key,
        seed2=1,
        seed_generator=_ops.DummySeedGenerator(),
        rerandomize_each_iteration=True,
        **data_internals.flat_structure(tf.TensorSpec([], tf.int64)),
    )
    specs = tuple(tf.TensorSpec(None, dtype) for dtype in [*types, tf.int64])
    return _ops.ZipDataset(input_datasets=[dataset, keys], **data_internals.flat_structure(specs))
