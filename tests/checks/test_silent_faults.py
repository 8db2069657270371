"""What other trainers get wrong in silence gives the right answer here, or is told."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, Net, OneWeight, fit, sgd, trainer

from callbacks import Lambda
from trainer import Scheduled, TrainerWarning, Weighted

EAGER = {"compile": "eager"}


@pytest.mark.parametrize("options", [{"compile": "xla"}, {"devices": 2, "accumulate": 2}], ids=str)
def test_negative_weights_are_told_once_in_whichever_batch(options):
    module = Mean((np.ones(8), np.array([1, 0, 1, 1, 1, 1, 1, -2])))
    with pytest.warns(TrainerWarning, match="'loss' from loss.. has negative weights") as told:
        fit(module, batch_size=2, shuffle=False, max_epochs=2, **options)
    assert len(told) == 1


def test_negative_weights_are_told_in_validation():
    with pytest.warns(TrainerWarning, match="negative weights"):
        fit(Mean(([1.0], [1.0]), ([1.0, 1.0], [3.0, -1.0])), **EAGER)


class Graphs(Mean):
    """A batch is one graph: the values of its nodes, and one label."""

    reduce = staticmethod(tf.reduce_mean)

    def loss(self, batch, training):
        return self.reduce(0 * self.model(batch[1]) + batch[1])

    def data(self, split):
        graphs = [(np.ones(size), [size]) for size in (1, 9)]
        signature = tf.TensorSpec([None]), tf.TensorSpec([None])
        return tf.data.Dataset.from_generator(lambda: graphs, output_signature=signature) if split == "train" else None


def test_a_scalar_loss_on_parts_that_differ_in_rows_is_told_and_one_for_each_example_is_right():
    with pytest.warns(TrainerWarning, match="differ in their number of rows"):
        fit(Graphs())
    module = Graphs()
    module.reduce = tf.identity
    assert fit(module, **EAGER).history["loss"] == [5]


class Times(Mean):
    def build(self):
        times = keras.Input((2,), dtype="float64")
        gap = keras.layers.Lambda(lambda pair: pair[:, 1:] - pair[:, :1], dtype="float64")(times)
        return keras.Model(times, keras.layers.Dense(1, kernel_initializer="ones")(gap))

    def loss(self, batch, training):
        times, targets = batch
        return self.model(times) - targets


@pytest.mark.parametrize("kind", ["arrays", "dataset"])
def test_float64_reaches_a_model_that_asks_for_it_and_its_targets_still_meet_float32_outputs(kind):
    data = 1.7e9 + np.array([[0, 10.0], [0, 30.0]]), np.zeros((2, 1))
    if kind == "dataset":
        data = tf.data.Dataset.from_tensor_slices(data).batch(2)
    verbs, module = trainer(optimizer=sgd(0.0), compile="graph" if kind == "arrays" else "eager"), Times(data, data)
    history = verbs.fit(module).history
    assert history["loss"] == history["val_loss"] == [20]
    assert verbs.predict(module, data).tolist() == [[10], [30]]


class Summing(Mean):
    """Its state is the sum of the inputs so far."""

    def build(self):
        ones = {"kernel_initializer": "ones", "recurrent_initializer": "ones"}
        recurrent = keras.layers.SimpleRNN(1, None, stateful=True, unroll=True, **ones)
        return keras.Sequential([keras.Input(batch_shape=(2, 1, 1)), recurrent])

    def loss(self, batch, training):
        return self.model(batch)


def test_a_stateful_rnn_keeps_its_state_across_validation_and_is_refused_on_replicas():
    data, options = (np.ones((6, 1, 1)), np.full((4, 1, 1), 10.0)), {"optimizer": sgd(0.0), "batch_size": 2}
    history = fit(Summing(*data), validate_every=1, **options).history
    assert (history["loss"], history["val_loss"]) == ([1, 2, 3], [15, 15, 15])
    with pytest.raises(ValueError, match=r"is stateful.*devices=1"):
        fit(Summing(*data), devices=2, **options)


def test_an_embedding_id_out_of_range_is_told_in_evaluate_and_predict_under_xla():
    class Lookup(Mean):
        def build(self):
            return keras.Sequential([keras.layers.Embedding(3, 1)])

        def loss(self, batch, training):
            return self.model(batch) ** 2

    module = Lookup([0, 2])
    fit(module, **EAGER)
    module.splits["test"] = [2, 999]
    with pytest.warns(TrainerWarning, match="id out of range"):
        assert np.isnan(trainer(compile="xla").evaluate(module, "test")["loss"])
    with pytest.warns(TrainerWarning, match="id out of range"):
        assert np.isnan(trainer(compile="xla").predict(module, [2, 999])).tolist() == [[False], [True]]


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_the_running_results_of_compute_metrics_are_told(mode):
    class Compiled(Net):
        def build(self):
            model = super().build()
            model.compile(loss="mse", metrics=["mae"])
            return model

        def loss(self, batch, training):
            x, y = batch
            prediction = self.model(x)
            return self.model.compute_metrics(x, y, prediction) | {"loss": (prediction - y) ** 2}

    with pytest.raises(TrainerWarning, match="running result as 'mae'"):
        fit(Compiled(), compile=mode)


class Doubling(keras.Layer):
    def build(self, shape):
        self.seen = keras.metrics.Mean()

    def call(self, x):
        self.seen.update_state(x)
        return 2 * x


@pytest.mark.parametrize(
    ("count", "options", "expected"),
    [(2, {"devices": 2}, {"seen/0": 2, "seen/1": 4}), (1, EAGER, {"model/seen": 2})],
    ids=["numbered", "beside a value of its name"],
)
def test_metrics_that_layers_keep_are_reported(count, options, expected):
    class Chain(OneWeight):
        def call(self, x):
            for layer in self.chain:
                x = layer(x)
            return super().call(x)

    class Keeping(Mean):
        def build(self):
            model = Chain()
            model.chain = [Doubling() for _ in range(count)]
            return model

        def loss(self, batch, training):
            return {"loss": self.model(batch), "seen": batch}

    history = fit(Keeping([1.0, 3.0], [10.0, 30.0]), max_epochs=2, **options).history
    for name, mean in expected.items():
        assert (history[name], history[f"val_{name}"]) == ([mean] * 2, [10 * mean] * 2)


def test_python_state_that_loss_changes_at_each_call_is_told_and_a_cache_is_not():
    class Counting(Mean):
        n = 0

        def build(self):
            self.counts, self.outputs, self.shapes, self.rank = {"steps": 0}, [], [], 0
            return super().build()

        def loss(self, batch, training):
            self.n += 1
            self.counts["steps"] += 1
            self.outputs.append(batch)
            self.shapes.append(batch.shape)
            self.rank, self.latest = batch.shape.rank, batch
            return super().loss(batch, training)

    with pytest.warns(TrainerWarning) as told:
        fit(Counting([1.0]))
    names = sorted(str(warning.message).split()[2] for warning in told)
    assert names == ["module.counts['steps'],", "module.n,", "module.outputs,"]


def test_python_state_that_an_update_counts_in_is_told_and_a_switch_is_not():
    class Counting:
        def __init__(self):
            self.calls = 0

        def __call__(self, step):
            for step.module.task in (0, 1):
                gradients = step.gradients()
            step.apply(gradients)
            step.module.n += 1
            self.calls += 1

    module = Mean([1.0])
    module.n = module.task = 0
    with pytest.warns(TrainerWarning) as told:
        fit(module, update=Counting())
    assert sorted(str(warning.message).split()[3] for warning in told) == ["Counting.calls,", "module.n,"]


class Configured(Mean):
    size, notes = 1, 0

    def build(self):
        self.factors, self.beta = {"fit": 1.0}, Scheduled(1.0)
        return super().build()

    def loss(self, batch, training):
        return self.factors["fit"] * self.beta * super().loss(batch, training)

    def data(self, split):
        self.rows = np.ones(4)
        return self.rows[: self.size]


@pytest.mark.parametrize(
    ("change", "mode", "message"),
    [
        (lambda module: setattr(module, "size", 2), "eager", r"module.size, but data\(\) has read it"),
        (lambda module: module.factors.update(fit=2), "graph", r"module.factors, but loss\(\) has read it"),
        (lambda module: setattr(module, "beta", 0.5), "eager", "module.beta, a Scheduled"),
        (lambda module: setattr(module.beta, "schedule", 0.5), "eager", "module.beta, a Scheduled"),
        (lambda module: module.beta.variable.assign(0.5), "eager", "module.beta, a Scheduled"),
        (lambda module: module.beta.assign(0.5), "eager", "cannot be assigned"),
    ],
)
def test_a_change_by_a_hook_that_can_have_no_effect_is_told(change, mode, message):
    with pytest.raises((TrainerWarning, ValueError, TypeError), match=message):
        fit(Configured(), compile=mode, callbacks=[Lambda(on_start=lambda run: change(run.module))])


def test_a_hook_may_take_notes_and_evaluate():
    def act(run):
        run.module.notes = trainer(**EAGER).evaluate(run.module)["loss"]

    fit(module := Configured(), optimizer=sgd(0.25), callbacks=[Lambda(on_epoch_end=act)], **EAGER)
    assert module.notes == 0.25


def test_methods_that_only_another_framework_would_call_are_told_unless_something_calls_them():
    class Ported(Mean):
        def loss(self, batch, training):
            return self.training_step(batch)

        def training_step(self, batch):
            return super().loss(batch, True)

        def nothing(self, *arguments):
            pass

        configure_optimizers = validation_step = on_step = nothing
        step = update = predict = on_device = nothing

    with pytest.warns(TrainerWarning, match="is never called") as told:
        fit(Ported([1.0]), **EAGER)
    names = [str(warning.message).split()[0] for warning in told]
    assert names == ["Ported.configure_optimizers", "Ported.on_step", "Ported.validation_step"]
    fit(Ported([1.0]), callbacks=[Lambda(on_end=lambda run: run.module.on_step())], **EAGER)


def test_two_seeded_fits_in_two_threads_are_told():
    def fit_on_another_thread(run):
        thread = threading.Thread(target=lambda: fit(Mean([1.0]), **EAGER))
        thread.start()
        thread.join()

    with pytest.warns(TrainerWarning, match="Another thread is in fit"):
        fit(Mean([1.0]), callbacks=[Lambda(on_end=fit_on_another_thread)], **EAGER)


def test_weights_of_zero_are_no_fault():
    module = Mean(([1.0, 5.0], [1.0, 0.0]))
    module.loss = lambda batch, training: Weighted((module.model(batch[0]) - batch[0]) ** 2, batch[1]) - 1
    fit(module, optimizer=sgd(0.5), **EAGER)
    assert module.w == 1
