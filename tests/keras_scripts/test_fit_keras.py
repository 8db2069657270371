"""The arguments of `Model.fit`, and what a script finds afterwards."""

import contextlib
import functools
import inspect
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import fit, sgd, trainer
from keras import layers
from keras_scripts.twins import (
    LABELS,
    X,
    Y,
    assert_alike,
    both,
    fresh,
    keras_fit,
    killed_and_resumed,
    our_fit,
    regressor,
)
from pytest import approx

from callbacks import BestModel
from trainer import History, Module, Trainer, TrainerWarning, fit_keras
from trainer.backend import devices

DATASET = tf.data.Dataset.from_tensor_slices((X, Y)).batch(7)


def decaying():
    return keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5))


def test_it_has_the_arguments_of_fit():
    theirs = list(inspect.signature(keras.Model.fit).parameters.values())[1:]
    ours = list(inspect.signature(fit_keras).parameters.values())[1:-1]
    assert [(each.name, each.default) for each in ours] == [(each.name, each.default) for each in theirs]


def test_a_split_with_weights_and_steps_and_no_file_left():
    def script(fit):
        model = regressor(weighted_metrics=["mse"])
        options = {"sample_weight": np.arange(14) / 7, "validation_split": 0.3, "steps_per_epoch": 3}
        return model, fit(model, X, Y, epochs=2, validation_batch_size=2, validation_steps=2, **options)

    ours, theirs = both(script)
    assert ours[1].params == theirs[1].params and ours[1].steps == [3, 6]
    assert isinstance(ours[1], keras.callbacks.History) and os.listdir() == []


def test_fits_of_either_kind_go_on_from_each_other():
    def script(fit):
        model = regressor(decaying())
        count = model.optimizer.iterations
        model.fit(X, Y, 7, shuffle=False, verbose=0)
        fit(model, X, Y, 7)
        model.layers[0].trainable = False  # With no new compile, the last layer keeps its slots.
        model.make_train_function(force=True)
        fit(model, X, Y, 7)
        return model, model.fit(X, Y, 7, shuffle=False, verbose=0), count

    ours, _ = both(script)
    assert int(ours[0].optimizer.iterations.numpy()) == int(ours[2].numpy()) == 8


def test_a_second_run_has_a_new_order_and_both_resume():
    def losses(fit):
        model = regressor(sgd(0.0))
        seen = []
        note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(logs["loss"]))
        for stage in ("a", "b"):
            fit(model, X, Y, 5, shuffle=True, callbacks=[note], **({"run_dir": stage} if fit is resumable else {}))
        return seen

    resumable = functools.partial(our_fit, seed=1)
    seen = fresh(losses, resumable)
    assert seen[:2] != approx(seen[3:5]) and seen[2] == approx(seen[5])


