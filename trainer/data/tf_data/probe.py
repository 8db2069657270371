"""Checks, once per process, the private names of `tf.data` whose change would silently give wrong results.

A user who upgrades TensorFlow runs none of our tests.
"""

import functools
from collections.abc import Iterator

import keras
import tensorflow as tf

from trainer.backend import data_internals, seeds
from trainer.backend.variables import raw
from trainer.data.tf_data import stages


@functools.cache
def check() -> None:
    with seeds.preserved():
        moved = list(_moved())
    if moved:
        raise RuntimeError(
            f"TensorFlow {tf.__version__} has changed how tf.data keeps {' and '.join(moved)}, so a pipeline could "
            "resume at the wrong place. Upgrade tf-trainer, or go back to an earlier TensorFlow."
        )


def _moved() -> Iterator[str]:
    files = tf.data.Dataset.from_tensor_slices(["a"])
    shuffled = files.shuffle(2, seed=7)
    if not (stages.has_seeds(shuffled) and stages.reshuffles(shuffled) and stages.setting(shuffled, "seed2") == 7):
        yield "a shuffle's seeds"
    if not stages.reshuffles(tf.data.Dataset.random(7, rerandomize_each_iteration=True)):
        yield "Dataset.random's seeds"
    lines = tf.data.TextLineDataset(shuffled)
    if stages.changing_shuffles(lines) != [shuffled] or len(stages.slices(lines)) != 1:
        yield "the inputs of a stage"
    if not any("TextLineDataset" in stages.ops(stage) for stage in stages.walk(lines)):
        yield "the function of a stage"
    batches = files.batch(3, num_parallel_calls=1, deterministic=False)
    arguments = data_internals.stage_arguments(batches) or {}
    if stages.batch_size(batches) != 3 or arguments.get("deterministic") is not False:
        yield "the arguments of a stage"
    if stages.cache_file(files.cache()) != "" or not stages.is_a(files.repeat(), "_Repeat"):
        yield "caches and repeats"
    generators = raw(keras.random.SeedGenerator(0, name="trial").state), tf.random.Generator.from_seed(0).state
    if not all(map(stages.is_seed_state, generators)):
        yield "the state of a seed generator"
