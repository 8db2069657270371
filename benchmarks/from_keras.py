"""`fit_keras`: what Keras's callbacks cost, and a model's own `train_step` against `model.fit` at its best."""

import itertools
import os
import statistics
import tempfile
import time

import attrs
import keras
import numpy as np
import tensorflow as tf
from ours import Classifier, Training
from timing import header, ratio, row
from works import WORKS

from trainer import fit_keras

ROUNDS, BATCH = 61, 64
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(1500 * BATCH, 64)).astype("float32"), RANDOM.integers(0, 10, 1500 * BATCH)


def mlp(inputs, outputs):
    return keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(outputs)])


def classifier():
    model = mlp(64, 10)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model


def epoch_hooks():
    rate = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.99)
    return [keras.callbacks.EarlyStopping("loss", patience=2 * ROUNDS, restore_best_weights=True), rate]


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator, self.critic, self.seeds = mlp(16, 64), mlp(64, 1), keras.random.SeedGenerator(0)
        self.critic_optimizer, self.gap = keras.optimizers.Adam(1e-4), keras.metrics.Mean(name="gap")

    def train_step(self, real):
        with tf.GradientTape(persistent=True) as tape:
            scores = self.critic(self.generator(keras.random.normal((tf.shape(real)[0], 16), seed=self.seeds)))
            gap = tf.reduce_mean(tf.nn.softplus(scores) + tf.nn.softplus(-self.critic(real)))
            fooling = tf.reduce_mean(tf.nn.softplus(-scores))
        for optimizer, loss, part in (
            (self.critic_optimizer, gap, self.critic),
            (self.optimizer, fooling, self.generator),
        ):
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        self.gap.update_state(gap)
        return {"gap": self.gap.result()}


def seconds_an_epoch(fit, model, x, y=None, callbacks=()):
    """The first epoch, which compiles, is left out."""
    ends = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: ends.append(time.perf_counter()))
    fit(model, x, y, batch_size=BATCH, epochs=3, verbose=0, callbacks=[*callbacks, clock])
    return statistics.median(np.diff(ends))


def gan(**options):
    model = GAN()
    model.compile(keras.optimizers.Adam(1e-4), **options)
    return model


def main(scratch):
    header("Keras's callbacks", "time, over that without (quartiles)")
    work = attrs.evolve(WORKS["mlp"], steps=1500)
    hooked, plain = (
        Training(Classifier(work), f"{scratch}/a", epoch_hooks()),
        Training(Classifier(work), f"{scratch}/b"),
    )
    row("`EarlyStopping` and `LearningRateScheduler`, on epochs of 1,500 small steps", ratio(hooked, plain, ROUNDS))

    header("`fit_keras`", "speed, over that of `fit` at its best")
    settings = itertools.product([False, True], [1, 100])
    best = min(seconds_an_epoch(keras.Model.fit, gan(jit_compile=xla, steps_per_execution=n), X) for xla, n in settings)
    row("A GAN with its own `train_step`", f"{best / seconds_an_epoch(fit_keras, gan(), X):.2f}")
    each_batch = [keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)]
    theirs, ours = (
        seconds_an_epoch(fit, classifier(), X[: 300 * BATCH], Y[: 300 * BATCH], each_batch)
        for fit in (keras.Model.fit, fit_keras)
    )
    row("A small classifier with a hook after each batch", f"{theirs / ours:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
    os._exit(0)  # Without freeing Keras's iterators, which takes long.
