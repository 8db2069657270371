"""A pipeline with a saved iterator goes on from the same example, with another mix or another batch size."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from helpers import Ids, fit
from streams import examples_of, read

from trainer import TrainerWarning

Dataset = tf.data.Dataset


def source(number):
    return Dataset.range(10_000 * number, 10_000 * (number + 1)).shuffle(1).repeat()


def mix(weights, size=4):
    sources = [source(number) for number in range(len(weights))]
    return Dataset.sample_from_datasets(sources, [float(weight) for weight in weights]).batch(size)


def in_turns(opened, datasets, count):
    """The batches of each, which resumes from the one before."""
    state, turns = None, []
    for make in datasets:
        stream = opened(make)
        if state:
            stream.set_state(state)
        turns.append(read(stream, count))
        stream.commit()
        state = stream.get_state()
    return turns


@pytest.mark.parametrize(
    "weights",
    [
        [(9, 1), (1, 9)],
        [(1, 1, 1), (1, 0, 1), (0, 1, 1)],
        [(1, 1), (0, 1), (1, 1)],
        [(0, 1), (1, 1), (1, 1, 1)],
    ],
    ids=str,
)
def test_each_source_goes_on_from_its_own_place_when_the_weights_change(opened, weights):
    turns = in_turns(opened, [lambda each=each: mix(each) for each in weights], 60)
    sources, rows = np.divmod(np.ravel(turns), 10_000)
    for number in set(sources):
        assert rows[sources == number].tolist() == list(range((sources == number).sum()))
    for turn, each in zip(turns, weights, strict=True):
        shares = np.bincount(np.ravel(turn[10:]) // 10_000, minlength=len(each)) / 200
        assert shares == pytest.approx(np.divide(each, sum(each)), abs=0.12)


def test_a_source_that_takes_the_place_of_another_is_told(opened):
    with pytest.warns(TrainerWarning, match="read from its start"):
        in_turns(opened, [lambda: mix((1, 1, 0)), lambda: mix((1, 0, 1))], 2)


def test_a_mix_resumes_without_reading_what_is_past():
    reads = []

    def data():
        counted = source(0).map(
            lambda x: tf.reshape(tf.numpy_function(lambda x: reads.append(x) or x, [x], x.dtype), [])
        )
        return Dataset.sample_from_datasets([counted, Dataset.range(3).cache().repeat()]).batch(4)

    fit(Ids(data), max_steps=100, run_dir="run")
    reached = max(reads)
    reads.clear()
    fit(Ids(data), max_steps=101, run_dir="run")
    assert min(reads, default=reached) > reached - 30 > 100


@pytest.mark.parametrize("batches_first", [False, True])
def test_a_cache_that_is_repeated_resumes_within_one_round(opened, batches_first):
    reads = tf.Variable(0, dtype=tf.int64)

    def data():
        rows = Dataset.range(7).cache().map(lambda x: x + 0 * reads.assign_add(1)).shuffle(7)
        return rows.batch(2).repeat(20) if batches_first else rows.repeat(20).batch(2)

    read(stream := opened(data), 65)
    state, expected = stream.get_state(), read(stream, 20)
    reads.assign(0)
    (resumed := opened(data)).set_state(state)
    assert reads.numpy() <= 14
    assert read(resumed, 20) == expected


@pytest.mark.parametrize("reshape", [lambda x: tf.concat([x, x], 0), lambda x: x[x != 5]], ids=["more", "fewer"])
def test_a_map_that_changes_the_rows_of_a_batch_does_not_move_the_place(opened, reshape):
    def data():
        return Dataset.range(99).cache().repeat().batch(2).map(reshape)

    expected = [batch.tolist() for batch in data().take(15).as_numpy_iterator()]
    assert examples_of(in_turns(opened, [data] * 3, 5)) == expected


def test_a_mix_of_caches_that_is_down_to_one_source_resumes_with_no_warning(opened):
    def data(*weights):
        sources = [Dataset.range(first, first + 99).cache().repeat() for first in (0, 100)]
        return Dataset.sample_from_datasets(sources, weights).batch(2)

    rows = np.ravel(in_turns(opened, [lambda: data(0.5, 0.5), *[lambda: data(1.0, 0.0)] * 2], 10))
    assert rows[rows < 100].tolist() == list(range((rows < 100).sum()))


def noisy(rows):
    return rows.map(lambda x: tf.cast(x, tf.float32) + tf.random.uniform([]), 2)


BATCHED = {
    "one pass": lambda size: noisy(Dataset.range(99).shuffle(99)).batch(size),
    "repeated": lambda size: noisy(Dataset.range(9).shuffle(9).repeat()).batch(size).prefetch(3),
    "a static size": lambda size: Dataset.range(9).shuffle(9).repeat().batch(size, True).map(lambda x: -x),
    "a cache, repeated": lambda size: noisy(Dataset.range(9).cache().shuffle(9).repeat()).batch(size).prefetch(3),
    "a mix": lambda size: mix((1, 1), size),
}


@pytest.mark.parametrize("kind", BATCHED)
def test_another_batch_size_goes_on_from_the_same_example(opened, kind):
    sizes = [3, 6, 1] if kind == "one pass" else [4, 2, 7, 4]
    turns = in_turns(opened, [lambda size=size: BATCHED[kind](size) for size in sizes], 4)
    assert [np.shape(turn) for turn in turns] == [(4, size) for size in sizes]
    (whole,) = read(opened(lambda: BATCHED[kind](4 * sum(sizes))), 1)
    assert np.concatenate(turns, axis=None).tolist() == whole


def test_a_map_that_has_the_batch_size_built_in_is_replayed(opened):
    def data(size):
        return lambda: Dataset.range(99).repeat().batch(size, True).map(lambda x: x[:size])

    with pytest.warns(TrainerWarning, match="Reading up to the place"):
        assert np.concatenate(in_turns(opened, [data(4), data(2)], 3), axis=None).tolist() == list(range(18))


def test_a_finite_mix_still_ends_after_a_resume_that_follows_the_end_of_one_source(opened):
    def data():
        sources = [Dataset.range(40), Dataset.range(100, 102)]
        return Dataset.choose_from_datasets(sources, Dataset.range(2).repeat(), False).batch(2)

    def long_mix():
        return Dataset.sample_from_datasets([Dataset.range(99), Dataset.range(99)]).batch(2)

    read(stream := opened(long_mix), 2)
    assert "iterator" in stream.get_state()["source"]
    read(stream := opened(data), 8)
    state = stream.get_state()
    assert "iterator" not in state["source"]  # Loading it would hang.
    (resumed := opened(data)).set_state(state)
    assert examples_of(read(resumed, 14)) == [*range(14, 40), "end", 0, 100]


def shards(folder, first):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "train-0").write_text("".join(f"{first + row}\n" for row in range(999)))
    return tf.data.TextLineDataset([f"{folder}/train-0"]).map(tf.strings.to_number).repeat()


def test_sources_whose_files_have_the_same_names_keep_their_own_places(opened):
    def data(*weights):
        return lambda: Dataset.sample_from_datasets([shards("a", 0), shards("b", 1000)], weights).batch(4)

    turns = np.array(in_turns(opened, [data(0.5, 0.5), data(0.0, 1.0)], 20))
    assert turns[1, 10:].min() >= 1000
    assert turns[turns >= 1000].tolist() == list(range(1000, 1000 + (turns >= 1000).sum()))


def test_a_saved_iterator_does_not_read_on_in_the_files_of_another_folder(opened):
    with pytest.warns(TrainerWarning, match="Reading up to the place"):
        turns = in_turns(opened, [lambda: shards("a", 0).batch(2), lambda: shards("b", 1000).batch(2)], 2)
    assert np.ravel(turns).tolist() == [0, 1, 2, 3, 1004, 1005, 1006, 1007]


def test_a_saved_iterator_does_not_keep_rows_that_were_changed(opened):
    def data(label):
        return lambda: Dataset.from_tensor_slices([label] * 9).shuffle(9).repeat().batch(2)

    with pytest.warns(TrainerWarning, match="Reading up to the place"):
        assert in_turns(opened, [data(0), data(1)], 2)[1] == [[1, 1], [1, 1]]


@pytest.mark.parametrize("rounds", [lambda rows: rows, Dataset.cache, Dataset.repeat])
def test_a_shuffle_buffer_of_so_many_batches_keeps_its_order_with_another_batch_size(opened, rounds):
    def data(size):
        return lambda: rounds(Dataset.range(99).shuffle(8 * size, seed=1)).batch(size)

    turns = in_turns(opened, [data(4), data(2), data(3)], 4)
    assert np.concatenate(turns, axis=None).tolist() == examples_of(read(opened(data(4)), 9))


def test_another_size_of_batches_that_are_shuffled_whole_is_told(opened):
    with pytest.warns(TrainerWarning, match="shuffles whole batches"):
        in_turns(opened, [lambda size=size: Dataset.range(40).batch(size).shuffle(9) for size in (4, 2)], 2)
