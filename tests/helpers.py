"""Modules whose right answers are known by hand, and ways to read what a run left."""

import collections
import shutil
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from callbacks import Lambda
from trainer import Callback, Module, Trainer, Weighted
from trainer.fitting.saver import Saver

ROOT = Path(__file__).parents[1]
MODES = ["eager", "graph", "xla"]


def trainer(**options):
    return Trainer(**{"accelerator": "cpu", "compile": "graph", "progress": False, "seed": 0, **options})


def fit(module, **options):
    return trainer(**options).fit(module)


def sgd(rate=1.0, **options):
    return keras.optimizers.SGD(rate, **options)


class OneWeight(keras.Model):
    def __init__(self, start=0.0, regularizer=None, **options):
        super().__init__(**options)
        self.start = start
        self.w = self.add_weight(shape=(), initializer=keras.initializers.Constant(start), regularizer=regularizer)

    def call(self, y):
        return self.w + tf.zeros_like(y, tf.float32)


class Mean(Module):
    """Each example's loss is (w - y)**2. At rate 0.5, one step puts w at the mean of y."""

    def __init__(self, train=None, val=None, **model_options):
        self.splits, self.model_options = {"train": train, "val": val}, model_options

    def build(self):
        return OneWeight(**self.model_options)

    def loss(self, batch, training):
        if isinstance(batch, tuple):
            return Weighted((self.model(batch[0]) - batch[0]) ** 2, batch[1])
        return (self.model(batch) - batch) ** 2

    def data(self, split):
        data = self.splits.get(split)
        return data() if callable(data) else data

    @property
    def w(self):
        return float(self.model.w.numpy())


class Rate(Mean):
    """Each example's loss is -w, so w ends as the sum of the rates applied."""

    def __init__(self, train=1, val=None):
        super().__init__(np.zeros(train) if isinstance(train, int) else train, val)

    def loss(self, batch, training):
        return -self.model(batch)


class Ids(Mean):
    """Reports the mean of what it was given. With one id a batch and a row a step, the history is the order read."""

    def loss(self, batch, training):
        return {"loss": 0 * self.model(batch), "id": batch}


def falling(step):
    return 1.0 - 0.1 * step


def regression(rows=22, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 3)).astype("float32")
    return x, (x @ [[1.0], [-2.0], [0.5]] + 0.1 * random.normal(size=(rows, 1))).astype("float32")


class Net(Mean):
    """A small regression. `middle` makes the layers between the two dense ones."""

    def __init__(self, train=regression, val=None, middle=tuple):
        super().__init__(train, val)
        self.middle = middle

    def build(self):
        first, last = keras.layers.Dense(5, "tanh"), keras.layers.Dense(1, dtype="float32")
        return keras.Sequential([keras.Input((3,)), first, *self.middle(), last])

    def loss(self, batch, training):
        x, y = batch
        return keras.losses.mean_squared_error(y, self.model(x, training=training))


class Everything(Net):
    """Has each kind of state that a resumed run could forget."""

    def __init__(self, train=regression, val=lambda: regression(9, seed=1)):
        super().__init__(train, val, lambda: [keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)])

    def build(self):
        self.rmse = keras.metrics.RootMeanSquaredError()
        self.parts = {"seeds": [keras.random.SeedGenerator()], "generator": tf.random.Generator.from_seed(3)}
        self.calls = tf.Variable(0.0, trainable=False)
        return super().build()

    def loss(self, batch, training):
        x, y = batch
        if training:
            self.calls.assign_add(1.0)
            x += keras.random.normal(tf.shape(x), seed=self.parts["seeds"][0]) / self.calls
            x += 0.1 * (self.parts["generator"].normal(tf.shape(x)) + keras.random.normal(tf.shape(x)))
        prediction = self.model(x, training=training)
        self.rmse.update_state(y, prediction)
        return {"loss": (prediction - y) ** 2, "error": tf.abs(prediction - y)}


def weights(module):
    models = module.model.values() if isinstance(module.model, dict) else [module.model]
    return np.concatenate([np.ravel(weight.numpy()) for model in models for weight in model.weights])


def assert_same_run(module, history, expected_module, expected, tolerance=0):
    np.testing.assert_allclose(weights(module), weights(expected_module), rtol=tolerance, atol=tolerance)
    assert history.steps == expected.steps
    assert list(history.history) == list(expected.history)
    for name, values in expected.history.items():
        np.testing.assert_allclose(history.history[name], values, rtol=tolerance, atol=tolerance, err_msg=name)


class Crash(Exception):
    pass


class CrashAfter(Callback):
    """Raises after a step, before that step's validation and checkpoint."""

    def __init__(self, step):
        self.every = step

    def on_step(self, run):
        raise Crash


def crash(module, after, callbacks=(), **options):
    """Ends a run as SIGKILL would, with no last checkpoint."""
    try:
        with mock.patch.object(Saver, "rescue", lambda self, *_: self.finish()):
            fit(module, callbacks=[*callbacks, CrashAfter(after)], **options)
    except Crash:
        return
    raise AssertionError("The run ended before it could crash.")


def fit_and_crash_a_copy(module, after, callbacks=(), **options):
    """Trains in unbroken/, and leaves in run/ what SIGKILL after that step would. It spares `crash` a whole trace."""
    savers, make_saver = [], Saver.__init__

    def noting(saver, *arguments):
        make_saver(saver, *arguments)
        savers.append(saver)

    def copy(run):
        if run.step == after:
            savers[0].finish()
            run.writer.flush()
            shutil.copytree("unbroken", "run")

    with mock.patch.object(Saver, "__init__", noting):
        return fit(module, run_dir="unbroken", callbacks=[*callbacks, Lambda(on_step=copy, every=after)], **options)


def seeds_up_to(quick, count):
    """Parameters of a property test. Only `make test-long` goes past the first few."""
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(quick, count))]


def events(folder):
    for path in sorted(Path(folder).glob("events.*")):
        for record in tf.data.TFRecordDataset(str(path)):
            yield tf.compat.v1.Event.FromString(record.numpy())


def curves(folder):
    """{tag: [(step, value)]}, with every point that the files hold."""
    found = collections.defaultdict(list)
    for event in events(folder):
        for value in event.summary.value:
            if value.metadata.plugin_data.plugin_name == "scalars":
                found[value.tag].append((event.step, float(tf.make_ndarray(value.tensor))))
    return dict(found)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
