"""Trainer.export and ExportSavedModel."""

import gc
import itertools
import json
import os
from pathlib import Path

import forks
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Everything, Mean, Net, files, fit, regression, sgd, trainer, weights
from pytest import approx

from callbacks import BestCheckpoint, ExportSavedModel, Lambda
from trainer import Module

X = regression()[0]
WORDS = np.array(["red green", "green blue", "blue", "red red blue"])


def served(path, *inputs):
    return tf.nest.map_structure(np.asarray, tf.saved_model.load(path).serve(*inputs))


def signature(path):
    specs = tf.saved_model.load(path).signatures["serving_default"].structured_input_signature[1]
    return {name: (spec.shape.as_list(), spec.dtype.name) for name, spec in specs.items()}


class Pictures(Mean):
    """Its model augments, and its loss leaves `training` out."""

    PIXELS = np.arange(6 * 16, dtype="uint8").reshape(6, 4, 4, 1)

    def __init__(self):
        super().__init__(self.PIXELS, self.PIXELS)

    def build(self):
        layers = [keras.layers.RandomFlip(), keras.layers.Flatten(), keras.layers.Dense(2)]
        return keras.Sequential([keras.Input((4, 4, 1), name="image"), *layers])

    def loss(self, batch, training):
        return self.model(batch)[:, 0]

    def scores(self, images):
        return {"best": tf.argmax(self.model(images), 1), "all": self.model(images)}


def test_no_verb_augments_and_serve_takes_the_types_of_both_the_data_and_the_input():
    fit(module := Pictures(), run_dir="run", callbacks=[ExportSavedModel(), ExportSavedModel("own", call="scores")])
    kernel, bias = module.model.get_weights()
    pixels = Pictures.PIXELS
    serve = tf.saved_model.load("run/saved_model").serve
    gc.collect()  # `serve` alone keeps the weights alive.
    for images in (tf.constant(pixels), pixels[:1], pixels + 0.5, tf.constant(pixels, tf.float32)):
        assert serve(images).numpy() == approx(np.reshape(images, (-1, 16)) @ kernel + bias, abs=1e-3)
    expected = pixels.reshape(6, 16) @ kernel + bias
    assert signature("run/saved_model") == {"image": ([None, 4, 4, 1], "uint8")}
    assert served("run/own", pixels)["all"] == approx(expected, abs=1e-3)
    assert trainer().predict(module, pixels, call=module.scores)["all"] == approx(expected, abs=1e-3)
    assert trainer().evaluate(module)["loss"] == approx(expected[:, 0].mean(), abs=1e-3)


class Texts(Mean):
    """The vocabulary is outside the model, and the batch is a dict with its labels."""

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.embedding = keras.layers.Embedding(6, 2)

        def call(self, batch):
            return tf.reduce_sum(self.embedding(batch["ids"]), 1)

    def __init__(self, words=WORDS):
        self.words, self.vectorizer = words, keras.layers.TextVectorization()

    def build(self):
        return self.Model()

    def data(self, split):
        if self.words is None:
            raise FileNotFoundError
        if split == "train":
            self.vectorizer.adapt(self.words)
            dataset = tf.data.Dataset.from_tensor_slices(self.words).batch(2, drop_remainder=True)
            return dataset.map(lambda text: {"ids": self.vectorizer(text), "label": tf.ones([2, 1])})

    def loss(self, batch, training):
        return (self.model(batch) - batch["label"]) ** 2

    def from_text(self, text):
        return self.model({"ids": self.vectorizer(text)})


def test_the_export_has_the_runs_vocabulary_and_needs_nothing_of_this_package():
    fit(module := Texts(), run_dir="run")
    expected = trainer().predict(module, WORDS[:3], call=module.from_text)
    run = trainer(run_dir="run")
    assert run.export(Texts(), "ids") == ["ids"]
    assert signature("ids") == {"ids": ([None, None], "int64")}
    assert run.predict(Texts(), "train")[:2] == approx(expected[:2])
    assert served("ids", {"ids": module.vectorizer(WORDS[:3])}) == approx(expected)

    module.words = np.array(["blue blue", "other words"])  # Its next `data` adapts to these.
    run.export(module, "adapted", call="from_text")
    assert served("adapted", WORDS[:3]) == approx(expected)

    run.export(Texts(None), "text", call="from_text", input_signature=[tf.TensorSpec([None], tf.string, "text")])
    code = (
        "import sys; sys.modules.update(trainer=None, callbacks=None, helpers=None); import tensorflow as tf\n"
        f"model = tf.saved_model.load('text').signatures['serving_default']; text = tf.constant({WORDS[:3].tolist()})\n"
        "print(model(text=text)['output_0'].numpy().tolist())"
    )
    Path("client.py").write_text(code)
    (output,), _ = forks.finish([forks.Process("client.py")])
    assert json.loads(output.splitlines()[-1]) == approx(expected)


