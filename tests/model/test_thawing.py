"""What follows a weight when a hook freezes or thaws it: its count, its slots and its average."""

import keras
import numpy as np
import pytest
from helpers import Mean, OneWeight, fit, sgd, trainer, weights
from pytest import approx

from callbacks import Lambda

optimizers = keras.optimizers
START = np.float32([[1.0, -2.0], [0.5, 3.0]])


class Bowls(Mean):
    """Two kernels of one shape, each pulled toward 0 by itself. The first starts frozen."""

    def __init__(self):
        super().__init__([0.0, 0.0])

    def build(self):
        start = keras.initializers.Constant(START)
        layers = [keras.layers.Dense(2, use_bias=False, kernel_initializer=start, name=name) for name in "ab"]
        layers[0].trainable = False
        return keras.Sequential([keras.Input((2,)), *layers])

    def loss(self, batch, training):
        return sum(keras.ops.sum(layer.kernel**2) for layer in self.model.layers) + 0 * batch


def at_steps(*steps):
    """Flips the first layer's `trainable` after those steps."""

    def flip(run):
        if run.step in steps:
            run.module.model.layers[0].trainable = not run.module.model.layers[0].trainable

    return Lambda(on_step=flip)


def alone(optimizer, steps, start=START):
    kernel = keras.Variable(start, name="kernel")
    for _ in range(steps):
        optimizer.apply([2 * kernel], [kernel])
    return kernel.numpy().ravel()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {}) for name in ("Adamax", "Adafactor", "Lamb", "Muon")],
        ("Adam", {"compile": "eager", "accumulate": 2, "batch_size": 1}),
        ("Nadam", {"compile": "xla"}),
        ("Nadam", {"devices": 2, "shard_optimizer": True}),
    ],
    ids=str,
)
def test_a_thawed_weight_moves_as_under_a_new_optimizer_also_across_a_resume(name, options):
    kind = getattr(optimizers, name)
    options = {"optimizer": kind(0.1), "callbacks": [at_steps(4)], "run_dir": "run", **options}
    fit(Bowls(), max_steps=6, **options)
    fit(module := Bowls(), max_steps=8, **options)
    assert weights(module) == approx([*alone(kind(0.1), 4), *alone(kind(0.1), 8)], abs=1e-5)


def test_a_weight_that_is_thawed_twice_starts_afresh_twice(tpu):
    target = {"strategy": tpu.strategy(), "accelerator": "auto"}
    fit(module := Bowls(), optimizer=optimizers.Adam(0.1), callbacks=[at_steps(1, 3, 4)], max_steps=6, **target)
    first = alone(optimizers.Adam(0.1), 2).reshape(2, 2)
    assert weights(module) == approx([*alone(optimizers.Adam(0.1), 2, first), *alone(optimizers.Adam(0.1), 6)], 1e-5)


def test_a_thawed_group_of_a_multi_optimizer_has_its_own_count():
    multi = optimizers.MultiOptimizer(
        optimizers.OptimizerMap(optimizers.Adam(0.1), {".*a/kernel": optimizers.Adam(0.2)})
    )
    fit(module := Bowls(), optimizer=multi, callbacks=[at_steps(3)], max_steps=5)
    assert weights(module) == approx([*alone(optimizers.Adam(0.2), 2), *alone(optimizers.Adam(0.1), 5)], abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"devices": 2, "shard_optimizer": True}], ids=str)
def test_a_weight_keeps_its_average_while_it_is_frozen_and_after(options):
    def expected(steps):
        """Each step in training halves the kernel."""
        kernel = mean = 1.0
        for step in range(1, steps + 1):
            kernel /= 2 if step in (2, 3, 7) else 1
            mean = 0.75 * mean + 0.25 * kernel
        return approx(mean * START.ravel())

    optimizer = sgd(0.25, use_ema=True, ema_momentum=0.75)
    options = {"optimizer": optimizer, "callbacks": [at_steps(1, 3, 6)], "run_dir": "run", **options}
    fit(module := Bowls(), max_steps=4, **options)
    trainer(run_dir="run").restore(restored := Bowls())
    assert weights(module)[:4] == expected(4) and weights(restored)[:4] == expected(4)
    fit(module := Bowls(), max_steps=7, **options)
    assert weights(module)[:4] == expected(7)


def test_the_last_layer_of_a_frozen_model_can_be_thawed():
    class Teacher(keras.Model):
        def __init__(self):
            super().__init__(trainable=False)  # Keras leaves the flags of layers that come later as they are.
            self.inner = OneWeight()

        def call(self, y):
            return self.inner(y)

    class Parts(Mean):
        def build(self):
            body = keras.Sequential([keras.Input(()), OneWeight(), OneWeight()])
            body.trainable = False
            body.layers[-1].trainable = True
            return {"body": body, "head": OneWeight(), "teacher": Teacher()}

        def loss(self, batch, training):
            parts = [*self.model["body"].layers, self.model["head"], self.model["teacher"]]
            return -sum(part(batch) for part in parts)

    fit(module := Parts([0.0]), optimizer=sgd())
    assert weights(module).tolist() == [0, 1, 1, 0]
