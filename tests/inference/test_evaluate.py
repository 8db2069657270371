"""What the verbs that only read give back, and what they tell."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, fit, trainer

from callbacks import Lambda
from trainer import TrainerWarning


class Confusion(keras.Metric):
    def __init__(self):
        super().__init__()
        self.counts = self.add_variable((2, 2), "zeros", name="counts")

    def update_state(self, labels, guesses):
        self.counts.assign_add(tf.einsum("ni,nj->ij", tf.one_hot(labels, 2), tf.one_hot(guesses, 2)))

    def result(self):
        return self.counts


class Guesses(Mean):
    def build(self):
        self.confusion = Confusion()
        return super().build()

    def loss(self, batch, training):
        self.confusion.update_state(batch[:, 0], batch[:, 1])
        return self.model(batch)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_matrix_is_handed_on_whole(devices):
    seen = []
    watch = Lambda(on_validation=lambda run: seen.append((run.module.confusion.result().numpy(), run.matrices)))
    module = Guesses(np.array([[0, 0], [1, 1]]), np.array([[0, 1], [0, 1], [1, 1]]))
    history = fit(module, devices=devices, max_epochs=2, callbacks=[watch])
    assert list(history.history) == ["loss", "val_loss", "learning_rate"]
    for own, matrices in seen:
        assert own.tolist() == matrices["val_confusion"].tolist() == [[0, 2], [0, 1]]
        assert matrices["confusion"].tolist() == [[1, 0], [0, 1]]
    assert len(seen) == 2
    assert trainer(devices=devices).evaluate(module)["confusion"].tolist() == [[0, 2], [0, 1]]


def test_a_resumed_run_has_the_last_rows_matrices():
    seen = []
    options = {"run_dir": "run", "compile": "eager", "callbacks": [Lambda(on_start=lambda r: seen.append(r.matrices))]}
    for epochs in (1, 2):
        fit(Guesses(np.array([[0, 1], [1, 1]])), max_epochs=epochs, **options)
    assert seen[0] == {} and seen[1]["confusion"].tolist() == [[0, 1], [0, 1]]


class Scaled(Mean):
    def __init__(self, scale):
        super().__init__([1.0], [1.0])
        self.scale = scale


@pytest.mark.parametrize(
    ("verb", "arguments"), [("evaluate", []), ("predict", [[1.0]]), ("restore", []), ("export", ["out"])]
)
def test_each_verb_tells_of_other_hyperparameters(verb, arguments):
    fit(Scaled(2.0), run_dir="run")
    with pytest.warns(TrainerWarning, match="scale was 2.0 and is now 3.0"):
        getattr(trainer(run_dir="run"), verb)(Scaled(3.0), *arguments)


def test_predict_says_what_it_cannot_do():
    fit(module := Mean([1.0]))
    with pytest.raises(TypeError, match="dense tensors with rows"):
        trainer().predict(module, [1.0], call=tf.reduce_sum)
    with pytest.raises(TypeError, match="takes the place of model="):
        trainer().predict(module, [1.0], model="a", call=abs)
    with pytest.raises(ValueError, match="has one model"):
        trainer().predict(module, [1.0], model="a")


def test_only_training_moves_batch_statistics():
    class AlwaysTraining(Mean):
        def build(self):
            return keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization(momentum=0.5)])

        def loss(self, batch, training):
            return self.model(batch, training=True)

    fit(module := AlwaysTraining(np.array([[1.0], [3.0]]), np.array([[50.0], [70.0]])))
    trainer().predict(module, "val", call=lambda batch: module.model(batch, training=True))
    assert module.model.layers[0].moving_mean.numpy() == pytest.approx([0.5 * 2])


def test_predict_never_traces_the_function_of_an_earlier_call():
    fit(module := Mean([1.0]), compile="eager")
    rows, factors = np.arange(7, dtype="float32"), [2.0]
    trainer(batch_size=4).predict(module, rows[:4], call=lambda batch: batch * factors[0])
    factors[0] = 3.0
    np.testing.assert_array_equal(trainer(batch_size=4).predict(module, rows, call=lambda batch: batch * 2.0), rows * 2)
