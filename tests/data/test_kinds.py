"""Each kind of data trains, validates, predicts and resumes as the same examples in arrays do."""

import itertools
import json
import random
import warnings

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
from helpers import Crash, Ids, Mean, Net, assert_same_run, crash, fit, regression, sgd, trainer
from pytest import approx
from streams import Items, examples_of, in_batches, read

from trainer import TrainerWarning

X, Y = regression(10)


class Dense(Net):
    """Takes a batch in any of the shapes below."""

    def loss(self, batch, training):
        x, y = (batch["x"], batch["y"]) if isinstance(batch, dict) else batch
        return super().loss((dense(x), y), training)


def dense(x):
    if isinstance(x, tf.SparseTensor):
        return tf.ensure_shape(tf.sparse.to_dense(x), [None, 3])
    return x.to_tensor(shape=[None, 3]) if isinstance(x, tf.RaggedTensor) else x


class Again:
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


INDEXED = {
    "pairs by index": lambda: Items(10, lambda i: (X[i].astype(float), Y[i].tolist())),
    "dicts by index": lambda: Items(10, lambda i: {"x": tf.constant(X[i]), "y": Y[i]}),
    "inputs by index, targets in an array": lambda: (Items(10, lambda i: X[i]), Y),
    "a SciPy matrix": lambda: (scipy.sparse.csc_matrix(X.astype(float)), Y),
    "a sparse tensor": lambda: (tf.sparse.from_dense(X), Y),
    "a ragged tensor": lambda: {"x": tf.ragged.constant(X.tolist()), "y": Y},
}
EXAMPLES = {
    "a generator of examples": lambda: ((x, y) for x, y in zip(X, Y, strict=True)),
    "an iterable of examples": lambda: Again(lambda: ({"x": x, "y": y} for x, y in zip(X, Y, strict=True))),
}
BATCHES = {
    "a generator of batches": lambda: in_batches(4, X, Y),
    "lists with a weight of None": lambda: Again(lambda: ([x, y, None] for x, y in in_batches(4, X, Y))),
    "sparse batches": lambda: ((scipy.sparse.csr_array(x), y) for x, y in in_batches(4, X, Y)),
}
KINDS = INDEXED | EXAMPLES | BATCHES


@pytest.fixture(scope="module")
def on_arrays(tmp_path_factory):
    runs = {}
    for shuffle in (False, True):
        options = {"batch_size": 4, "max_epochs": 2, "shuffle": shuffle, "run_dir": str(tmp_path_factory.mktemp("run"))}
        runs[shuffle] = (module := Net((X, Y), (X, Y))), fit(module, **options)
    return runs


@pytest.mark.parametrize(("kind", "devices"), [*zip(KINDS, itertools.cycle([1, 2])), ("a ragged tensor", 1)])
def test_same_run_and_predictions_as_with_arrays(kind, devices, on_arrays):
    options = {"batch_size": None if kind in BATCHES else 4, "devices": devices}
    history = fit(module := Dense(KINDS[kind], KINDS[kind]), max_epochs=2, **options)
    assert_same_run(module, history, *on_arrays[kind in INDEXED], 1e-5)

    def call(batch):
        return module.model(dense(batch["x"] if isinstance(batch, dict) else batch[0]))

    assert trainer(**options).predict(module, KINDS[kind](), call=call) == approx(module.model(X).numpy(), abs=1e-6)


@pytest.mark.parametrize("kind", ["pairs by index", "a generator of examples"])
def test_on_a_tpu(kind, tpu, on_arrays):
    module = Dense(KINDS[kind], KINDS[kind])
    history = fit(module, max_epochs=2, batch_size=4, strategy=tpu.strategy(2), accelerator="auto")
    assert_same_run(module, history, *on_arrays[kind in INDEXED], 1e-5)


class Counting:
    """Keeps its own place, and an RNG that goes on from pass to pass."""

    def __init__(self):
        self.index, self.rng, self.reads = 0, random.Random(0), 0

    def __iter__(self):
        while self.index < 7:
            self.index += 1
            self.reads += 1
            yield self.rng.randrange(1000)
        self.index = 0

    def state_dict(self):
        return {"index": self.index, "rng": self.rng.getstate(), 0: b"\xff"}

    def load_state_dict(self, state):
        assert state[0] == b"\xff"
        self.index = state["index"]
        self.rng.setstate(state["rng"])


