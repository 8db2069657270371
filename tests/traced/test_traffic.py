"""How often the backward pass and the collectives really run, counted as they do."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, fit, sgd, weights
from pytest import approx

from trainer import Weighted

SIZE = 50
Y = np.float32([1, 2, 3, 10, 4, 4, 0, 8])
FIRST, SECOND = np.float32([1, 0, 0, 3, 0, 0, 1, 1]), np.float32([0, 1, 1, 0, 0, 0, 5, 0])


@pytest.fixture
def counts():
    return collections.Counter()


def counted(tensor, counts, name):
    """The tensor, and one more for `name` each time that it is computed."""
    with tf.control_dependencies([tf.numpy_function(lambda _: counts.update([name]) or 0, [tensor], tf.int64)]):
        return tf.identity(tensor)


@pytest.fixture
def collectives(counts, monkeypatch):
    """Counts those of the first replica: large ones by their name, and the others as "small"."""
    for name in ("all_reduce", "all_gather"):
        real = getattr(tf.distribute.ReplicaContext, name)

        def counting(context, *arguments, name=name, real=real, **options):
            result = real(context, *arguments, **options)
            flat = tf.nest.flatten(result)
            if tf.get_static_value(context.replica_id_in_sync_group) == 0:
                is_large = sum(each.shape.num_elements() for each in flat) >= SIZE
                flat[0] = counted(flat[0], counts, name if is_large else "small")
            return tf.nest.pack_sequence_as(result, flat)

        monkeypatch.setattr(tf.distribute.ReplicaContext, name, counting)


class Terms(Mean):
    """Every element of a wide weight is pulled toward y, by one weighted mean or by two."""

    def __init__(self, terms, counts):
        super().__init__((Y, FIRST, SECOND))
        self.terms, self.note = terms, lambda gradient: counted(gradient, counts, "backward")

    def build(self):
        return keras.Sequential(
            [keras.Input((1,)), keras.layers.Dense(SIZE, use_bias=False, kernel_initializer="zeros")]
        )

    def loss(self, batch, training):
        y, *masks = batch
        outputs = tf.custom_gradient(lambda x: (tf.identity(x), self.note))(self.model(tf.ones_like(y)[:, None]))
        errors = tf.reduce_sum((outputs - y[:, None]) ** 2, 1)
        return sum(Weighted(errors, mask) for mask in masks[: self.terms])


@pytest.mark.filterwarnings("ignore::trainer.TrainerWarning")  # Of the Python code in the step.
@pytest.mark.parametrize(
    ("terms", "options", "small"),
    [
        (1, {"accumulate": 4}, 0),
        (2, {"accumulate": 1}, 1),
        (2, {"accumulate": 2}, 1),
        (1, {"accumulate": 2, "shard_optimizer": True}, 0),
    ],
    ids=str,
)
def test_one_backward_pass_a_batch_and_one_all_reduce_a_step(counts, collectives, terms, options, small):
    batches, steps = options["accumulate"], 3
    optimizer = sgd(0.1, momentum=0.5)
    module = Terms(terms, counts)
    fit(module, optimizer=optimizer, devices=2, batch_size=8 // batches, max_steps=steps, **options)

    w = velocity = 0.0
    for _ in range(steps):
        gradient = sum(2 * (w - np.average(Y, weights=mask)) for mask in (FIRST, SECOND)[:terms])
        velocity = 0.5 * velocity - 0.1 * gradient
        w += velocity
    assert weights(module) == approx([w] * SIZE)
    assert counts["backward"] == steps * batches * 2
    assert (counts["all_reduce"], counts["small"]) == (steps, steps * small)
    assert counts["all_gather"] == steps * ("shard_optimizer" in options)


@pytest.mark.parametrize(
    "options", [{"accumulate": 2, "batch_size": 4, "compile": "xla"}, {"devices": 2, "compile": "xla"}], ids=str
)
def test_weighing_the_terms_first_leaves_no_trace(options):
    class Confident(Mean):
        """The second term's weights come from the model, as pseudo-labels' do."""

        def build(self):
            self.total = keras.metrics.Sum()
            return super().build()

        def loss(self, batch, training):
            self.total.update_state(batch)
            w = self.model(batch)
            return (w - batch) ** 2 + Weighted((w - batch) ** 2, batch > w + 2)

    history = fit(module := Confident(Y), optimizer=sgd(0.1), max_steps=3, **options)
    w = 0.0
    for _ in range(3):
        w -= 0.2 * (2 * w - Y.mean() - Y[w + 2 < Y].mean())
    assert (module.w, history.history["total"]) == (approx(w), [Y.sum()] * 3)


@pytest.mark.filterwarnings("ignore::trainer.TrainerWarning")
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_metrics_and_statistics_travel_with_the_gradients(counts, collectives, mode):
    class Normalized(Mean):
        def build(self):
            self.total = keras.metrics.Sum()
            layers = [keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dense(SIZE)]
            return keras.Sequential([keras.Input((1,)), *layers])

        def loss(self, batch, training):
            self.total.update_state(batch)
            return self.model(batch[:, None], training=training) ** 2

    options = {"devices": 2, "batch_size": 2, "accumulate": 2, "shuffle": False, "compile": mode}
    history = fit(module := Normalized(Y[:7]), **options)  # Both replicas get the last row.
    mean = 0.0
    for start in range(0, 7, 2):
        mean = (mean + Y[:7][start : start + 2].mean()) / 2
    assert [copy.numpy() for copy in module.model.layers[0].moving_mean.value.values] == [approx([mean])] * 2
    assert history.history["total"] == [Y[:7].sum()]
    if mode == "graph":  # Run eagerly, no trace tells which other variables are left alone.
        assert (counts["all_reduce"], counts["small"]) == (2, 0)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_terms_under_a_random_mask_are_weighed_with_the_mask_that_xla_draws(accumulate):
    class Masked(Mean):
        def loss(self, batch, training):
            mask = tf.cast(tf.random.uniform(tf.shape(batch)) < 0.5, tf.float32)
            return Weighted(-self.model(batch), mask) + Weighted(-3 * self.model(batch), 1 - mask)

    options = {"devices": 2, "compile": "xla", "batch_size": 16, "accumulate": accumulate, "max_steps": 3}
    fit(module := Masked(np.zeros(96)), optimizer=sgd(), **options)
    assert module.w == approx(3 * (1 + 3))


def test_a_batch_may_cancel_what_the_steps_earlier_ones_added_to_a_metric():
    class Signed(Mean):
        def build(self):
            self.total = keras.metrics.Sum()
            return super().build()

        def loss(self, batch, training):
            self.total.update_state(batch)
            return super().loss(batch, training)

    history = fit(Signed(np.float32([1, 2, -1, 5])), devices=2, batch_size=2, accumulate=2, shuffle=False)
    assert history.history["total"] == [7]


def test_several_terms_on_tpu_cores_with_uneven_shares(tpu):
    class TwoTerms(Mean):
        def build(self):
            self.total = keras.metrics.Sum()
            return super().build()

        def loss(self, batch, training):
            self.total.update_state(batch[0])
            return sum(Weighted((self.model(batch[0]) - batch[0]) ** 2, mask) for mask in batch[1:])

    tpu.uses_front_end = True
    for split in ({}, {"batch_size": 4, "accumulate": 2}):
        module = TwoTerms((Y, FIRST, SECOND))
        history = fit(module, optimizer=sgd(0.5), strategy=tpu.strategy(3), accelerator="auto", **split)
        assert module.w == approx(np.average(Y, weights=FIRST) + np.average(Y, weights=SECOND))
        assert history.history["total"] == [Y.sum()]
