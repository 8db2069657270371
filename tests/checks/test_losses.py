"""Losses and penalties that are not what they seem are told of or put right, and those that only look so are not."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, Net, fit, regression, sgd
from keras import layers, ops

from trainer import Module, TrainerWarning, Weighted

EAGER = {"compile": "eager"}


def with_loss(loss, **options):
    module = Net(**options)
    module.loss = lambda batch, training: loss(module.model, *batch, training)
    return module


class Adding(keras.Layer):
    def __init__(self, term):
        super().__init__(name="adding")
        self.term = term

    def call(self, x, training=None):
        if (term := self.term(x, training)) is not None:
            self.add_loss(term)
        return x


def adding(term):
    return Net(middle=lambda: [layers.BatchNormalization(), layers.Dropout(0.2), Adding(term)])


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (adding(lambda x, training: ops.sum(x)), {"devices": 2}),
        (adding(lambda x, training: ops.sum(x**2) if training else None), {"accumulate": 2}),
        (adding(lambda x, training: ops.max(x)), {"accumulate": 2}),
        (Net(middle=lambda: [layers.Identity(activity_regularizer=ops.mean, name="adding")]), {"accumulate": 2}),
    ],
    ids=["sum", "only in training", "maximum", "a mean that Keras divides again"],
)
def test_an_added_term_that_is_no_mean_is_told_where_batches_are_split(module, options):
    with pytest.raises(TrainerWarning, match=r"adding has an add_loss term.*not a mean"):
        fit(module, **EAGER, **options)


def test_added_means_and_activity_regularizers_are_the_whole_batchs():
    def run(**options):
        def middle():
            return [layers.Dense(2, activity_regularizer="l2"), Adding(lambda x, training: ops.mean(x**2))]

        return fit(Net(middle=middle), shuffle=False, **EAGER, **options).history["loss"]

    assert run(batch_size=12, accumulate=2, devices=2) == pytest.approx(run(), rel=1e-5)
    fit(adding(lambda x, training: ops.mean(x**2)), accumulate=2, **EAGER)


@pytest.mark.parametrize("options", [EAGER, {"devices": 2}], ids=str)
@pytest.mark.parametrize("factor", [1, 3])
def test_penalties_that_loss_adds_itself_count_once(factor, options):
    class Adds(Mean):
        def loss(self, batch, training):
            return 0 * self.model(batch) + factor * sum(self.model.losses)

    module = Adds([0.0, 0.0], start=2.0, regularizer=keras.regularizers.L2(0.5))
    assert fit(module, optimizer=sgd(0.25), **options).history["loss"] == [2 * factor]
    assert module.w == 2 - 0.5 * factor


def test_a_regularizer_that_is_set_on_a_built_layer_is_told():
    class Late(Net):
        def build(self):
            model = super().build()
            self.change(model.layers[0])
            return model

    def run(change):
        module = Late(middle=lambda: [layers.Dense(2, use_bias=False, bias_regularizer="l2", kernel_regularizer="l1")])
        module.change = change
        fit(module, **EAGER)

    with pytest.raises(TrainerWarning, match="kernel_regularizer was set after the layer was built"):
        run(lambda layer: setattr(layer, "kernel_regularizer", keras.regularizers.L2()))
    run(lambda layer: setattr(layer.kernel, "regularizer", keras.regularizers.L2()))


def binary(scores):
    return lambda model, x, y, training: keras.losses.binary_crossentropy(tf.cast(y > 0, "float32"), scores(model(x)))


def sparse(scores):
    def loss(model, x, y, training):
        return keras.losses.sparse_categorical_crossentropy(tf.zeros_like(y[:, 0]), scores(model(x)))

    return loss


@pytest.mark.parametrize("mode", ["graph", "eager"])
@pytest.mark.parametrize("loss", [binary(lambda out: out), sparse(lambda out: 0 * out + [4.0, -1.0])])
def test_logits_that_are_taken_for_probabilities_are_told(loss, mode):
    with pytest.raises(TrainerWarning, match="from_logits=True"):
        fit(with_loss(loss), compile=mode)


@pytest.mark.parametrize(
    "loss",
    [binary(lambda out: (tf.tanh(out) + 1) / 2), sparse(lambda out: tf.nn.softmax(out * [1.0, 2.0]) ** 1)],
)
def test_probabilities_that_are_made_in_another_way_are_not(loss):
    assert fit(with_loss(loss)).steps == [1]


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, x, y, training: model(x) * tf.constant([1.0, 2.0, 3.0]),
        lambda model, x, y, training: model(x) * tf.reduce_max(x, 0),
        lambda model, x, y, training: (scores := model(x)[:, 0])[:, None] - scores,
    ],
    ids=["a constant", "a value for each feature", "pairs"],
)
def test_an_axis_that_is_as_long_as_the_batch_is_no_broadcast(loss):
    assert fit(with_loss(loss, train=regression(3)), batch_size=3).steps == [1]


def test_class_weights_for_as_many_classes_as_rows_are_no_broadcast():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    data = regression(4)[0], np.arange(4)[:, None]
    module = Module.from_keras(model, data, class_weight={0: 1, 1: 2, 2: 3, 3: 4})
    assert fit(module, batch_size=4).steps == [1]


def test_dice_on_replicas_is_refused_with_the_way_to_the_whole_batch():
    def run(gather, **options):
        def dice(model, x, y, training):
            return keras.losses.Dice()(gather(tf.cast(y > 0, "float32")), gather(tf.sigmoid(model(x))))

        return fit(with_loss(dice), max_epochs=2, **options).history["loss"]

    with pytest.raises(ValueError, match="all_gather"):
        run(tf.identity, devices=2)
    on_replicas = run(lambda values: tf.distribute.get_replica_context().all_gather(values, axis=0), devices=2)
    assert on_replicas == pytest.approx(run(tf.identity, **EAGER), rel=1e-5)


def test_two_trials_that_share_a_model_are_told_and_going_on_with_one_is_not():
    shared = Net().build()

    class Trial(Net):
        def build(self):
            return shared

    class NextStage(Trial):
        pass

    fit(first := Trial(), run_dir="first", **EAGER)
    fit(first, **EAGER)
    with pytest.raises(TrainerWarning, match="an earlier run has trained"):
        fit(Trial(), **EAGER)
    fit(Trial(), run_dir="first", max_epochs=2, **EAGER)
    fit(NextStage(), **EAGER)
    shared.compile("sgd", "mse")
    for _ in range(2):
        fit(Module.from_keras(shared, regression()), **EAGER)
    shared.save("trained.keras")
    shared = keras.saving.load_model("trained.keras")
    fit(Trial(), **EAGER)


class Tokens(Mean):
    """Gives `score` the tokens, and outputs of 0 with a Keras mask or without."""

    def __init__(self, score, width=3, mask_zero=True):
        super().__init__(np.array([[1, 0], [2, 1], [1, 0], [2, 0]]))
        self.score, self.width, self.mask_zero = score, width, mask_zero

    def build(self):
        return keras.Sequential([layers.Embedding(3, self.width, "zeros", mask_zero=self.mask_zero)])

    def loss(self, batch, training):
        return self.score(batch, self.model(batch))


@pytest.mark.parametrize(
    ("pool", "width"), [(lambda outputs: outputs[:, 0], 2), (layers.GlobalAveragePooling1D(), 3)], ids=["first", "mean"]
)
def test_a_loss_that_pools_a_masked_output_needs_no_weights(pool, width):
    module = Tokens(lambda tokens, outputs: (pool(outputs) - 3) ** 2, width)
    assert fit(module, compile="graph").history["loss"] == [9]


def test_a_loss_object_whose_ignored_labels_count_as_zeros_is_told():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0, reduction="none")
    with pytest.raises(TrainerWarning, match="ignore_class, and those zeros count"):
        fit(Tokens(loss, mask_zero=False))
    module = Tokens(lambda tokens, outputs: Weighted(loss(tokens, outputs), tokens != 0), mask_zero=False)
    assert fit(module, **EAGER).history["loss"] == pytest.approx([np.log(3)])
