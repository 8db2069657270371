"""Data as users hold it gives the result of clean data, or is refused by name."""

import collections
import functools
import time

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import Ids, Mean, Net, assert_same_run, fit, regression, sgd, trainer
from pytest import approx

from trainer.data import examples

Dataset = tf.data.Dataset
X = np.float32([[0.5, 3, 1], [1.5, -2, 0], [2.25, 0, 1], [-1, 7, 0], [4, 1, 1]])
Y = np.float32([[1], [2], [3], [4], [5]])
FRAME = pd.DataFrame(
    {"a": X[:, 0].astype(float), "b": X[:, 1].astype(int), "c": X[:, 2].astype(bool)}, index=[*"vwxyz"]
)


class Slices(keras.utils.PyDataset):
    def __init__(self, batches, **options):
        super().__init__(**options)
        self.batches, self.hooks = batches, []

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]

    def on_epoch_begin(self):
        self.hooks.append("begin")

    def on_epoch_end(self):
        self.hooks.append("end")


def pairs():
    return [(X[i : i + 2].astype(float), Y[i : i + 2].tolist()) for i in (0, 2, 4)]


def memory_mapped():
    np.save("x.npy", X.astype(float))
    return np.load("x.npy", mmap_mode="r"), Y


FORMS = {
    "float64": lambda: (X.astype(float), Y.astype(float)),
    "Fortran order, big-endian, long double": lambda: (np.asfortranarray(X.astype(">f4")), Y.astype(np.longdouble)),
    "a strided view": lambda: (np.repeat(X, 2, 0)[::2], Y),
    "lists": lambda: (X.tolist(), Y.tolist()),
    "a list of rows": lambda: (list(X), Y),
    "a list for the pair": lambda: [X, Y],
    "a named tuple": lambda: collections.namedtuple("Pair", "x y")(X, Y),
    "tensors": lambda: (tf.constant(X, tf.float64), tf.constant(Y)),
    "objects": lambda: (X.astype(object), Y),
    "a memory map": memory_mapped,
    "a DataFrame of mixed columns": lambda: (FRAME, pd.DataFrame(Y)),
    "nullable and categorical columns": lambda: (FRAME.astype({"a": "Float64", "b": "category", "c": "boolean"}), Y),
    "a Series of rows": lambda: (pd.Series(list(X)), pd.Series(Y[:, 0])),
    "a float64 dataset": lambda: Dataset.from_tensor_slices((X.astype(float), Y.astype(float))).batch(2),
    "a generator": lambda: Dataset.from_generator(
        pairs, output_signature=(tf.TensorSpec([None, 3], tf.float64), tf.TensorSpec([None, 1]))
    ),
    "a PyDataset": lambda: Slices(pairs()),
    "a PyDataset in threads": lambda: Slices(pairs(), workers=3),
}


@functools.cache
def on_clean_data():
    return (clean := Net((X, Y))), fit(clean, batch_size=2, shuffle=False, max_epochs=2)


@pytest.mark.parametrize("form", FORMS)
def test_same_result_as_clean_data(form):
    batched = isinstance(FORMS[form](), Dataset | keras.utils.PyDataset)
    history = fit(module := Net(FORMS[form]), batch_size=None if batched else 2, shuffle=False, max_epochs=2)
    assert_same_run(module, history, *on_clean_data(), 1e-6)


@pytest.mark.parametrize("devices", [1, 2])
def test_nested_dicts_with_strings_and_a_list_of_inputs(devices):
    class Lengths(Mean):
        def loss(self, batch, training):
            lengths = tf.strings.length(batch["row"]["word"]) + tf.strings.length(batch["more"])
            return super().loss(tf.cast(lengths, tf.float32) + batch["row"]["x"] * tf.add_n(batch["inputs"]), training)

    frame = pd.DataFrame({"word": ["a", "é", "abc"], "x": [1.0, 2, 3]})
    module = Lengths({"row": dict(frame), "more": np.array(["", "", "abc"]), "inputs": [np.ones(3), np.ones(3)]})
    fit(module, optimizer=sgd(0.5), compile="auto", devices=devices)
    assert module.w == approx((1 + 2 + 3 + 3 + 2 * 6) / 3)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("kind", ["ragged", "sparse"])
