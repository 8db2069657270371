"""`LayerStats`, against a loop that takes the same steps."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Everything, Mean, Net, OneWeight, assert_same_run, crash, curves, fit, regression, sgd
from pytest import approx

from callbacks import LayerStats


def stats(run_dir):
    found = curves(f"{run_dir}/train")
    return {tag: points for tag, points in found.items() if tag.startswith(("gradient_norm/", "update_ratio/"))}


def by_hand(steps, every):
    keras.utils.set_random_seed(0)
    model, (x, y), found = Net().build(), regression(), {}
    optimizer = keras.optimizers.Adam(0.1, global_clipnorm=0.5)
    for step in range(1, steps + 1):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        gradients, before = tape.gradient(loss, model.trainable_weights), model.get_weights()
        optimizer.apply(gradients, model.trainable_weights)
        changes = [new - old for new, old in zip(model.get_weights(), before, strict=True)]
        for name, own in (("dense", slice(0, 2)), ("dense_1", slice(2, 4))) if step % every == 0 else ():
            gradient, change, size = (float(tf.linalg.global_norm(each[own])) for each in (gradients, changes, before))
            found.setdefault(f"gradient_norm/{name}", []).append((step, approx(gradient, 1e-4)))
            found.setdefault(f"update_ratio/{name}", []).append((step, approx(change / size, 1e-4)))
    return found


@pytest.mark.parametrize(
    "options", [{"compile": "xla"}, {"devices": 2, "shard_optimizer": True, "accumulate": 2, "batch_size": 11}], ids=str
)
def test_the_values_and_their_tags_hold_across_a_resume(options):
    options = {"optimizer": keras.optimizers.Adam(0.1), "clip_norm": 0.5, "max_steps": 5, "run_dir": "run", **options}
    crash(Net(), 3, callbacks=[LayerStats(every=2)], checkpoint_every=1, **options)
    fit(Net(), callbacks=[LayerStats(every=2)], **options)  # Keras gives this model's layers other numbers.
    assert stats("run") == by_hand(5, 2)


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_it_changes_no_bit(mode):
    options = {"batch_size": 11, "max_epochs": 3, "compile": mode}
    history = fit(module := Everything(), callbacks=[LayerStats(every=2)], **options)
    assert_same_run(module, history, plain := Everything(), fit(plain, **options))


def test_models_that_take_turns_are_each_measured_under_the_paths_of_their_layers():
    class Rivals(Mean):
        def build(self):
            block = keras.Sequential([OneWeight(1.0, name="frozen"), OneWeight(2.0)], name="block")
            block.layers[0].trainable = False
            return {"a": keras.Sequential([keras.Input(()), block]), "b": OneWeight()}

        def loss(self, batch, training):
            return {"a": -self.model["a"](batch), "b": 3 * self.model["b"](batch)}

    options = {"optimizer": {"a": sgd(), "b": sgd()}, "update": ["a", "b"], "max_steps": 2, "run_dir": "run"}
    fit(Rivals(np.zeros(1)), callbacks=[LayerStats(every=2)], **options)
    found = {tag: points for tag, points in stats("run").items() if tag.count("/") > 1}
    assert found == {
        "gradient_norm/a/block/one_weight": [(1, 1)],
        "update_ratio/a/block/one_weight": [(1, 0.5)],
        "gradient_norm/b/model": [(2, 3)],
    }