def test_each_of_a_dict_of_models_takes_what_the_loss_gives_it():
    class Pair(keras.Model):
        def call(self, one, other, scale=1.0):
            return scale * (one - tf.cast(other, one.dtype))

    class Two(Net):
        def build(self):
            layers = [keras.Input((None,), dtype="int32"), keras.layers.Embedding(3, 1)]
            return {"table": keras.Sequential(layers), "pair": Pair()}

        def loss(self, batch, training):
            ids = tf.cast(batch[0] > 0, tf.int32)
            return self.model["pair"](self.model["table"](ids)[..., 0], other=ids, scale=2.0) ** 2

    fit(module := Two())
    assert trainer().export(module, "out/") == ["out-table", "out-pair"]
    assert served("out-table", [[2] * 7]).ravel() == approx([weights(module)[2]] * 7)
    assert served("out-pair", X, np.ones(X.shape, "int32")) == approx(2 * (X - 1))


@pytest.mark.parametrize("where", ["replicas", "tpu", "float16"])
def test_the_export_agrees_with_predict_wherever_the_module_was_trained(where, tpu):
    options = {"replicas": {"devices": 2}, "tpu": {"accelerator": "auto", "strategy": tpu.strategy(cores=2)}}
    options = options.get(where, {"precision": "mixed_float16"})

    def normal():
        return [keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]

    fit(module := Net(middle=normal), run_dir="run", callbacks=[ExportSavedModel()], **options)
    assert served("run/saved_model", X[:5]) == approx(trainer(**options).predict(module, X[:5]), abs=2e-3)
    assert signature("run/saved_model") == {"input_0": ([None, 3], "float32")}


def test_call_takes_the_inputs_or_else_the_whole_batch():
    fit(module := Everything())
    before = module.calls.numpy(), module.rmse.result().numpy(), weights(module).tolist()
    outputs, y = module.model(X).numpy(), regression()[1]

    def branching(x):
        if tf.size(x) > 0:
            return 2 * module.model(x)
        return x[:, :1]

    trainer().export(module, "inputs", call=branching)
    trainer().export(module, "batch", call=lambda batch: module.model(batch[0]) - batch[1])
    assert served("inputs", X) == approx(2 * outputs, abs=1e-5)
    assert served("batch", (X, y)) == approx(outputs - y, abs=1e-5)
    assert (module.calls.numpy(), module.rmse.result().numpy(), weights(module).tolist()) == before


def test_a_chosen_checkpoint_is_exported_and_the_module_keeps_its_weights():
    callbacks = [ExportSavedModel("best", checkpoint="best"), BestCheckpoint(), ExportSavedModel("last")]
    callbacks.append(Lambda(on_end=lambda run: run.module.model.w.assign_add(10.0)))
    run = trainer(run_dir="run", optimizer=sgd(0.25), max_epochs=3, checkpoint_every=1, callbacks=callbacks)
    run.fit(module := Mean([8.0], [6.0]))  # w is 4, 6 and 7.
    run.export(module, "first", checkpoint=1)
    run.export(Mean([8.0], [6.0]), "new", checkpoint="best")
    assert [served(path, [0.0]).item() for path in ("run/best", "run/last", "first", "new")] == [6, 17, 4, 6]
    assert module.w == 17


def test_no_folder_of_the_users_is_lost_and_no_half_export_is_left():
    fit(module := Mean([4.0]), optimizer=sgd(0.5))
    Path("mine/variables").mkdir(parents=True)
    Path("mine/notes.txt").write_text("mine")
    for path in ("mine", "mine/notes.txt"):
        with pytest.raises(FileExistsError, match="Name a new folder"):
            trainer().export(module, path)
    with pytest.raises(TypeError, match="name a module's method"):
        fit(untrained := Mean([4.0]), callbacks=[ExportSavedModel(call="serve")])
    assert untrained.w == 0

    trainer().export(module, "out/model")
    Path("out/model/notes.txt").write_text("mine")
    before, calls = files("out"), itertools.count()
    for call, error in [
        (lambda x: x + next(calls), "differs from the model's"),
        (lambda x: tf.numpy_function(np.sin, [x], tf.float32), "runs Python code"),
        (lambda x, y: x + y, "input_signature="),
        ("los", "Did you mean 'loss'"),
    ]:
        with pytest.raises(ValueError, match=error):
            trainer().export(module, "out/model", call=call)
        assert files("out") == before and os.listdir("out") == ["model"]

    trainer().export(module, "out/model", call=lambda x: module.model(x) + 1)
    assert served("out/model", [0.0]) == 5 and os.listdir("out") == ["model"]
    assert Path("out/model/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("path", ["../mine", "../mine/notes.txt", "."])
def test_a_hook_does_not_export_into_a_folder_of_the_users_either(path):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="Name a new folder"):
        fit(Mean([4.0]), run_dir="run", compile="eager", callbacks=[ExportSavedModel(path)])
    assert files("mine") == {Path("mine/notes.txt"): b"mine"} and not Path("run/saved_model.pb").exists()