@pytest.mark.parametrize("source", ["dataset", "PyDataset"])
def test_sparse_and_ragged_batches(source, kind, devices):
    class Tokens(Mean):
        def loss(self, batch, training):
            return super().loss(batch.values, training) if kind == "sparse" else (batch - self.model.w.value) ** 2

    ragged = tf.ragged.constant([[1.0, 1, 1], [9], [], [2, 4], [3]], tf.float64)
    whole = ragged.to_sparse() if kind == "sparse" else ragged
    dataset = Dataset.from_tensor_slices(whole).batch(4)
    module = Tokens(dataset if source == "dataset" else Slices(list(dataset)))
    history = fit(module, optimizer=sgd(0.5), accumulate=2, devices=devices, compile="auto")
    assert (module.w, history.history["loss"]) == (approx(3), approx([113 / 7]))


def test_ragged_arrays_of_any_number_of_rows_keep_their_uniform_axes():
    class Pairs(Mean):
        def loss(self, batch, training):
            assert batch.shape[1] == 2
            total = tf.reduce_sum(batch, [1, 2])
            return {"loss": 0 * self.model(total), "total": total}

    def pairs(count):  # Row i adds up to 3 * i.
        return tf.RaggedTensor.from_uniform_row_length(
            tf.ragged.constant([[float(row)] * length for row in range(count) for length in (1, 2)]), 2
        )

    fit(module := Pairs(pairs(5)), batch_size=3)
    for count in (5, 4, 2):
        module.splits["test"], reader = pairs(count), trainer(batch_size=3)
        assert reader.evaluate(module, "test")["total"] == approx(1.5 * (count - 1))
        totals = reader.predict(module, "test", call=lambda batch: tf.reduce_sum(batch, [1, 2]))
        assert totals.tolist() == [3 * row for row in range(count)]


@pytest.mark.parametrize("source", ["dataset", "PyDataset"])
def test_many_lengths_take_a_bounded_number_of_traces(source):
    traces = []

    class Counting(Mean):
        def loss(self, batch, training):
            traces.append(batch)
            return super().loss(batch, training)

    dataset = Dataset.range(1, 41).map(lambda n: tf.fill([1 + n % 3, n], 2.0))
    module = Counting(dataset if source == "dataset" else Slices([batch.numpy() for batch in dataset]))
    assert fit(module, compile="auto", optimizer=sgd(0.5)).steps == [40]
    assert module.w == approx(2) and len(traces) <= 3


def test_a_py_dataset_hears_of_each_epoch():
    fit(Net(dataset := Slices(pairs())), max_epochs=2)
    assert dataset.hooks == ["begin", "end"] * 2


