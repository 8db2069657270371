"""A model's own `train_step` and `test_step`, in the compiled loop."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import fit, sgd, trainer
from keras_scripts import generative
from keras_scripts.twins import X, Y, assert_alike, both, fresh, killed_and_resumed, our_fit, regressor
from pytest import approx

from callbacks import Lambda
from trainer import Module


@pytest.mark.parametrize(
    "script", [generative.gan, pytest.param(generative.vae, marks=pytest.mark.long), generative.distiller]
)
def test_equal_to_fit_and_exact_after_a_kill(script):
    ours, _ = both(script)
    assert_alike(killed_and_resumed(script, 7, checkpoint_every=5), ours, 0)


@pytest.mark.parametrize("mode", ["auto", "eager"])
def test_in_the_other_modes(mode):
    ours, _ = both(generative.distiller, compile=mode)
    assert ours[1].settings["run"]["compile"] == {"auto": "xla"}.get(mode, mode)


class Stepping(keras.Sequential):
    """Keras's own step, which divides the loss among the replicas and lets the optimizer add up the gradients."""

    def train_step(self, data):
        return super().train_step(data)


def stepping(optimizer=None):
    keras.utils.set_random_seed(0)
    model = Stepping([keras.Input((3,)), keras.layers.Dense(1, kernel_regularizer="l2")])
    model.compile(optimizer or sgd(0.1, momentum=0.5), "mse", metrics=["mae"])
    return model


def assert_as_on_one_device(**options):
    alone, split = (Module.from_keras(stepping, (X[:8], Y[:8]), (X[6:], Y[6:])) for _ in range(2))
    expected = fit(alone, batch_size=8, max_epochs=3).history
    found = fit(split, batch_size=8, max_epochs=3, **options).history
    assert found == {name: approx(values, abs=1e-5) for name, values in expected.items()}
    np.testing.assert_allclose(split.model.get_weights()[0], alone.model.get_weights()[0], atol=1e-5)


def test_on_replicas_the_reduction_is_the_models_own():
    assert_as_on_one_device(devices=2)


def test_on_a_tpu(tpu):
    assert_as_on_one_device(strategy=tpu.strategy(), accelerator="auto")


class Climb(keras.Model):
    """Each weight ends as the sum of the rates that its optimizer applied."""

    def __init__(self):
        super().__init__()
        self.steady, self.falling = (self.add_weight(shape=(), initializer="zeros") for _ in range(2))
        self.optimizers = {"steady": sgd(0.5), "falling": sgd(keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5))}
        self.compile()

    def train_step(self, data):
        for name, optimizer in self.optimizers.items():
            optimizer.apply([tf.constant(-1.0)], [getattr(self, name)])
        return {"learning_rate": 7.0}


def test_the_rates_that_are_applied_are_the_ones_logged():
    halve = Lambda(on_epoch_end=lambda run: setattr(run, "rate_scale", run.rate_scale / 2))
    history = fit(module := Module.from_keras(Climb, X), max_epochs=3, callbacks=[halve]).history
    expected = {"steady": [0.5, 0.25, 0.125], "falling": [1, 0.25, 0.0625]}
    for name, rates in expected.items():
        assert history[f"learning_rate/optimizers_{name}"] == rates
        assert float(getattr(module.model, name)) == sum(rates)
    assert history["model/learning_rate"] == [7, 7, 7]
    assert float(module.model.optimizers["steady"].learning_rate) == 0.5


def test_a_schedule_and_the_other_verbs():
    module = Module.from_keras(stepping, (X, Y), (X, Y))
    ours = trainer(max_epochs=2, schedule=lambda step: 0.1 * (step == 0))
    history = ours.fit(module).history
    assert history["learning_rate"] == [0.1, 0]
    later = trainer(run_dir=module.model.history.run_dir)
    assert later.evaluate(Module.from_keras(stepping, (X, Y), (X, Y)))["loss"] == history["val_loss"][-1]
    assert trainer().check(Module.from_keras(stepping, (X, Y))).ok
    with pytest.raises(ValueError, match="own train_step"):
        trainer().find_learning_rate(Module.from_keras(stepping, (X, Y)))


def test_a_step_that_sets_its_own_rate_keeps_it():
    class Halving(Stepping):
        def train_step(self, data):
            self.optimizer.learning_rate.assign(self.optimizer.learning_rate / 2)
            return super().train_step(data)

    def script(fit):
        model = Halving(regressor().layers)
        model.compile(sgd(0.4), "mse")
        return model, fit(model, X, Y, 5, epochs=2)

    ours, _ = both(script)
    assert float(ours[0].optimizer.learning_rate) == approx(0.4 / 2**6)


def test_a_test_step_alone():
    class Testing(keras.Sequential):
        def test_step(self, data):
            return {"rows": tf.shape(data[0])[0]}

    def script(fit):
        model = Testing(regressor().layers)
        model.compile("sgd", "mse")
        return model, fit(model, X, Y, 5, epochs=2, validation_data=(X, Y))

    assert both(script)[0][1].history["val_rows"] == [4, 4]


def test_terminate_on_nan_leaves_the_last_good_checkpoint():
    def script(fit):
        model = stepping(sgd(1e20))
        return fit(model, X, Y, 5, epochs=9, callbacks=[keras.callbacks.TerminateOnNaN()], run_dir="run")

    history = fresh(script, functools.partial(our_fit, checkpoint_every="1 epoch"))
    assert len(history.epoch) < 9 and not np.isfinite(history.history["loss"][-1])


@pytest.mark.parametrize(
    "option", [{"accumulate": 2}, {"clip_norm": 1.0}, {"max_bad_steps": 1}, {"optimizer": "sgd"}], ids=str
)
def test_what_needs_the_trainers_own_step_is_refused(option):
    with pytest.raises(ValueError, match=rf"{next(iter(option))}.*own train_step.*update="):
        fit(Module.from_keras(stepping, (X, Y)), **option)
