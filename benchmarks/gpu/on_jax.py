"""Keras's `fit` on JAX as a contender."""

import sys

import attrs
import jax
import keras
import keras_fit
from timing import Stopwatch, peak_megabytes

from gpu.contender import wait_for_turn
from gpu.works import OPTIMIZERS


def peak_since_start():
    """JAX cannot reset it."""
    return jax.devices()[0].memory_stats()["peak_bytes_in_use"]


if __name__ == "__main__":
    work, tiny, options = wait_for_turn()
    if not tiny and jax.default_backend() != "gpu":
        sys.exit("JAX sees no GPU. Install its CUDA build in the peers' environment.")
    Stopwatch.peak = staticmethod((lambda: peak_megabytes() * 2**20) if tiny else peak_since_start)
    keras.config.set_dtype_policy(work.precision)
    keras_fit.contend(attrs.evolve(work, optimizer=OPTIMIZERS[work.optimizer]()), **options)
