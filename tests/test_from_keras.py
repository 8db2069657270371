"""`Module.from_keras` against `model.fit` on a twin of the model. Each case covers several forms of `compile`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same_run, crash, fit, sgd, trainer, weights
from keras import layers
from pytest import approx

from trainer import Module
from trainer.backend import compile_internals
from trainer.from_keras import class_weights, losses
from trainer.from_keras.names import Names
from trainer.traced.objective import Objective

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(14, 3)).astype("float32")
LABELS = RANDOM.integers(0, 3, 14)
TARGETS = RANDOM.normal(size=(14, 2)).astype("float32")
ROW_WEIGHTS = RANDOM.uniform(0, 3, 14).astype("float32")
TOKENS = RANDOM.integers(1, 3, (14, 4)) * (np.arange(4) < RANDOM.integers(1, 5, (14, 1)))
OPTIONS = {"batch_size": 6, "max_epochs": 2, "shuffle": False}


def made(make):
    """As the first model of a process, which has the plain names."""
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    return make()


def twin(make):
    """With the same weights, and the names that a second model gets."""
    keras.utils.set_random_seed(0)
    return make()


def keras_fit(model, *data, batch_size=6, **options):
    return model.fit(*data, batch_size=batch_size, epochs=2, shuffle=False, verbose=0, **options).history


def assert_as_keras(module, history, model, expected):
    for ours, theirs in zip(module.model.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert set(history.history) == {*expected, "learning_rate"}
    for name, values in expected.items():
        assert history.history[name] == approx(values, abs=1e-5), name


def classifier():
    hidden = layers.Dense(4, "tanh", kernel_regularizer="l2", activity_regularizer="l1")
    model = keras.Sequential([keras.Input((3,)), hidden, layers.Dense(3, "softmax")])
    optimizer = sgd(keras.optimizers.schedules.ExponentialDecay(0.3, 2, 0.5), momentum=0.9, global_clipnorm=0.5)
    metrics = ["accuracy", keras.metrics.SparseCategoricalCrossentropy()]
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=metrics, weighted_metrics=["accuracy"])
    return model


def two_heads():
    left, right = keras.Input((3,)), keras.Input((3,))
    hidden = layers.Dense(4, "tanh")(left * right)
    model = keras.Model([left, right], [layers.Dense(2)(hidden), layers.Dense(3, name="kind")(hidden)])
    model.compile(
        sgd(0.1),
        loss=[keras.losses.Huber(reduction="mean"), keras.losses.SparseCategoricalCrossentropy(from_logits=True)],
        loss_weights=[0.3, 2.0],
        metrics=[[keras.metrics.RootMeanSquaredError(), keras.metrics.R2Score()], "accuracy"],
        weighted_metrics={"kind": ["accuracy"]},
    )
    return model


TWO_HEADS = ([X, X[::-1]], [TARGETS, LABELS], [ROW_WEIGHTS, ROW_WEIGHTS[::-1]])


def tagger():
    model = keras.Sequential([keras.Input((4,)), layers.Embedding(3, 2, mask_zero=True), layers.Dense(3, "softmax")])
    model.compile(sgd(0.5), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def test_strings_class_weights_penalties_and_a_loaded_file():
    """The file's optimizer has momentum, and is part of the way through its schedule."""
    model = made(classifier)
    keras_fit(model, X, LABELS)
    model.save("model.keras")
    class_weight = {0: 0.2, 2: 3.0}
    expected = keras_fit(model, X, LABELS, class_weight=class_weight, validation_data=(X[:7], LABELS[:7]))

    module = Module.from_keras(keras.saving.load_model("model.keras"), (X, LABELS), (X[:7], LABELS[:7]), class_weight)
    history = fit(module, **OPTIONS)
    assert_as_keras(module, history, model, expected)
    assert history.settings["trainer"]["optimizer"] == "sgd"
    assert history.settings["optimizer"]["momentum"] == 0.9


@pytest.fixture(scope="module")
def two_heads_by_keras():
    model = made(two_heads)
    model.run_eagerly = True  # In a graph it gives a short batch the weight of a full one, in each output's own loss.
    return model, keras_fit(model, *TWO_HEADS[:2], sample_weight=TWO_HEADS[2], validation_data=TWO_HEADS)


@pytest.mark.parametrize("split", [{}, {"devices": 4}, {"accumulate": 2, "batch_size": 3}], ids=str)
def test_lists_of_outputs_with_loss_weights_and_sample_weights(split, two_heads_by_keras):
    """The last batch has fewer rows than there are replicas."""
    module = Module.from_keras(lambda: twin(two_heads), TWO_HEADS, TWO_HEADS)
    history = fit(module, **OPTIONS | split)
    assert "dense_1_r2_score" in history.history
    assert_as_keras(module, history, *two_heads_by_keras)


