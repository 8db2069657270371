"""Models with a `train_step` of their own."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

POINTS = np.random.default_rng(0).normal(size=(14, 3)).astype("float32")
CLASSES = POINTS.argmax(1)


def mlp(inputs, outputs, *middle):
    return keras.Sequential([keras.Input((inputs,)), layers.Dense(4, "tanh"), *middle, layers.Dense(outputs)])


class GAN(keras.Model):
    def __init__(self, critic_steps=1):
        super().__init__()
        self.generator, self.critic = mlp(2, 3, layers.BatchNormalization()), mlp(3, 1, layers.Dropout(0.2))
        self.seeds, self.critic_steps = keras.random.SeedGenerator(1), critic_steps
        self.d_loss, self.g_loss = keras.metrics.Mean(name="d_loss"), keras.metrics.Mean(name="g_loss")

    def compile(self, d_optimizer, g_optimizer, **options):
        super().compile(**options)
        self.d_optimizer, self.g_optimizer = d_optimizer, g_optimizer

    @property
    def metrics(self):
        return [self.d_loss, self.g_loss]

    def scores_of_fakes(self, count):
        fakes = self.generator(keras.random.normal((count, 2), seed=self.seeds), training=True)
        return self.critic(fakes, training=True)

    def train_step(self, real):
        count = ops.shape(real)[0]
        for _ in range(self.critic_steps):
            with tf.GradientTape() as tape:
                d_loss = ops.mean(ops.softplus(self.scores_of_fakes(count)) + ops.softplus(-self.critic(real)))
            weights = self.critic.trainable_weights
            self.d_optimizer.apply_gradients(zip(tape.gradient(d_loss, weights), weights, strict=True))
        with tf.GradientTape() as tape:
            g_loss = ops.mean(ops.softplus(-self.scores_of_fakes(count)))
        weights = self.generator.trainable_weights
        self.g_optimizer.apply(tape.gradient(g_loss, weights), weights)
        self.d_loss.update_state(d_loss)
        self.g_loss.update_state(g_loss)
        return {"d_loss": self.d_loss.result(), "g_loss": self.g_loss.result()}


def gan(fit):
    class Slower(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.g_optimizer.learning_rate.assign(self.model.g_optimizer.learning_rate * 0.5)

    model = GAN(critic_steps=2)
    decaying = keras.optimizers.schedules.ExponentialDecay(0.1, 4, 0.5)
    model.compile(keras.optimizers.SGD(decaying, momentum=0.5), keras.optimizers.RMSprop(0.01, epsilon=1e-3))
    return model, fit(model, POINTS, batch_size=5, epochs=3, callbacks=[Slower()])


class VAE(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.seeds = mlp(3, 4), mlp(2, 3), keras.random.SeedGenerator(1)
        self.total, self.divergence = keras.metrics.Mean(name="total"), keras.metrics.Mean(name="divergence")

    def train_step(self, data):
        with tf.GradientTape() as tape:
            mean, log_variance = ops.split(self.encoder(data), 2, axis=1)
            code = mean + ops.exp(log_variance / 2) * keras.random.normal(ops.shape(mean), seed=self.seeds)
            divergence = -0.5 * ops.mean(1 + log_variance - mean**2 - ops.exp(log_variance))
            total = ops.mean((self.decoder(code) - data) ** 2) + divergence
        self.optimizer.apply(tape.gradient(total, self.trainable_weights), self.trainable_weights)
        self.total.update_state(total)
        self.divergence.update_state(divergence)
        return {"loss": self.total.result(), "kl": self.divergence.result()}


def vae(fit):
    model = VAE()
    model.compile(keras.optimizers.Adam(0.01))
    return model, fit(model, POINTS, batch_size=5, epochs=3)


class Distiller(keras.Model):
    def __init__(self):
        super().__init__()
        self.teacher, self.student = mlp(3, 3), mlp(3, 3)
        self.teacher.trainable = False

    def train_step(self, data):
        x, y = data
        targets = ops.softmax(self.teacher(x))
        with tf.GradientTape() as tape:
            logits = self.student(x, training=True)
            soft = keras.losses.KLDivergence()(targets, ops.softmax(logits))
            loss = self.compute_loss(y=y, y_pred=logits) + soft
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return self.compute_metrics(x, y, logits) | {"loss": loss, "soft": soft}

    def test_step(self, data):
        x, y = data
        return {"accuracy": self.compute_metrics(x, y, self.student(x))["accuracy"]}


def distiller(fit):
    model = Distiller()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.3, momentum=0.5), loss, metrics=["accuracy"])
    return model, fit(model, POINTS, CLASSES, batch_size=6, epochs=3, validation_data=(POINTS[:8], CLASSES[:8]))


class Diffusion(keras.Model):
    """It keeps an average of its network, with which it is validated."""

    def __init__(self):
        super().__init__()
        self.network, self.seeds = mlp(3, 3), keras.random.SeedGenerator(1)
        self.average = keras.models.clone_model(self.network)
        self.tracker = keras.metrics.Mean(name="noise_loss")

    @property
    def metrics(self):
        return [self.tracker]

    def train_step(self, data):
        noise = keras.random.normal(ops.shape(data), seed=self.seeds)
        with tf.GradientTape() as tape:
            loss = self.loss(noise, self.network(data + noise))
        self.optimizer.apply(tape.gradient(loss, self.network.trainable_weights), self.network.trainable_weights)
        for weight, average in zip(self.network.weights, self.average.weights, strict=True):
            average.assign(0.9 * average + 0.1 * weight)
        self.tracker.update_state(loss)
        return {metric.name: metric.result() for metric in self.metrics}

    def test_step(self, data):
        self.tracker.update_state(self.loss(ops.zeros_like(data), self.average(data)))
        return {metric.name: metric.result() for metric in self.metrics}


def diffusion(fit):
    model = Diffusion()
    model.compile(keras.optimizers.AdamW(0.01), keras.losses.mean_absolute_error)
    dataset = tf.data.Dataset.from_tensor_slices(POINTS).batch(4, drop_remainder=True)
    return model, fit(model, dataset, epochs=2, validation_data=dataset)
