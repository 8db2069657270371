"""Every stock optimizer, several optimizers at once, and groups within one."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    Mean,
    Net,
    OneWeight,
    assert_same_run,
    crash,
    curves,
    falling,
    fit,
    regression,
    sgd,
    trainer,
    weights,
)
from pytest import approx

from callbacks import BestModel, Lambda
from trainer import TrainerWarning

WRAPPERS = {"Optimizer", "LossScaleOptimizer", "MultiOptimizer", "OptimizerMap"}
NOT_AS_IN_KERAS = {"ScheduleFreeAdamW"}  # test_averages.py holds it against its formula.
KINDS = {name for name, kind in vars(keras.optimizers).items() if isinstance(kind, type)}
STOCK = sorted(KINDS - WRAPPERS - NOT_AS_IN_KERAS)


def keras_weights(optimizer):
    keras.utils.set_random_seed(0)
    module = Net()
    module.model = module.build()
    module.model.compile(optimizer, "mse")
    module.model.fit(*regression(16), batch_size=8, epochs=2, shuffle=False, verbose=0)
    return weights(module)


@pytest.mark.parametrize("name", STOCK)
def test_stock_optimizers_equal_keras_fit(name):
    expected = keras_weights(getattr(keras.optimizers, name)(0.01))
    for options in ({"compile": "auto"}, {"devices": 2}):
        optimizer = getattr(keras.optimizers, name)(0.01)
        fit(module := Net(regression(16)), optimizer=optimizer, batch_size=8, max_epochs=2, shuffle=False, **options)
        assert weights(module) == approx(expected, abs=1e-5)


def test_what_the_config_leaves_out_is_kept():
    class Doubling(keras.optimizers.SGD):
        def __init__(self, *arguments, gain=1.0, **options):
            super().__init__(*arguments, **options)
            self.gain = gain

        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient * self.gain, variable, learning_rate)

    def make():
        optimizer = Doubling(0.1, gain=2.0, weight_decay=0.5, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=3)
        optimizer.exclude_from_weight_decay(var_names=["kernel"])
        return optimizer

    for given, devices in ((make(), 1), (make, 2)):
        fit(module := Net(regression(16)), optimizer=given, batch_size=8, max_epochs=2, shuffle=False, devices=devices)
        assert weights(module) == approx(keras_weights(make()), abs=1e-5)


class Pair(Mean):
    """a is pulled toward the targets and b toward a. Each loss also pushes on the other's weight."""

    def build(self):
        return {"a": OneWeight(name="a"), "b": OneWeight(1.0, keras.regularizers.L2(1.0), name="b")}

    def loss(self, batch, training):
        a, b = self.model["a"](batch), self.model["b"](batch)
        return {"a": (a - batch) ** 2 + 100 * b, "b": (b - a) ** 2}


@pytest.mark.parametrize("options", [{"compile": "xla"}, {"devices": 2}, {"accumulate": 2, "batch_size": 2}], ids=str)
def test_each_optimizer_trains_its_model_on_its_value_from_one_pass(options):
    seen = []
    callbacks = [BestModel("a", mode="min"), Lambda(on_start=lambda run: seen.extend(run.optimizer))]
    options |= {"optimizer": {"a": "sgd", "b": sgd(0.125)}, "schedule": {"a": 0.5}, "callbacks": callbacks}
    history = fit(module := Pair(np.float32([1, 1, 10])), run_dir="run", **options)
    assert weights(module) == approx([4, 1 - 0.125 * (2 + 2)])
    assert history.history == {
        "a": approx([134]),
        "b": approx([2]),
        "learning_rate/a": [0.5],
        "learning_rate/b": [0.125],
    }
    assert curves("run/train")["gradient_norm/b"] == [(1, approx(4))]
    assert seen == ["a", "b"] and {"best-a.keras", "best-b.keras"} <= set(os.listdir("run"))
    assert trainer().predict(module, [0.0], model="b") == approx([0.5])
    with pytest.raises(ValueError, match="'a', 'b'"):
        trainer().predict(module, [0.0])


def test_several_optimizers_resume():
    options = {"optimizer": {"a": "adam", "b": "rmsprop"}, "schedule": falling, "max_steps": 5, "checkpoint_every": 2}
    crash(Pair([3.0]), 3, run_dir="run", **options)
    history = fit(resumed := Pair([3.0]), run_dir="run", **options)
    assert_same_run(resumed, history, unbroken := Pair([3.0]), fit(unbroken, **options))


def test_keys_must_name_models():
    with pytest.raises(ValueError, match=r"'A', which names no model. Did you mean 'a'"):
        fit(Pair([1.0]), optimizer={"A": "sgd", "b": "sgd"})
    with pytest.warns(TrainerWarning, match=r"No optimizer trains the models \['b'\]"):
        fit(Pair([1.0]), optimizer={"a": "sgd"})


class Grouped(Mean):
    def build(self):
        parts = {name: keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name=name) for name in "ab"}
        return {name: keras.Sequential([keras.Input((1,)), part]) for name, part in parts.items()}

    def loss(self, batch, training):
        return -tf.add_n([model(batch) for model in self.model.values()])


def multi(pattern=".*a/kernel"):
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(sgd(0.5), {pattern: sgd(0.05)}))


@pytest.mark.parametrize("options", [{"compile": "xla"}, {"devices": 2}], ids=str)
def test_a_schedule_keeps_the_ratio_between_groups_across_a_restart(options):
    options |= {"optimizer": multi(), "schedule": falling, "max_steps": 3, "run_dir": "run", "checkpoint_every": 1}
    crash(Grouped([[1.0]]), 2, **options)
    history = fit(module := Grouped([[1.0]]), **options)
    assert (weights(module), history.history["learning_rate"]) == (approx([0.27, 2.7]), approx([1, 0.9, 0.8]))


def test_groups_keep_their_own_rates_without_a_schedule():
    fit(module := Grouped([[1.0]]), optimizer=multi())
    assert weights(module) == approx([0.05, 0.5])
    with pytest.warns(TrainerWarning, match="pattern '.*backbone.*' of the MultiOptimizer matches no weight"):
        fit(Grouped([[1.0]]), optimizer=multi("backbone"))