class Permuting:
    """Draws its order as it begins, and its state is only an index."""

    def __init__(self, noise):
        self.index, self.noise = 0, noise

    def __iter__(self):
        order = np.random.permutation(7)
        while self.index < 7:
            self.index += 1
            yield 1000 * order[self.index - 1] + (np.random.randint(self.noise) if self.noise else 0)
        self.index = 0

    def get_state(self):
        return self.index

    def set_state(self, index):
        self.index = index


class Sampling(Permuting):
    def __iter__(self):
        while self.index < 40:
            self.index += 1
            if np.random.random() < 0.5:
                yield self.index
        self.index = 0


class Resetting(Permuting):
    def __iter__(self):
        self.index = 0
        return self

    def __next__(self):
        if self.index == 7:
            raise StopIteration
        self.index += 1
        return self.index


@pytest.mark.parametrize(("kind", "noise"), [(Permuting, 0), (Permuting, 1000), (Sampling, 0), (Resetting, 0)])
def test_a_state_outlasts_what_an_iterable_does_as_it_begins(opened, kind, noise):
    expected, state, found = read(opened(lambda: kind(noise)), 14), None, []
    for _ in expected:
        stream = opened(lambda: kind(noise))
        if state:
            stream.set_state(state)
        found += read(stream, 1)
        state = json.loads(json.dumps(stream.get_state()))
        stream.close()
    assert found == expected


def with_own_rng():
    rng = np.random.default_rng(0)
    return Again(lambda: rng.permutation(7))


def noisy_generator():
    return (np.random.randint(1000) + random.randrange(1000) for _ in range(7))


RESUMABLE = {
    "by index": lambda: Items(7, lambda i: 1000 * i + np.random.randint(500) + random.randrange(500)),
    "by index, drawing now and then": lambda: Items(7, lambda i: np.random.randint(1000) if i == 3 else i),
    "a generator": noisy_generator,
    "its own RNG": with_own_rng,
    "its own state": Counting,
}


@pytest.mark.parametrize("kind", RESUMABLE)
def test_every_place_is_found_again_at_any_batch_size(opened, kind):
    stream, states, batches = opened(RESUMABLE[kind]), [], []
    for _ in range(13):
        states.append(stream.get_state())
        batches += read(stream, 1)
    assert batches[:4] != batches[4:8]
    for place, size in itertools.product((1, 3, 4, 6, 8), (2, 3)):
        resumed = opened(RESUMABLE[kind], batch_size=size)
        resumed.set_state(states[place])
        found = read(resumed, 3)
        examples = examples_of(found)
        assert examples == examples_of(batches[place:])[: len(examples)], (place, size)
        assert all(len(batch) == size or batch[-1] == "end" for batch in found[place == 1 :])
        resumed.close()


def test_a_state_is_saved_and_spares_the_reading():
    options = {"batch_size": 1, "max_epochs": 2, "validate_every": 1}
    expected = fit(Ids(Counting), **options).history["id"]
    crash(Ids(Counting), 13, run_dir="run", checkpoint_every=4, **options)
    assert fit(Ids(data := Counting()), run_dir="run", **options).history["id"] == expected
    assert data.reads == 1 + 2  # The first tells the shapes.


def test_data_is_called_again_for_each_pass_and_splits_in_the_same_way():
    calls = []

    class Split(Ids):
        def data(self, split):
            calls.append(split)
            rows = np.random.permutation(6)
            return (row for row in (rows[:4] if split == "train" else rows[4:]))

    options = {"batch_size": 1, "max_epochs": 3, "validate_every": 1}
    history = fit(Split(), **options).history
    assert history["id"] == history["id"][:4] * 3 and calls.count("train") == 3
    assert history["val_id"] == [(15 - sum(history["id"][:4])) / 2] * 12
    crash(Split(), 7, run_dir="run", checkpoint_every=3, **options)
    assert fit(Split(), run_dir="run", **options).history == history