def test_each_epoch_has_every_example_once_in_a_new_order():
    ids = fit(Ids(np.arange(20)), batch_size=1, validate_every=1, max_epochs=2).history["id"]
    assert sorted(ids[:20]) == sorted(ids[20:]) == list(range(20))
    assert list(range(20)) != ids[:20] != ids[20:]


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_arrays_that_stream_from_the_host_give_the_same_bits(mode, monkeypatch):
    options = {"batch_size": 4, "max_epochs": 2, "compile": mode}
    expected = fit(resident := Net(regression(45), regression(9)), **options)
    monkeypatch.setattr(examples, "RESIDENT_BYTES", 0)
    monkeypatch.setattr("trainer.backend.devices.Hardware.page_bytes", 3 * 4 * 16)
    history = fit(streamed := Net(regression(45), regression(9)), **options)
    assert_same_run(streamed, history, resident, expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, Y[:4]), r"different lengths: data\('train'\)\[0\] has 5, data\('train'\)\[1\] has 4"),
        ((X[:0], Y[:0]), "is empty"),
        (Dataset.from_tensor_slices((X[:0], Y[:0])).batch(1), "is empty"),
        (None, r"data\('train'\) returned None"),
        ((X, None), r"\[1\] is None"),
        ("train.csv", "is a str, which is not an array"),
        ((np.where(X == 7, np.nan, X), Y), r"\[0\] has NaN or a missing value at row 3, column 1"),
        ((FRAME.assign(b=[1, None, 3, 4, 5]), Y), r"'b'\) has NaN or a missing value at row 1"),
        ((FRAME.assign(b=list("abcde")), Y), r"text columns \['b'\].*dict\(frame\)"),
        ((pd.Series(pd.date_range("2020", periods=5)), Y), "datetime64"),
        (([[1.0], [1.0, 2.0]], [1, 2]), "differ in shape"),
        ((["a", None], [1, 2]), "NoneType, str"),
        (([np.nan, "a"], [1, 2]), "float, str"),
        (([["a"], ["b", "c"]], [1, 2]), "differ in shape"),
        ((np.ma.masked_equal(X, 7), Y), "masked array"),
        ([Y, Y], "rows or separate inputs"),
        (Dataset.from_tensor_slices((X, Y)), "never batched"),
        (Dataset.from_tensor_slices((X, Y[:, 0])), "never batched"),
        (Dataset.from_tensor_slices((X, Y)).batch(2).repeat(), "endless.*steps_per_epoch"),
        (Dataset.from_tensor_slices((X, Y)).batch(2).repeat().filter(lambda x, y: True), "endless"),
    ],
)
def test_refused_by_name(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(Net(data))


def test_endless_validation_and_a_spent_generator_are_refused():
    with pytest.raises(ValueError, match=r"data\('val'\) is endless"):
        fit(Ids([1], Dataset.range(1).batch(1).repeat()))
    once = iter([[1]])
    with pytest.raises(ValueError, match="empty on pass 2"):
        fit(Ids(Dataset.from_generator(lambda: once, output_signature=tf.TensorSpec([1]))), max_epochs=2)


def test_data_is_asked_for_once_a_split():
    calls = []
    module = Ids(lambda: calls.append("train") or [1], lambda: calls.append("val") or [2])
    trainer(max_epochs=3).fit(module)
    assert calls == ["train", "val"]


@pytest.mark.parametrize("labels", [np.float32([1, 2, 9]), np.int64([1, 2, 9]), np.float32([[1], [2], [9]])])
@pytest.mark.parametrize("keys", [(0, 1), "xy"])
def test_a_short_last_batch_keeps_its_parts_apart(labels, keys):
    class Product(Mean):
        def loss(self, batch, training):
            x, y = (tf.reshape(tf.cast(batch[key], tf.float32), [-1]) for key in keys)
            return super().loss(x * y, training)

    parts = np.float32([1, 1, 2]), labels
    dataset = Dataset.from_tensor_slices(dict(zip(keys, parts, strict=True)) if keys == "xy" else parts).batch(2)
    fit(module := Product(dataset), optimizer=sgd(0.5), accumulate=2)
    assert module.w == approx((1 + 2 + 18) / 3)


def test_a_list_of_two_inputs_stays_one_in_a_batch_of_two_rows():
    class Difference(Mean):
        def loss(self, batch, training):
            (first, second), y = batch
            return super().loss((first - second)[:, 0] + y, training)

    batches = [([np.full((rows, 3), 5.0), np.ones((rows, 3))], np.ones(rows)) for rows in (3, 2)]
    fit(module := Difference(Slices(batches)), optimizer=sgd(0.5), accumulate=2)
    assert module.w == approx(5)


def test_a_module_may_keep_an_archive_that_is_closed():
    np.savez("data.npz", y=[4.0])
    with np.load("data.npz") as archive:
        module = Mean(archive["y"])
        module.archive = archive
    fit(module, optimizer=sgd(0.5))
    assert module.w == 4


def test_columns_in_another_order_are_refused_also_after_a_restart():
    turned = FRAME[["b", "a", "c"]]
    with pytest.raises(ValueError, match=r"data\('val'\).*frame\[\['a', 'b', 'c'\]\]"):
        fit(Net((FRAME, Y), (turned, Y)))
    fit(module := Net((FRAME, Y)), run_dir="run")
    with pytest.raises(ValueError, match="another order"):
        trainer(run_dir="run").predict(Net(), turned)
    assert trainer(run_dir="run").predict(Net(), FRAME) == approx(module.model(X).numpy())


@pytest.mark.parametrize("dtype", [">f8", "float16", "uint8", "int64", "bool"])
@pytest.mark.parametrize("options", [{"compile": "xla"}, {"devices": 2}], ids=str)
def test_a_large_array_is_copied_in_parts(dtype, options, monkeypatch):
    monkeypatch.setattr(examples, "_CHUNK_BYTES", 16)
    values = np.asfortranarray((np.arange(69).reshape(23, 3) % 7).astype(dtype))
    module = Mean(values)
    module.loss = lambda batch, training: (module.model(batch) - tf.cast(batch, tf.float32)) ** 2
    fit(module, optimizer=sgd(0.5), **options)
    assert module.w == approx(values.astype(float).mean())


def test_loading_ahead_does_not_change_the_seeds_of_layers_that_are_built_late():
    class Late(keras.Model):
        def build(self, shape):
            time.sleep(0.05)  # Lets the loader get ahead.
            self.dense = keras.layers.Dense(1)

        def call(self, x):
            return self.dense(x)

    loaded, plain = Net(Slices(pairs())), Net((X, Y))
    loaded.build = plain.build = Late
    assert_same_run(loaded, fit(loaded, shuffle=False), plain, fit(plain, batch_size=2, shuffle=False), 1e-6)
