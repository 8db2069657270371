"""Quicker ops for the same arithmetic, where Keras, TensorFlow or XLA picks slow ones on a CPU.

Each gives what the plain ops give, up to rounding. docs/performance.md has what each gains.
"""

import contextlib
from collections.abc import Iterator, Sequence

import keras

from trainer.traced.shortcuts.batch_norm import fused_batch_norms
from trainer.traced.shortcuts.cross_entropy import lean_cross_entropy
from trainer.traced.shortcuts.products import weight_gradient
from trainer.traced.shortcuts.recurrent import recurrent_weights_read_once

__all__ = ["taken", "weight_gradient"]


@contextlib.contextmanager
def taken(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """For the forward passes that are traced inside it."""
    with fused_batch_norms(layers), recurrent_weights_read_once(layers), lean_cross_entropy():
        yield