def test_data_that_yields_splits_in_the_same_way_too_and_may_lack_a_split():
    class Split(Ids):
        def data(self, split):
            rows = np.random.permutation(20)
            yield from rows[:19] if split == "train" else rows[19:]

    class Unvalidated(Ids):
        def data(self, split):
            if split == "train":
                yield 3

    history = fit(Split(), batch_size=19, max_epochs=2).history
    assert 19 * np.array(history["id"]) + history["val_id"] == approx([190, 190])
    assert fit(Unvalidated(), batch_size=1).history["id"] == [3]


def test_endless_generators_train_by_steps_and_validate_on_their_first_batches():
    def endless():
        return (np.float32([step]) for step in itertools.count())

    history = fit(Ids(endless, endless), steps_per_epoch=3, max_epochs=2, validation_steps=2).history
    assert (history["id"], history["val_id"]) == ([1, 4], [0.5, 0.5])


def test_an_example_that_raises_is_named_and_the_run_goes_on_there():
    def load(index):
        if index == 5:
            raise Crash
        return index

    options = {"batch_size": 2, "shuffle": False, "validate_every": 1, "run_dir": "run"}
    with pytest.raises(Crash, match=r"example 5 of data\('train'\)"):
        fit(Ids(Items(8, load)), **options)
    assert fit(Ids(Items(8, int)), **options).history["id"] == [0.5, 2.5, 4.5, 6.5]


