"""A pipeline with a saved iterator goes on from the same example, with another mix or another batch size."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import Ids, fit
from streams import read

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
