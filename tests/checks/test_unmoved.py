"""Trainable weights that never moved are told of, and weights that rest for an ordinary reason are not."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, Net, Rate, crash, fit, sgd
from keras import layers

from callbacks import Lambda
from trainer import TrainerWarning

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")
EAGER = {"compile": "eager", "max_steps": 8}


def behind(gate):
    return Net(middle=lambda: [layers.Lambda(gate, output_shape=(5,))])


def argmax(x):
    return tf.one_hot(tf.argmax(x, 1), 5)


def far_from_zero(rows=1):
    module = Rate(rows)
    module.model_options = {"start": 1e4}  # Where float32 has steps of 0.001.
    return module


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (behind(argmax), {"devices": 2, "accumulate": 2, "compile": "graph"}),
        (behind(lambda x: tf.nn.relu(x - 2)), {}),
        (Net(middle=lambda: [layers.Dense(5, kernel_initializer="ones")]), {"optimizer": sgd(1e-14)}),
        (far_from_zero(), {"optimizer": sgd(1e-4)}),
    ],
    ids=["argmax", "dead relu", "only biases move", "rounded away"],
)
def test_each_cause_is_told_once(module, options):
    with pytest.warns(TrainerWarning, match=r"never moved in 8 steps: \S*(kernel|variable)") as told:
        fit(module, **EAGER | options)
    assert [each.category for each in told].count(TrainerWarning) == 1


def test_a_long_run_is_told_before_its_end():
    with pytest.raises(TrainerWarning, match=r"never moved in 1000 steps"):
        fit(far_from_zero(500), optimizer=sgd(1e-4), batch_size=1, max_epochs=9)


def test_steps_count_across_a_resume_and_what_moved_before_it_is_not_told():
    crash(behind(argmax), 6, run_dir="stuck", checkpoint_every=5, **EAGER)
    with pytest.warns(TrainerWarning, match="never moved in 8 steps"):
        fit(behind(argmax), run_dir="stuck", checkpoint_every=5, **EAGER)

    options = EAGER | {"max_steps": 12, "schedule": lambda step: 1.0 if step < 2 else 1e-9, "checkpoint_every": 2}
    crash(far_from_zero(), 3, run_dir="settled", optimizer=sgd(), **options)
    fit(module := far_from_zero(), run_dir="settled", optimizer=sgd(), **options)
    assert module.w == 10002


def test_a_thawed_layer_is_watched_from_then_on():
    class Frozen(Net):
        def build(self):
            model = super().build()
            model.layers[0].trainable = False
            return model

    def run(steps):
        thaw = Lambda(on_step=lambda run: setattr(run.module.model.layers[0], "trainable", True), every=8)
        module = Frozen(middle=lambda: [layers.Lambda(argmax, output_shape=(5,))])
        fit(module, callbacks=[thaw], **EAGER | {"max_steps": steps})

    run(10)
    with pytest.warns(TrainerWarning, match="never moved in 8 steps"):
        run(16)


class Ordinary(Mean):
    """Unused rows of a table, a key's bias, a recurrence over one time step, and a head that starts at zero."""

    def build(self):
        x = layers.Embedding(9, 2)(ids := keras.Input((1,), dtype="int32"))
        x = layers.LSTM(2, unroll=True)(layers.MultiHeadAttention(1, 2)(x, x))
        return keras.Model(ids, layers.Dense(1, kernel_initializer="zeros")(x))

    def loss(self, batch, training):
        return (self.model(batch) - 1) ** 2


class Pair(Net):
    def build(self):
        return {"a": super().build(), "b": super().build()}

    def loss(self, batch, training):
        return {key: model(batch[0]) ** 2 for key, model in self.model.items()}


def kernels_at_rate_zero():
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(sgd(0.1), {".*kernel": sgd(0.0)}))


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (Ordinary(np.array([[1], [2]])), {"compile": "graph"}),
        (Net(), {"optimizer": sgd(0.0)}),
        (Net(), {"optimizer": kernels_at_rate_zero}),
        (far_from_zero(), {"optimizer": sgd(), "schedule": lambda step: 1e-6 * step}),
        (Mean([0.0]), {}),
        (Pair(), {"optimizer": {"a": sgd(0.1), "b": sgd(0.1)}, "update": ["a"] * 9 + ["b"]}),
        (behind(argmax), {"max_steps": 2}),
    ],
    ids=["resting parts", "rate 0", "group at rate 0", "warm-up", "at the optimum", "turns", "very short"],
)
def test_ordinary_runs_are_not(module, options):
    options = EAGER | options
    if options.get("optimizer") is kernels_at_rate_zero:
        options["optimizer"] = kernels_at_rate_zero()
    assert fit(module, **options).steps[-1] == options["max_steps"]
