"""Checks, once in each process, the private names whose change would give wrong results silently.

A user who upgrades Keras runs none of our tests.
"""

import functools
from collections.abc import Iterator

import keras
import tensorflow as tf

from trainer.backend import internals, optimizer_internals, seeds, sum_internals, tape_internals


@functools.cache
def check() -> None:
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(f"Keras is on its {keras.backend.backend()} backend. Set KERAS_BACKEND=tensorflow.")
    with seeds.preserved(), tf.device("CPU:0"):
        moved = list(_moved())
    if moved:
        raise RuntimeError(
            f"Keras {keras.__version__} on TensorFlow {tf.__version__} has changed {' and '.join(moved)}, so results "
            "could be wrong. Upgrade tf-trainer, or go back to an earlier Keras."
        )


def _moved() -> Iterator[str]:
    if not optimizer_internals.sums_only_where_expected():
        yield "where optimizers sum gradients over replicas"
    if not internals.divides_losses_where_expected():
        yield "where losses are divided by the number of replicas"

    optimizer = keras.optimizers.SGD(name="trial")
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    if not all(hasattr(optimizer, name) for name in optimizer_internals.DECAY_EXCLUSIONS):
        yield "how optimizers keep exclude_from_weight_decay"

    masked = keras.layers.Masking(name="trial")(tf.ones((1, 1, 1)))
    if internals.mask_of(masked) is None:
        yield "how tensors carry masks"

    layer = keras.layers.Identity(activity_regularizer="l1", name="trial")
    with internals.losses_by_thread([layer]):
        layer(tf.ones((1, 1)))
    if internals.added_losses([layer]):
        yield "where layers keep add_loss terms"

    if not tape_internals.hooks_work():
        yield "what a recomputed layer needs for its second pass"
    if not sum_internals.patches_are_reached():
        yield "how sums are traced"

    generator = keras.random.SeedGenerator(0, name="trial")
    internals.global_seed_generator(generator)
    keras.random.uniform([1])
    if not generator.state.numpy()[1]:
        yield "where the global seed generator is kept"
