"""Hugging Face datasets, Grain, Arrow and polars, made here from arrays."""

import json

import numpy as np
import pytest
from helpers import Ids, Net, assert_same_run, crash, fit, regression
from streams import examples_of, read

datasets = pytest.importorskip("datasets")
grain = pytest.importorskip("grain")
pa = pytest.importorskip("pyarrow")
pl = pytest.importorskip("polars")

X, Y = regression(10)
FEATURES = dict(zip("abc", X.T, strict=True))


class Records(Net):
    def loss(self, batch, training):
        return super().loss((batch["x"], batch["y"]) if isinstance(batch, dict) else batch, training)


def table():
    return datasets.Dataset.from_dict({"x": X.tolist(), "y": Y.tolist()})


def records():
    return grain.MapDataset.source([{"x": x, "y": y} for x, y in zip(X, Y, strict=True)])


FORMS = {
    "a Dataset": table,
    "a Dataset with a transform": lambda: table().with_transform(lambda rows: rows),
    "columns of a Dataset": lambda: (table()["x"], table()["y"]),
    "an IterableDataset": lambda: table().to_iterable_dataset(2),
    "a MapDataset": records,
    "a MapDataset of batches": lambda: records().batch(4),
    "an IterDataset of batches": lambda: records().to_iter_dataset().batch(4),
    "Arrow": lambda: (pa.table(FEATURES), pa.chunked_array([Y[:3].tolist(), Y[3:].tolist()])),
    "polars": lambda: (pl.DataFrame(FEATURES), pl.Series(Y.tolist())),
}


@pytest.mark.parametrize("form", FORMS)
def test_same_batches_as_with_arrays(opened, form):
    stream = opened(FORMS[form], "val", batch_size=4)
    for _ in range(2):
        for start in (0, 4, 8):
            page = stream.take(1)
            batch = page.form.batch(page.tensors, page.start)
            x, y = (batch["x"], batch["y"]) if isinstance(batch, dict) else batch
            np.testing.assert_array_equal(x, X[start : start + 4], strict=True)
            np.testing.assert_array_equal(y, Y[start : start + 4], strict=True)
        assert page.ends_pass


def test_a_dataset_is_shuffled_and_resumed_as_arrays_are():
    options = {"batch_size": 4, "max_epochs": 2, "devices": 2}
    expected = fit(clean := Net((X, Y)), **options)
    crash(Records(table), 5, run_dir="run", checkpoint_every=2, **options)
    assert_same_run(module := Records(table), fit(module, run_dir="run", **options), clean, expected, 1e-6)


def stream_of_ids(shards=1):
    return datasets.Dataset.from_dict({"id": range(11)}).to_iterable_dataset(shards)


def mixed_streams():
    others = stream_of_ids().map(lambda row: {"id": row["id"] + 100})
    return datasets.interleave_datasets([stream_of_ids(), others], [0.5, 0.5], seed=1)


def shuffled():
    return grain.MapDataset.range(11).shuffle(seed=0)


def loader():
    sampler = grain.samplers.IndexSampler(11, shuffle=True, seed=0, num_epochs=1)
    return grain.DataLoader(data_source=grain.sources.RangeDataSource(0, 11, 1), sampler=sampler)


STREAMS = {
    "Hugging Face": stream_of_ids,
    "Hugging Face, mixed": mixed_streams,
    "Hugging Face, shuffled": lambda: stream_of_ids(2).shuffle(seed=0, buffer_size=4).map(lambda row: row),
    "Grain": lambda: shuffled().random_map(lambda id, rng: id + 100 * rng.integers(9), seed=1),
    "Grain, filtered": lambda: shuffled().filter(lambda id: id % 4),
    "Grain, endless": lambda: (
        shuffled().repeat().to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4))
    ),
    "Grain's DataLoader": loader,
}


@pytest.mark.parametrize("kind", STREAMS)
def test_every_place_is_found_again_at_any_batch_size(opened, kind):
    stream, states, batches = opened(STREAMS[kind]), [], []
    for _ in range(16):
        states.append(json.loads(json.dumps(stream.get_state())))
        batches += read(stream, 1)
    assert (states[2]["source"] is None) == (kind == "Hugging Face, shuffled")  # That state lacks its buffer.
    for place, size in [(2, 2), (4, 3), (6, 2), (8, 3)]:
        resumed = opened(STREAMS[kind], batch_size=size)
        resumed.set_state(states[place])
        found = examples_of(read(resumed, 5))
        assert found == examples_of(batches[place:])[: len(found)], place


@pytest.mark.parametrize("kind", ["Hugging Face, shuffled", "Grain"])
def test_each_epoch_has_a_new_order(opened, kind):
    stream = opened(STREAMS[kind], batch_size=11)
    first, second = ([id % 100 for id in batch[:-1]] for batch in read(stream, 2))
    assert sorted(first) == sorted(second) == list(range(11)) and first != second


def split_stream():
    rows = stream_of_ids(2).shuffle(seed=0, buffer_size=11)
    return rows.skip(4), [row["id"] for row in rows.take(4)]


def split_grain():
    rows = shuffled()
    return rows[4:].map(int), [rows[index] for index in range(4)]


@pytest.mark.parametrize("split", [split_stream, split_grain])
def test_a_split_of_a_shuffled_dataset_does_not_leak_in_later_epochs(opened, split):
    train, held_out = split()
    for batch in read(opened(lambda: train, batch_size=7), 4):
        assert sorted(batch[:-1] + held_out) == list(range(11))


def test_a_grain_split_still_gets_a_new_order_in_each_epoch(opened):
    assert len(set(map(tuple, read(opened(lambda: split_grain()[0], batch_size=7), 3)))) == 3


def test_a_column_of_bytes_keeps_its_trailing_zeros(opened):
    rows = [bytes([index, 0]) for index in range(6)]
    stream = opened(lambda: datasets.Dataset.from_dict({"record": rows}), "val")
    assert examples_of(read(stream, 3)) == [*rows, "end"]


def test_grain_resumes_without_reading_also_where_it_makes_the_batches():
    reads = []

    def data(size=1):
        return shuffled().map(lambda id: reads.append(id) or id).repeat().batch(size)

    options = {"max_steps": 30, "validate_every": 1}
    expected = fit(Ids(data), **options).history["id"]
    crash(Ids(data), 29, run_dir="run", checkpoint_every=28, **options)
    reads.clear()
    assert fit(Ids(data), run_dir="run", **options).history["id"] == expected
    assert len(reads) <= 6


def test_grain_with_another_batch_size_of_its_own_goes_on_from_the_same_example(opened):
    stream = opened(lambda: shuffled().batch(2), batch_size=None)
    read(stream, 2)
    resumed = opened(lambda: shuffled().batch(3), batch_size=None)
    resumed.set_state(stream.get_state())
    assert examples_of(read(resumed, 3)) == examples_of(read(stream, 4))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: datasets.Dataset.from_dict({"x": [[1], [2], [3], [4, 5]]}), r"\['x'\] of example 3 .* shape \(2,\)"),
        (lambda: datasets.Dataset.from_dict({"x": [1, 2, 3, None]}), r"\['x'\] of example 3 .* is None"),
        (lambda: pa.array([1, None, 3]), "missing value at row 1"),
        (lambda: pl.Series([1, 2, None]), "missing value at row 2"),
        (lambda: pl.DataFrame({"a": [1], "b": ["one"]}), r"text columns \['b'\]"),
    ],
)
def test_bad_rows_are_named(opened, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read(opened(data, "val"), 2)
