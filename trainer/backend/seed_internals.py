"""Access to TensorFlow's and Keras's global RNG state. No public API can undo `set_random_seed`."""

import contextlib
import random
from typing import Any, NamedTuple

from keras.src.utils import rng_utils
from tensorflow.python.eager import context

from trainer.backend import internals


class TensorFlowSeed(NamedTuple):
    seed: int | None
    op_seeds: random.Random | None
    """Each eager random op draws its own seed from this. `tf.random.set_seed` makes a new one."""


def tensorflow_seed() -> TensorFlowSeed:
    runtime = context.context()
    return TensorFlowSeed(runtime._seed, getattr(runtime, "_rng", None))


def set_tensorflow_seed(state: TensorFlowSeed) -> None:
    """Restores the seed state. Unlike `tf.random.set_seed`, it keeps the kernel cache, which is slow to refill."""
    runtime = context.context()
    runtime._seed, runtime._rng = state


def keras_generator() -> Any:
    """The generator behind `keras.random.*(seed=None)` on this thread, or None before the first draw."""
    return internals.keras_global("global_seed_generator")


def keras_seed_kept() -> contextlib.AbstractContextManager:
    """Restores this thread's Keras seed and generator on leaving."""
    names = (rng_utils.GLOBAL_RANDOM_SEED, "global_seed_generator")
    return internals.keras_globals({name: internals.keras_global(name) for name in names})