def test_a_model_that_samples_is_exported_with_its_generator():
    class Noisy(Mean):
        def build(self):
            self.seed = keras.random.SeedGenerator(0)
            return super().build()

    fit(module := Noisy([0.0]))
    trainer().export(module, "out", call=lambda x: keras.random.normal(tf.shape(x), seed=module.seed))
    serve = tf.saved_model.load("out").serve
    assert serve([0.0]).numpy() == approx(keras.random.normal([1], seed=module.seed).numpy())
    assert serve([0.0]) != serve([0.0])


@pytest.mark.parametrize("has_validation", [False, True])
def test_a_hook_can_export_while_python_code_feeds_the_run(has_validation):
    class Draws(keras.utils.PyDataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return np.random.normal(size=2).astype("float32")

    def run(**options):
        fit(module := Mean(Draws, Draws if has_validation else None), max_epochs=2, **options)
        return module.w

    each_row = Lambda(on_validation=lambda run: run.export(f"step-{run.step}"))
    w = run(run_dir="run", callbacks=[each_row, ExportSavedModel()])
    assert served("run/step-4", [0.0]) == served("run/saved_model", [0.0]) == np.float32(w) == np.float32(run())


@pytest.mark.slow
def test_workers_export_once():
    Path("job.py").write_text(
        "import tensorflow as tf\n"
        "from helpers import Mean, trainer\n"
        "from callbacks import ExportSavedModel\n"
        "run = trainer(optimizer='sgd', schedule=0.5, run_dir='run', callbacks=[ExportSavedModel()])\n"
        "run.fit(module := Mean([1.0, 5.0]))\n"
        "run.export(module, 'trained')\n"
        "run.export(Mean([1.0, 5.0]), 'restored')\n"
        "assert tf.saved_model.load('restored').serve([0.0]) == 3\n"
    )
    outputs, codes = forks.run_cluster(2, "job.py", timeout=120)
    assert codes == [0, 0], outputs
    assert [served(path, [0.0]) for path in ("run/saved_model", "trained", "restored")] == [3, 3, 3]


def named_inputs():
    inputs = {"city": keras.Input((1,), dtype="string", name="city"), "size": keras.Input((2,), name="size")}
    (lookup := keras.layers.StringLookup(output_mode="one_hot")).adapt(["a", "b"])
    (scaling := keras.layers.Normalization()).adapt(X[:, :2])
    features = keras.layers.Concatenate()([lookup(inputs["city"]), scaling(inputs["size"])])
    return keras.Model(inputs, keras.layers.Dense(1)(features)), {"city": np.array([["a"], ["b"]]), "size": X[:2, :2]}


def listed_inputs():
    inputs = [keras.Input((3,)), keras.Input((1,))]
    return keras.Model(inputs, keras.layers.Dense(1)(inputs[0] * inputs[1])), [X[:4], X[:4, :1]]


def ragged_inputs():
    class Bag(keras.Model):
        def build(self, shape):
            self.table = self.add_weight((3, 1))

        def call(self, ids):
            return tf.reduce_sum(tf.gather(self.table, ids), 1)

    return Bag(), tf.ragged.constant([[0], [1, 2]])


@pytest.mark.parametrize("make", [named_inputs, listed_inputs, ragged_inputs])
def test_a_compiled_model_is_served_on_its_inputs_as_they_are(make):
    model, inputs = make()
    model.compile(loss="mse")
    rows = tf.nest.flatten(inputs)[0].shape[0]
    data = tf.data.Dataset.from_tensors((tuple(inputs) if isinstance(inputs, list) else inputs, np.ones((rows, 1))))
    fit(module := Module.from_keras(model, data))
    trainer().export(module, "ram://exports/model")
    expected = trainer().predict(module, data)
    assert served("ram://exports/model", inputs) == approx(expected, abs=1e-6)
    tf.io.gfile.rmtree("ram://exports")


def test_a_tilde_in_a_path_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    fit(module := Net(), max_steps=1, callbacks=[ExportSavedModel("~/during")])
    trainer().export(module, "~/after")
    assert sorted(path.parent.name for path in tmp_path.glob("home/*/saved_model.pb")) == ["after", "during"]
