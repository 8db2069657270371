"""What it costs that `tf.data` pipelines resume exactly: seeding their augmentation, and finding a mix's place."""

import functools
import shutil
import tempfile
import warnings

import keras
import numpy as np
import tensorflow as tf
from timing import header, ratio, row

from trainer import Module, Trainer, TrainerWarning
from trainer.data import tf_data
from trainer.data.source import START
from trainer.data.tf_data import iterators

Dataset = tf.data.Dataset
ROUNDS = 5
POSITION = 400


def with_image_ops(image):
    image = tf.image.random_crop(tf.pad(image, [[4, 4], [4, 4], [0, 0]]), image.shape)
    return tf.image.random_brightness(tf.image.random_flip_left_right(image), 0.2)


def augmented():
    def images(count, side):
        return Dataset.from_tensor_slices(np.random.rand(count, side, side, 3).astype("float32")).shuffle(count)

    parallel = {"num_parallel_calls": tf.data.AUTOTUNE}
    layers = keras.Sequential([keras.Input((32, 32, 3)), keras.layers.RandomFlip(), keras.layers.RandomRotation(0.1)])
    yield "`tf.image` on each image of 32 pixels", images(4096, 32).repeat(8).map(with_image_ops, **parallel).batch(64)
    yield "The same at 160 pixels", images(256, 160).repeat(8).map(with_image_ops, **parallel).batch(64)
    batches = images(4096, 32).repeat(4).batch(64)
    yield "Keras's layers on each batch", batches.map(lambda x: layers(x, training=True), **parallel)


def read(batches, argument):
    for _ in batches(argument):
        pass


class Mixed(Module):
    def build(self):
        return keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])

    def loss(self, batch, training):
        return self.model(batch) ** 2

    def data(self, split):
        if split != "train":
            return None
        rows = Dataset.range(10**9).map(lambda x: tf.fill([8], tf.sin(tf.cast(x, tf.float32))))
        sources = [source.shuffle(1000).repeat() for source in (rows, rows.map(tf.negative))]
        return Dataset.sample_from_datasets(sources, [0.7, 0.3]).batch(32)


def fit(folder, steps):
    options = {"progress": False, "log_every": None, "validate_every": 10**6, "compile": "graph", "seed": 0}
    Trainer(run_dir=folder, max_steps=steps, **options).fit(Mixed())


def resume(folder, steps):
    with tempfile.TemporaryDirectory() as scratch:
        fit(shutil.copytree(folder, f"{scratch}/run"), steps + 1)


def main(scratch):
    header("Augmentation", "time of a pass with its seeds, over that without (quartiles)")
    for title, dataset in augmented():
        source = tf_data.open_pipeline(dataset, "data", 0, training=True, float64=False)
        seeded = functools.partial(read, source.read, START)
        plain = functools.partial(read, iterators.one_pass, dataset.prefetch(tf.data.AUTOTUNE))
        seeded()  # The first pass makes the copy.
        plain()
        row(title, ratio(seeded, plain, ROUNDS))

    header("Resuming", "time at ten times the position (quartiles)")
    resumes = []
    for steps in (10 * POSITION, POSITION):
        fit(f"{scratch}/{steps}", steps)
        resumes.append(functools.partial(resume, f"{scratch}/{steps}", steps))
    row(f"A mix of two shuffled sources, at step {10 * POSITION:,} and at {POSITION}", ratio(*resumes, ROUNDS))


if __name__ == "__main__":
    warnings.simplefilter("error", TrainerWarning)
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
