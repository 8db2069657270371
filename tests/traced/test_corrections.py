"""`tf.random` in `loss` is part of the run's state, and second derivatives are true."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, assert_same_run, crash, fit, sgd

from trainer import TrainerWarning
from trainer.traced import corrections


def test_moments_are_replaced_only_where_their_second_derivative_is_wrong():
    """The variance of (a, b) is (a - b)**2 / 4, so its second derivative by a is 1 / 2."""
    x = tf.Variable([1.0, 4.0])
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            _, variance = tf.nn.moments(x, [0])
        slope = inner.gradient(variance, x)[0]
    is_wrong = outer.gradient(slope, x).numpy()[0] != pytest.approx(0.5)
    own = tf.nn.moments
    with corrections.applied([]):
        assert (tf.nn.moments is not own) == is_wrong


class Drawing(Mean):
    """Reports what `draw` gives, and trains on it."""

    def __init__(self, draw, rows=4):
        super().__init__(np.zeros(rows, "float32"))
        self.draw = draw

    def loss(self, batch, training):
        values = self.draw(batch)
        return {"loss": (self.model(batch) - tf.reduce_mean(values["noise"])) ** 2, **values}


def noise(batch):
    return {"noise": tf.random.normal(tf.shape(batch))}


def of_every_kind(batch):
    many, image = [4000], tf.reshape(tf.range(100.0), [10, 10, 1])
    box = tf.image.sample_distorted_bounding_box([10, 10, 1], tf.zeros([1, 0, 4]), use_image_if_no_bounding_boxes=True)
    shuffled = tf.random.shuffle(tf.range(100.0))
    return {
        "noise": tf.random.normal(many, 3, 2),
        "variance": tf.random.normal(many, 0, 2) ** 2,
        "uniform": tf.random.uniform(many, 2, 4),
        "whole": tf.random.uniform(many, 2, 5, tf.int64),
        "truncated": tf.abs(tf.random.truncated_normal(many)) <= 2,
        "categorical": tf.random.categorical(tf.math.log([[0.25, 0.75]]), 4000),
        "gamma": tf.random.gamma(many, [1.0, 6.0], 2.0)[:, 1],
        "poisson": tf.random.poisson(many, [1.0, 3.0])[:, 1],
        "dropout": tf.nn.dropout(tf.ones(many), 0.25) > 0,
        "permutation": (tf.sort(shuffled) == tf.range(100.0)) & tf.reduce_any(shuffled != tf.range(100.0)),
        "crop": tf.image.random_crop(image, [2, 2, 1]),
        "box": box.size,
    }


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_every_kind_of_draw_has_its_distribution_and_resumes(mode):
    options = {"optimizer": sgd(0.1), "max_epochs": 3, "compile": mode, "checkpoint_every": 1}
    expected = fit(whole := Drawing(of_every_kind), **options)
    means = {"noise": 3, "variance": 4, "uniform": 3, "whole": 3, "gamma": 3, "poisson": 3}
    for name, mean in (means | {"categorical": 0.75, "dropout": 0.75}).items():
        assert expected.history[name] == pytest.approx([mean] * 3, rel=0.08), name
        assert len(set(expected.history[name])) > 1
    assert expected.history["truncated"] == expected.history["permutation"] == [1] * 3
    crash(Drawing(of_every_kind), 2, run_dir="run", **options)
    resumed = Drawing(of_every_kind)
    assert_same_run(resumed, fit(resumed, run_dir="run", **options), whole, expected)


@pytest.mark.parametrize("where", ["cpus", "tpu"])
def test_replicas_draw_numbers_of_their_own(where, tpu):
    def draw(batch):
        own = tf.random.shuffle(tf.random.normal(tf.shape(batch), seed=1))
        return {"noise": own, "square": own**2}

    options = {"devices": 2} if where == "cpus" else {"strategy": tpu.strategy(2), "accelerator": "auto"}
    history = fit(Drawing(draw, rows=2), **options).history
    assert history["square"][0] - history["noise"][0] ** 2 > 1e-4  # The variance of the two replicas' numbers.


def test_draws_with_one_seed_agree_and_each_turn_of_a_loop_or_a_map_has_its_own():
    def draw(batch):
        first, second = (tf.random.uniform([], seed=7) for _ in range(2))
        looped = tf.map_fn(lambda row: tf.random.uniform([], seed=7), batch)
        return {"noise": first, "gap": first - second, "spread": tf.math.reduce_std(looped)}

    history = fit(Drawing(draw), max_epochs=2, compile="xla").history
    assert history["gap"] == [0, 0] and min(history["spread"]) > 0 and len(set(history["noise"])) == 2


def test_a_function_that_was_traced_elsewhere_draws_from_each_runs_own_seed():
    draw = tf.function(noise)
    draw(tf.zeros(4))
    runs = []
    for seed in (1, 2, 1):
        runs.append(fit(Drawing(draw), seed=seed).history["noise"])
        gc.collect()
    assert runs[0] == runs[2] != runs[1]
    assert draw(tf.zeros(4))["noise"].shape == [4]


def test_draws_with_no_stateless_form_are_told():
    def draw(batch):
        values = tf.vectorized_map(lambda row: tf.random.uniform([]), batch)
        return {"noise": values, "spread": tf.math.reduce_std(values)}

    with pytest.warns(TrainerWarning, match="no checkpoint holds.*RandomUniform"):
        assert fit(Drawing(draw)).history["spread"][0] > 0


@pytest.mark.parametrize("kind", ["layer", "group"])
def test_a_gradient_penalty_through_a_normalization_has_the_true_gradient(kind):
    x, direction, start = np.float32([[1, 2, 4]]), np.float32([1, -2, 0.5]), np.float32([0.5, 1, -1])

    class Shifted(keras.Model):
        def __init__(self):
            super().__init__()
            self.w = self.add_weight(shape=(3,), initializer=keras.initializers.Constant(start))
            plain = {"center": False, "scale": False}
            norms = {"layer": keras.layers.LayerNormalization, "group": keras.layers.GroupNormalization}
            self.norm = norms[kind](**plain, **({"groups": 1} if kind == "group" else {}))

        def call(self, x):
            return self.norm(x + self.w) * direction

    class Penalized(Mean):
        def build(self):
            return Shifted()

        def loss(self, batch, training):
            with tf.GradientTape() as tape:
                tape.watch(batch)
                scores = self.model(batch)
            return tape.gradient(scores, batch)[:, 0]

    def slope(w):
        """Of the score along the first input, by arithmetic."""
        centred = x[0] + w - np.mean(x[0] + w)
        scale = np.sqrt(centred.var() + 1e-3)
        return (direction[0] - direction.mean()) / scale - centred[0] * (direction @ centred) / (3 * scale**3)

    fit(module := Penalized(x), optimizer=sgd(1.0))
    gradient = [(slope(start + step) - slope(start - step)) / 2e-3 for step in 1e-3 * np.eye(3)]
    np.testing.assert_allclose(start - module.model.w.numpy(), gradient, rtol=1e-3, atol=1e-4)


def test_noise_in_an_update_is_the_same_on_any_replicas_and_resumes():
    def update(step):
        step.apply([gradient + tf.random.normal([]) for gradient in step.gradients()])

    options = {"optimizer": sgd(0.1), "max_epochs": 3, "update": update, "checkpoint_every": 1}
    expected = fit(whole := Mean([0.0, 0.0]), **options)
    crash(Mean([0.0, 0.0]), 2, run_dir="run", devices=2, **options)
    resumed = Mean([0.0, 0.0])
    assert_same_run(resumed, fit(resumed, run_dir="run", devices=2, **options), whole, expected, 1e-6)
    assert [copy.numpy() for copy in resumed.model.w.value.values] == [resumed.w] * 2 and resumed.w != 0