def odd(value, at=5):
    return Items(8, lambda i: {"x": value if i == at else np.ones(2)})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (odd(np.ones(3)), r"Part \['x'\] of example 5 of data\('train'\) has the shape \(3,\), where example 0 has"),
        (odd(None), "example 5 .* has None"),
        (odd([1, np.nan]), r"NaN or a missing value at example 5, part \['x'\]"),
        (odd(["a", "b"]), "example 5 .* where float32 was expected"),
        (Items(8, lambda i: 0.5 if i == 5 else i), "Example 5 .* is 0.5, where int64 was expected"),
        (Items(8, lambda i: (1, 2, 3) if i == 5 else (1, 2)), "Example 5 .* has 3 parts, where example 0 has 2"),
        (iter([[1], [2], [3], [4, 5]]), r"Example 3 .* has the shape \(2,\)"),
        (list(zip(X, Y, strict=True)), r"list of pairs.*np.stack, zip\(\*data\).*iter\(data\)"),
        ([{"x": x} for x in X], "list of dicts, each of which could be one example or one batch"),
        (scipy.sparse.csr_array([[1, 0], [0, np.nan]]), "NaN or a missing value at row 1"),
        (tf.ragged.constant([[1, 2], [], [np.nan]]), "NaN or a missing value at row 2"),
        ((Items(3, int), Y), r"\[0\] has 3, data\('train'\)\[1\] has 10"),
        (iter([]), "is empty"),
    ],
)
def test_bad_examples_are_named(opened, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read_all(opened(lambda: data, shuffle=False))


def read_all(stream):
    while not stream.take(9).ends_pass:
        pass


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([(X[0], 1)], "look like one example.*batch_size"),
        ([(X, Y), (X, Y, Y)], "Batch 1 .* has the parts"),
        ([{"x": X, "y": Y}, {"x": X, "weight": Y}], "Batch 1 .* has the parts"),
        ([(X, Y), (X, Y.astype(int))], "Keep to one type"),
    ],
)
def test_bad_batches_are_named(opened, batches, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read_all(opened(lambda: iter(batches), batch_size=None))


def test_a_generator_that_is_made_outside_data_is_refused_on_its_second_pass():
    with pytest.raises(ValueError, match=r"empty on pass 2.*inside data\(\)"):
        fit(Ids(iter([np.ones(2)])), max_epochs=2)


def test_a_list_of_records_and_text_and_a_buffer_that_is_filled_again(opened):
    records = [{"word": word, "count": count} for count, word in enumerate(["a", "é\0"])]
    batch = opened(lambda: records, shuffle=False).peek()
    assert (batch["word"].numpy().tolist(), batch["count"].numpy().tolist()) == ([b"a", "é\0".encode()], [0, 1])
    buffer = np.zeros(1)
    assert read(opened(lambda: Items(2, lambda i: np.add(0, i, out=buffer)), "val"), 1) == [[[0], [1], "end"]]


RECORDS = [b"a\0", b"\0\0", b"bc\0"]  # A serialized tf.train.Example often ends so.


@pytest.mark.parametrize(
    "data",
    [lambda: RECORDS, lambda: iter([RECORDS]), lambda: Items(1, lambda _: RECORDS), lambda: pd.Series([RECORDS])],
    ids=["a list", "a generator", "by index", "a Series of lists"],
)
def test_bytes_keep_their_trailing_zeros(opened, data):
    assert opened(data, "val", batch_size=None).peek().numpy().ravel().tolist() == RECORDS


def test_a_list_of_texts_with_their_labels_is_examples(opened):
    texts, labels = opened(lambda: [("good", 1), ("bad", 0)], "val").peek()
    assert (texts.numpy().tolist(), labels.numpy().tolist()) == ([b"good", b"bad"], [1, 0])


@pytest.mark.parametrize("wrap", [lambda batch: batch, lambda batch: iter([batch])], ids=["arrays", "a generator"])
def test_a_long_list_is_inputs_or_rows_as_the_targets_say(opened, wrap):
    matrix = np.arange(60).reshape(12, 5)
    inputs, _ = opened(lambda: wrap((list(matrix), np.ones(5))), "val", batch_size=None).peek()
    assert isinstance(inputs, tuple) and np.array_equal(inputs, matrix)
    rows, _ = opened(lambda: wrap((list(matrix), np.ones(12))), "val", batch_size=None).peek()
    assert np.array_equal(rows.numpy(), matrix)


def test_scalars_in_a_ready_made_batch_stay_scalars(opened):
    class Mixed(Sorted):
        def __getitem__(self, index):
            return X, 1, 0.5, True, b"a\0", np.float16(2), np.str_("b")

    _, *scalars = opened(Mixed, batch_size=None).peek()
    assert [each.numpy() for each in scalars] == [1, 0.5, True, b"a\0", 2, b"b"]
    assert [each.dtype.name for each in scalars] == ["int64", "float32", "bool", "string", "float16", "string"]


def test_ragged_rows_of_any_depth(opened):
    rows = [[["a"], []], [], [["b", "c"]], [[], ["d"], ["e"]]]
    ids, batch = opened(lambda: (np.arange(4), tf.ragged.constant(rows)), batch_size=4).peek()
    assert batch.to_list() == tf.ragged.constant([rows[i] for i in ids]).to_list()


def test_randomness_that_no_seed_reaches_is_told_of():
    rng = np.random.default_rng()
    with pytest.warns(TrainerWarning, match="different values each time that an example is read"):
        fit(Mean(Items(4, lambda i: rng.normal())))


class Sorted(keras.utils.PyDataset):
    def __init__(self, model=None):
        super().__init__()
        self.model, self.seen = model, []

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return np.float32([index])

    def on_epoch_end(self):
        if self.model:
            self.seen.append(self.model())


def test_the_batches_of_a_py_dataset_are_shuffled():
    ids = fit(Ids(Sorted(), Sorted()), max_epochs=2, validate_every=1).history["id"]
    assert sorted(ids[:8]) == sorted(ids[8:]) == list(range(8)) != ids[:8] != ids[8:]
    assert fit(Ids(Sorted()), shuffle=False, validate_every=1).history["id"] == list(range(8))


def test_on_epoch_end_of_a_py_dataset_sees_the_last_weights_of_the_epoch():
    module = Mean(dataset := Sorted(lambda: module.w))
    module.loss = lambda batch, training: -module.model(batch)
    fit(module, optimizer=sgd(1.0), max_epochs=3)
    assert dataset.seen == [8, 16, 24]


@pytest.mark.parametrize("data", [np.arange(8.0), Sorted()], ids=["arrays", "PyDataset"])
def test_a_stateful_rnn_gets_its_rows_in_order(data):
    class Recurrent(Ids):
        def build(self):
            return keras.Sequential([keras.Input((1, 1), batch_size=1), keras.layers.SimpleRNN(1, stateful=True)])

        def loss(self, batch, training):
            return {"loss": self.model(tf.reshape(batch, [1, 1, 1]))[:, 0], "id": batch}

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*batch_size has no effect")
        assert fit(Recurrent(data), batch_size=1, validate_every=1).history["id"] == list(range(8))
