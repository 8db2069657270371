"""Losses that `fit` takes, and that a Module of one's own is refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import sgd
from keras_scripts.twins import X, Y, assert_alike, both, fresh, keras_fit, killed_and_resumed, our_fit

from trainer.backend import devices


def line(loss, optimizer="sgd", kind=keras.Sequential):
    model = kind([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(optimizer, loss)
    return model


def test_a_loss_that_reads_the_count_of_its_optimizer():
    def script(fit):
        optimizer = sgd(0.01)
        model = line(lambda y, output: (y - output) ** 2 * tf.cast(optimizer.iterations, tf.float32), optimizer)
        return model, fit(model, X, Y, 7, epochs=2)

    ours, _ = both(script)
    assert_alike(killed_and_resumed(script, 3, checkpoint_every=2), ours, 0)


def test_a_second_model_in_the_loss_is_not_trained():
    def script(fit):
        features = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)])
        model = line(lambda y, output: (features(y) - features(output)) ** 2)
        return model, fit(model, X, Y, 7)

    with pytest.warns(UserWarning, match="never be trained"):
        both(script)


def sgd_at(rate):
    """A config, so that the optimizer is made in the model's scope."""
    return {"class_name": "SGD", "config": {"learning_rate": rate}}


def on_replicas(*arguments):
    def script(fit):
        with devices.find("cpu", 2, None).strategy.scope():
            model = line(*arguments)
        return model, fit(model, X[:8], abs(Y[:8]), 8)

    return script


def test_each_replica_has_its_own_dice():
    """`fit` adds the two up, where we take their mean."""
    with pytest.warns(UserWarning, match="not a mean over the rows"):
        ours, _ = fresh(on_replicas("dice", sgd_at(0.2)), our_fit)
    theirs, _ = fresh(on_replicas("dice", sgd_at(0.1)), keras_fit)
    np.testing.assert_allclose(ours.get_weights()[0], theirs.get_weights()[0], atol=1e-6)


def test_a_step_that_averages_over_the_global_batch():
    class Averaging(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                error = tf.nn.compute_average_loss((self(data[0]) - data[1])[:, 0] ** 2, global_batch_size=8)
            self.optimizer.apply(tape.gradient(error, self.trainable_weights), self.trainable_weights)
            return {"error": error}

    both(on_replicas(None, "sgd", Averaging))
