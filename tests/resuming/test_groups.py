"""A run that goes on with other groups in its MultiOptimizer."""

import keras
import pytest
import tensorflow as tf
from helpers import Rate, files, fit, sgd, weights
from pytest import approx

from callbacks import Lambda
from trainer import TrainerWarning

QUICK = {"compile": "eager", "log_every": None}


class Three(Rate):
    """Three weights of one shape, whose gradients are -1, -2 and -3."""

    def build(self):
        layers = [keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name=name) for name in "abc"]
        x = keras.Input((1,))
        return keras.Model(x, [layer(x) for layer in layers])

    def loss(self, batch, training):
        a, b, c = self.model(tf.ones([1, 1]))
        return -(a + 2 * b + 3 * c)


def groups(layer, rate=0.1, momentum=0.5):
    own = {f".*{layer}/kernel": sgd(rate, momentum=momentum)}
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(sgd(1.0, momentum=0.5), own))


def test_a_resume_refuses_other_groups_and_a_branch_starts_their_momentum_afresh():
    fit(Three(), run_dir="a", max_steps=1, optimizer=groups("b"), **QUICK)
    before = files("a")
    with pytest.raises(ValueError, match=r"was \[\[0, 2\], \[1\]\] and is now \[\[0, 1\], \[2\]\].*start_from"):
        fit(Three(), run_dir="a", max_steps=2, optimizer=groups("c"), **QUICK)
    assert files("a") == before
    fit(branch := Three(), run_dir="b", start_from="a", max_steps=2, optimizer=groups("c"), **QUICK)
    assert weights(branch) == approx([1 + 1, 0.2 + 2, 3 + 0.3])


def test_a_resume_tells_of_another_rate_in_any_group():
    fit(Three(), run_dir="a", max_steps=1, optimizer=groups("b"), **QUICK)
    with pytest.warns(TrainerWarning, match=r"learning_rate \(in the group of weight 1\) was 0.1 and is now 0.2"):
        fit(Three(), run_dir="a", max_steps=2, optimizer=groups("b", 0.2), **QUICK)


def test_a_group_that_was_thawed_is_no_change_and_does_not_bar_a_branch_with_other_groups():
    def thaw(run):
        run.module.model.get_layer("a").trainable = run.step >= 1

    options = {"callbacks": [Lambda(on_start=thaw, on_step=thaw)], **QUICK}
    for steps in (2, 3):
        fit(module := Three(), run_dir="a", max_steps=steps, optimizer=groups("a", momentum=0.0), **options)
    assert weights(module) == approx([0.2, 2 * (1 + 1.5 + 1.75), 3 * (1 + 1.5 + 1.75)])
    fit(branch := Three(), run_dir="b", start_from="a", max_steps=4, optimizer=groups("c"), **QUICK)
    assert weights(branch) - weights(module) == approx([1, 2, 0.3], abs=1e-5)