def test_the_same_model_object_resumes_at_its_place_in_the_schedule():
    def script(fit, pause=False):
        model = regressor(decaying())
        if pause:
            fit(model, X, Y, 5, epochs=2, shuffle=True, run_dir="run", max_steps=4)
        return model, fit(model, X, Y, 5, epochs=2, shuffle=True, **({"run_dir": "run"} if pause else {}))

    seeded = functools.partial(our_fit, seed=3)
    whole, resumed = fresh(script, seeded), fresh(functools.partial(script, pause=True), seeded)
    for ours, expected in zip(resumed[0].get_weights(), whole[0].get_weights(), strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_a_seed_at_the_top_is_enough():
    def script(fit):
        model = regressor()
        return model, fit(model, X, Y, 5, shuffle=True)

    assert_alike(fresh(script, our_fit), fresh(script, our_fit), 0)


def test_a_later_stage_is_a_run_of_its_own_in_the_same_directory():
    model = regressor()
    our_fit(model, X, Y, run_dir="run")
    model.compile("adam", "mse")
    assert our_fit(model, X, Y, epochs=3, initial_epoch=1, run_dir="run").epoch == [1, 2]
    assert History.load("run").steps == [1] and History.load("run/from-epoch-1").steps == [1, 2]
    assert our_fit(model, X, Y, epochs=3, initial_epoch=3).history == {}


class Staged(keras.Sequential):
    def fit(self, rows, seed, **options):
        super().fit(rows[:, :3] * seed, rows[:, 3:], 7, **options)
        return super().fit(rows[:, :3], rows[:, 3:], 7, epochs=2, **options)


def test_a_models_own_fit_runs_with_its_own_arguments_and_each_stage_is_a_run():
    def script(fit):
        model = Staged(regressor().layers)
        model.compile("sgd", "mse")
        return model, fit(model, np.hstack([X, Y]), seed=2)

    both(script, run_dir="run")
    assert History.load("run").steps == [2] and History.load("run/call-2").steps == [2, 4]


def test_a_fit_that_calls_fit_keras_itself_runs_once():
    class Migrated(keras.Sequential):
        def fit(self, x):
            return our_fit(self, x + 1, 0 * x)

    model = Migrated([layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mse")
    assert model.fit(np.zeros((2, 1))).history == {"loss": [1]}


def test_a_loop_that_the_trainer_cannot_take_over_is_reported():
    class OwnLoop(keras.Sequential):
        def fit(self, x):
            return "done"

    class OwnFunction(keras.Sequential):
        def make_train_function(self, force=False):
            pass

    with pytest.warns(UserWarning, match="never called super"):
        assert fit_keras(OwnLoop(), X, run_dir="run") == "done"
    (model := OwnFunction()).compile("sgd", "mse")
    with pytest.raises(ValueError, match="Move what that does into train_step"):
        fit_keras(model, X, Y)


def test_a_generator_that_ends_has_the_same_random_batches_after_a_kill():
    def script(fit):
        picks = (np.random.permutation(14)[:4] for _ in range(3))
        return (model := regressor()), fit(model, ((X[rows], Y[rows]) for rows in picks), epochs=3, seed=1)

    assert_alike(killed_and_resumed(script, 5, checkpoint_every=4), fresh(script, our_fit), 0)


def test_a_generator_that_ends_is_read_again():
    def batches():
        x = np.zeros((7, 3), "float32")
        for start in (0, 7):
            x[:] = X[start : start + 7]
            yield x, Y[start : start + 7]

    def script(fit):
        model = regressor()
        return model, fit(model, batches(), epochs=3, validation_data=batches())

    def with_arrays(fit):
        model = regressor()
        return model, fit(model, X, Y, 7, epochs=3, validation_data=(X, Y))

    assert_alike(fresh(script, our_fit), fresh(with_arrays, our_fit), 1e-6)


def test_an_id_that_comes_four_times_moves_adam_by_the_rate_and_not_twice_that():
    def moved(fit):
        model = keras.Sequential([layers.Embedding(1, 1, embeddings_initializer="zeros")])
        model.compile(keras.optimizers.Adam(0.1), lambda y, prediction: -prediction)
        fit(model, np.zeros(4, "int32"), np.zeros(4))
        return model.get_weights()[0].item()

    assert (moved(keras_fit), moved(our_fit)) == approx((0.2, 0.1), abs=1e-4)


class Halving(keras.optimizers.SGD):
    def apply_gradients(self, pairs):
        return super().apply_gradients([(gradient / 2, weight) for gradient, weight in pairs])


OPTIMIZERS = {
    "accumulating": lambda: sgd(0.1, gradient_accumulation_steps=2),
    "subclass": lambda: Halving(0.1),
    "scaled": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01)),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_other_optimizers_train_and_are_saved_as_under_fit(optimizer):
    def script(fit):
        model = regressor(OPTIMIZERS[optimizer]())
        history = fit(model, X, Y, 5, epochs=2, validation_split=0.2)
        return (
            model,
            history,
            [each.numpy() for each in getattr(model.optimizer, "inner_optimizer", model.optimizer).variables],
        )

    ours, theirs = both(script)
    assert ours[0].optimizer.built and len(ours[0].optimizer.variables) == len(theirs[0].optimizer.variables)
    for found, expected in zip(ours[2], theirs[2], strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


class Optional(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(1)
        self.dense.build((None, 3))

    def call(self, inputs):
        return self.dense(inputs["x"]) + (1 if inputs["shift"] is None else inputs["shift"])


def test_an_input_that_is_left_out_and_targets_that_the_loss_masks():
    def script(fit):
        model = Optional()
        model.compile("sgd", lambda y, prediction: (tf.where(y == y, y, prediction) - prediction) ** 2)
        return model, fit(model, {"x": X, "shift": None}, np.where(Y > 1, np.nan, Y), 7)

    both(script)


@pytest.mark.parametrize("form", ["dataset", "generator"])
def test_batches_with_an_input_that_is_left_out(form):
    def batches():
        if form == "dataset":
            return DATASET.map(lambda x, y: ({"x": x, "shift": None}, y))
        return (({"x": x, "shift": None}, y) for x, y in DATASET.as_numpy_iterator())

    def script(fit):
        model = Optional()
        model.compile("sgd", "mse")
        return model, fit(model, batches())

    both(script)


def test_a_call_that_takes_no_training_hands_none_on():
    class Noisy(keras.Model):
        def __init__(self):
            super().__init__()
            self.dropout, self.dense = layers.Dropout(0.5), layers.Dense(1)

        def call(self, x):
            return self.dense(self.dropout(x))

    def script(fit):
        model = Noisy()
        model.compile("sgd", "mse")
        return model, fit(model, X, Y, np.int64(7))

    with pytest.warns(UserWarning, match="never got training=True"):
        both(script)


def test_what_compute_metrics_returns_is_reported():
    class Reporting(keras.Sequential):
        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            return super().compute_metrics(x, y, y_pred, sample_weight) | {"largest": tf.reduce_max(y_pred)}

    def script(fit):
        model = Reporting(regressor().layers)
        model.compile("sgd", "mse")
        return model, fit(model, X, Y, 7)

    assert "largest" in both(script)[0][1].history


def test_an_eager_model_follows_what_a_hook_does_to_its_optimizer():
    def script(fit):
        model = regressor(run_eagerly=True)
        faster = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(model.optimizer, "momentum", 0.9))
        return model, fit(model, X, Y, epochs=2, callbacks=[faster])

    both(script, compile="auto")


class Rolling(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.rows, self.asked = np.arange(14), []

    def __len__(self):
        return 7

    def __getitem__(self, index):
        self.asked.append(index)
        rows = self.rows[2 * index : 2 * index + 2]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        self.rows = np.roll(self.rows, 3)


def test_a_py_dataset_ends_an_epoch_before_the_first():
    both(lambda fit: (model := regressor(), fit(model, Rolling(), epochs=2)))


def test_the_batches_of_a_py_dataset_are_shuffled():
    our_fit(regressor(), data := Rolling(), shuffle=True, seed=0)
    assert data.asked[-7:] != sorted(data.asked[-7:]) == list(range(7))


def test_a_summed_loss_on_replicas_is_that_of_the_whole_batch():
    """The last batch has fewer rows than there are replicas."""

    def script(fit, scope=contextlib.nullcontext):
        with scope():
            model = keras.Sequential([keras.Input((3,)), layers.Dense(1)])
            model.compile("sgd", keras.losses.MeanSquaredError(reduction="sum"))
        return model, fit(model, X[:4], Y[:4], 3)

    split = functools.partial(script, scope=devices.find("cpu", 2, None).strategy.scope)
    assert_alike(fresh(split, our_fit), fresh(script, keras_fit), 1e-5)


def test_a_model_that_was_made_in_a_scope_trains_there_and_keras_can_go_on():
    """The last batch has fewer rows than there are replicas."""
    strategy = devices.find("cpu", 2, None).strategy

    def script(fit, scope=strategy.scope):
        with scope():
            model = regressor(metrics=["mae", keras.metrics.RootMeanSquaredError()])
            validation = model.distribute_strategy.experimental_distribute_dataset(DATASET.take(1))
        history = fit(model, X[:13], Y[:13], 4, epochs=2, validation_data=validation)
        return model, history

    alone = fresh(functools.partial(script, scope=tf.distribute.get_strategy().scope), our_fit)
    split = fresh(script, our_fit)
    assert_alike(split, alone, 1e-5)
    assert split[1].settings["run"]["hardware"] != alone[1].settings["run"]["hardware"]
    assert split[0].evaluate(X, Y, verbose=0) == approx(alone[0].evaluate(X, Y, verbose=0), abs=1e-5)
    assert_alike(killed_and_resumed(script, 7, checkpoint_every=6), split, 0)


def test_a_dataset_from_a_function_has_a_batch_for_each_replica():
    strategy = devices.find("cpu", 2, None).strategy
    rows = DATASET.unbatch().take(12)

    def script(fit, scope, data):
        with scope():
            model = regressor()
        return model, fit(model, data, epochs=2, steps_per_epoch=2)

    data = strategy.distribute_datasets_from_function(lambda _: rows.batch(2).repeat())
    split = functools.partial(script, scope=strategy.scope, data=data)
    alone = functools.partial(script, scope=contextlib.nullcontext, data=rows.batch(4).repeat())
    assert_alike(fresh(split, our_fit), fresh(alone, keras_fit), 1e-5)
    uneven = strategy.distribute_datasets_from_function(lambda _: rows.batch(2).concatenate(rows.batch(3)))
    with pytest.raises(ValueError, match="Give a plain dataset of global batches"):
        our_fit(regressor(), uneven)


def test_elements_with_no_common_rows_reach_the_model_as_they_are():
    def script(fit):
        model, data = regressor(), tf.data.Dataset.from_tensor_slices((X[:12].reshape(4, 3, 3), Y[:4, 0]))
        model.compile("sgd", lambda y, prediction: (y - tf.reduce_mean(prediction)) ** 2)
        return model, fit(model, data, epochs=2, validation_data=data.take(1))

    both(script)
    with pytest.raises(ValueError, match=r"add \.batch"):
        our_fit(regressor(), DATASET.unbatch())


def test_a_model_with_nothing_to_train_only_warns():
    class Switch(keras.Model):
        def call(self, x, training=False):
            return x if training else 0 * x

    model, data = Switch(), (np.ones((4, 1)), np.zeros((4, 1)))
    model.compile("sgd", "mse")
    with pytest.warns(UserWarning, match="does not have any trainable weights"):
        assert our_fit(model, *data, validation_data=data).history == {"loss": [1], "val_loss": [0]}


def test_from_keras_runs_eagerly_leaves_a_history_and_has_a_test_split():
    def eager_loss(y, prediction):
        return (prediction - y.numpy()) ** 2

    model = regressor()
    model.compile("sgd", eager_loss, run_eagerly=True)
    module, ours = Module.from_keras(model, (X, Y), test=(X[:4], Y[:4])), trainer(compile="auto", max_epochs=2)
    history = ours.fit(module)
    assert history.epoch == [0, 1] and model.history is history and int(model.optimizer.iterations.numpy()) == 2
    assert ours.evaluate(module, "test")["loss"] == approx(np.mean((model(X[:4]) - Y[:4]) ** 2))


def test_the_best_model_has_the_state_of_its_optimizer():
    history = fit(Module.from_keras(model := regressor("adam"), (X, Y), (X, Y)), batch_size=7, callbacks=[BestModel()])
    loaded = keras.saving.load_model(f"{history.run_dir}/best.keras").optimizer
    assert int(loaded.iterations.numpy()) == 2 and np.any(loaded.variables[-1].numpy())
    for saved, own in zip(loaded.variables, model.optimizer.variables, strict=True):
        np.testing.assert_array_equal(saved.numpy(), own.numpy())


def test_class_weights_for_the_label_of_each_frame():
    labels = np.array([[0, 0, 0, 1], [1, 1, 0, 0]])
    model = keras.Sequential([keras.Input((4, 1)), layers.Dense(2, "softmax", kernel_initializer="zeros")])
    model.compile(sgd(0.0), "sparse_categorical_crossentropy")
    history = fit(Module.from_keras(model, (np.ones((2, 4, 1)), labels), class_weight={0: 1, 1: 11}))
    assert history.history["loss"] == approx([np.log(2) * (5 + 3 * 11) / 8])


def test_sample_weights_by_name():
    def run(sample_weight):
        keras.utils.set_random_seed(0)
        inputs = keras.Input((3,))
        model = keras.Model(inputs, [layers.Dense(1, name="z")(inputs), layers.Dense(3, "softmax", name="a")(inputs)])
        model.compile("sgd", ["mse", "sparse_categorical_crossentropy"], weighted_metrics={"a": ["accuracy"]})
        return fit(Module.from_keras(model, (X, {"z": Y, "a": LABELS}, sample_weight))).history

    rising = np.arange(14.0)
    assert run({"a": rising, "z": rising[::-1]}) == run((rising[::-1], rising))
    with pytest.raises(ValueError, match=r"outputs are named \['z', 'a'\]"):
        run({"b": rising})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs training data"),
        ({"x": X, "y": Y[:5]}, "cardinality is ambiguous"),
        ({"x": DATASET, "y": Y}, "`y` should not be passed"),
        ({"x": DATASET, "validation_split": 0.5}, "only supported for tensors"),
        ({"x": X, "y": Y, "validation_split": 20}, "between 0 and 1"),
        ({"x": X, "y": Y, "validation_split": 0.99}, "not sufficient"),
        ({"x": X, "y": Y, "validation_freq": 0}, "validation_freq"),
        ({"x": X, "y": Y, "max_epochs": 2}, "takes epochs"),
        ({"x": X, "y": Y, "workers": 2}, "PyDataset"),
        ({"x": X, "y": Y, "devices": 2}, "in the scope of a strategy"),
    ],
)
def test_what_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        our_fit(regressor(), **arguments)


def test_habits_get_an_error_that_names_our_way():
    with pytest.raises(TypeError, match="fit_keras"):
        Trainer().fit(regressor())
    for name, ours in {"min_lr": "min_rate", "fast_dev_run": "check", "num_sanity_val_steps": "check"}.items():
        with pytest.raises(TypeError, match=ours):
            Trainer(**{name: 1})


def test_a_rate_that_is_changed_before_a_resume_wins_over_a_hooks():
    def rates(model, epochs):
        halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        return our_fit(model, X, Y, epochs=epochs, callbacks=[halving], run_dir="run").history["learning_rate"]

    assert rates(model := regressor(keras.optimizers.SGD(0.08)), 1) == pytest.approx([0.04])
    assert rates(model, 2) == pytest.approx([0.04, 0.02])  # As in a notebook: its optimizer now holds 0.04.
    assert rates(regressor(keras.optimizers.SGD(0.08)), 3) == pytest.approx([0.04, 0.02, 0.01])
    with pytest.warns(TrainerWarning, match="schedule has changed"):
        assert rates(regressor(keras.optimizers.SGD(0.1)), 4) == pytest.approx([0.04, 0.02, 0.01, 0.05])


def test_a_branch_numbers_its_epochs_as_its_parent_did():
    our_fit(regressor(), X, Y, epochs=4, initial_epoch=2, run_dir="a")
    options = {"epochs": 6, "run_dir": "b", "start_from": "a/from-epoch-2"}
    for wrong in (0, 4):
        with pytest.raises(ValueError, match=f"initial_epoch=2, and not {wrong}"):
            our_fit(regressor(), X, Y, initial_epoch=wrong, **options)
    assert our_fit(regressor(), X, Y, initial_epoch=2, **options).epoch == [4, 5]