def test_dicts_a_subclass_and_a_dataset():
    class Counted(layers.Dense):
        def __init__(self):
            super().__init__(2)
            self.size = keras.metrics.Mean(name="size")

        def call(self, x):
            self.size.update_state(abs(x))
            return super().call(x)

    class Two(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = Counted(), layers.Dense(1, "sigmoid")

        def call(self, inputs):
            return {"place": self.first(inputs["x"]), "odd": self.second(inputs["x"])}

    def make():
        model = Two()
        loss = {"place": lambda y, prediction: abs(y - prediction), "odd": "binary_crossentropy"}
        model.compile("rmsprop", loss, {"place": 2.0, "odd": 0.5}, metrics={"odd": [keras.metrics.AUC()]})
        model({"x": X})  # Which also leaves a count in the layer's metric.
        return model

    targets = {"place": TARGETS[:12], "odd": LABELS[:12, None] % 2}
    dataset = tf.data.Dataset.from_tensor_slices(({"x": X[:12]}, targets)).batch(6)
    expected = keras_fit(model := made(make), dataset, batch_size=None)
    module = Module.from_keras(ours := twin(make), dataset)
    assert_as_keras(module, fit(module, max_epochs=2), model, expected)
    assert module.model is ours and "odd_auc" in expected


def test_masks_on_replicas():
    """With one batch an epoch, Keras's mean over batches is the mean over tokens."""
    data = (TOKENS, TOKENS[::-1], RANDOM.uniform(0, 2, TOKENS.shape).astype("float32"))
    expected = keras_fit(model := made(tagger), *data[:2], sample_weight=data[2], batch_size=14)
    module = Module.from_keras(lambda: twin(tagger), data)
    assert_as_keras(module, fit(module, devices=2, **OPTIONS | {"batch_size": 14}), model, expected)


def test_its_own_compute_loss_and_another_optimizer():
    class Doubled(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight):
            return 2 * super().compute_loss(x, y, y_pred, sample_weight)

    def make(optimizer):
        model = Doubled([keras.Input((3,)), layers.Dense(2, kernel_regularizer=keras.regularizers.L2(0.3))])
        model.compile(optimizer, "mse")
        return model

    expected = keras_fit(model := made(lambda: make("adam")), X, TARGETS)
    module = Module.from_keras(twin(lambda: make("sgd")), lambda: (X, TARGETS, None))
    assert_as_keras(module, fit(module, optimizer="adam", **OPTIONS), model, expected)


def test_resumed_in_the_middle_of_an_epoch_and_then_restored():
    def new():
        return Module.from_keras(two_heads, TWO_HEADS)

    expected = fit(whole := new(), **OPTIONS)
    crash(new(), 5, run_dir="run", checkpoint_every=4, **OPTIONS)
    assert_same_run(module := new(), fit(module, run_dir="run", **OPTIONS), whole, expected)
    trainer(run_dir="run").restore(restored := new())  # Its metrics have seen no batch, so they are not yet made.
    np.testing.assert_array_equal(weights(restored), weights(whole))


MASKED = layers.Masking()(tf.constant([[[1.0, 2], [0, 0]], [[3, 5], [4, 4]]]))
REDUCTIONS = ["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", None]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("y_pred", [MASKED, MASKED + 0], ids=["masked", "plain"])
@pytest.mark.parametrize("sample_weight", [None, tf.constant([[0.5, 2], [3, 0]])], ids=["unweighted", "weighted"])
def test_each_reduction_has_the_value_that_keras_differentiates(reduction, y_pred, sample_weight):
    y_true = tf.constant([[1, 0], [-1, 1]])
    loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-1, reduction=reduction)
    output = compile_internals.Output("out", loss, 0.5, y_true, y_pred, sample_weight)
    objective = Objective(lambda batch, training: losses.values([output]), {}, False, adds_penalties=False)
    mean = sum(term.total / term.weight for term in objective.sums(y_true, True)["loss"])
    assert float(mean) == approx(0.5 * np.sum(loss(y_true, y_pred, sample_weight)))


def test_a_weight_for_each_row_weighs_all_its_steps():
    """Keras would spread it over the last axis."""
    ones = tf.ones((2, 2, 1))
    errors = ones * [[[1.0]], [[10.0]]]
    output = compile_internals.Output("out", keras.losses.MeanAbsoluteError(), None, errors, 0 * ones, tf.range(2))
    (term,) = losses.values([output])["loss"].terms
    assert term.value.values.numpy().tolist() == [0, 10]


@pytest.mark.parametrize("y", [[2, 0, 1], [[2.0], [0.0], [1.0]], np.eye(3)[[2, 0, 1]]], ids=["ids", "column", "hot"])
def test_class_weights(y):
    assert class_weights.of_labels({0: 0.5, 2: 4.0}, tf.constant(y), None, None).numpy().tolist() == [4, 0.5, 1]


def test_only_the_names_that_keras_made_up_are_numbered_anew():
    made(keras.metrics.AUC)
    model = keras.Sequential([layers.Dense(1)])
    model.compile(metrics=[keras.metrics.AUC(), keras.metrics.AUC(), keras.metrics.Recall(name="recall_2")])
    names = ["auc_1", "weighted_auc_2", "recall_2", "auc_10"]
    assert [Names(model).stable(name) for name in names] == ["auc", "weighted_auc_1", "recall_2", "auc_10"]


def test_what_is_refused():
    data = (X, LABELS)
    with pytest.raises(ValueError, match=r"Call model\.compile"):
        Module.from_keras(keras.Sequential(), data)
    with pytest.raises(TypeError, match="a function that returns one"):
        Module.from_keras(layers.Dense(1), data)
    with pytest.raises(TypeError, match="it returned None"):
        fit(Module.from_keras(lambda: None, data))
    model = classifier()
    with pytest.raises(ValueError, match="from class indices"):
        Module.from_keras(model, data, class_weight={"cat": 2})
    with pytest.raises(ValueError, match="a function that makes and compiles"):
        fit(Module.from_keras(model, data), devices=2)
    with pytest.raises(ValueError, match="class_weight is given too"):
        fit(Module.from_keras(model, (*data, ROW_WEIGHTS), class_weight={0: 2}))
    with pytest.raises(ValueError, match="needs targets"):
        fit(Module.from_keras(model, X))
