"""Reading ahead overlaps the steps, and changes no batch."""

import itertools
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from streams import Drawing, drawn, generated, read

from trainer import TrainerWarning
from trainer.backend import seeds
from trainer.data import advice

Dataset = tf.data.Dataset

DRAWING = {
    "generator": lambda: drawn().batch(2).prefetch(2),
    "Python's numbers": lambda: generated(lambda: (random.randrange(1000) for _ in range(7))).batch(2),
    "before a parallel map": lambda: drawn().map(lambda x: -x, num_parallel_calls=2).batch(2),
    "numpy_function": lambda: Dataset.range(4).map(lambda _: tf.numpy_function(numbers, [], tf.int64)).prefetch(2),
    "PyDataset": Drawing,
}


def numbers():
    return np.random.randint(1000, size=2)


@pytest.mark.parametrize("source", DRAWING)
def test_hooks_and_splits_each_have_their_own_random_numbers(opened, source):
    expected = read(opened(DRAWING[source]), 9)
    train, batches = opened(DRAWING[source]), []
    np.random.seed(5)
    hooks, vals = [], []
    for _ in range(3):
        batches += read(train, 3)
        with train.hold():
            hooks.append(np.random.random())
            with seeds.preserved():  # As `evaluate` does.
                val = opened(DRAWING[source], "val")
                vals.append(read(val, 4))
                val.close()
    assert batches == expected
    assert hooks == np.random.RandomState(5).random(3).tolist()
    assert vals[0] == vals[1] == vals[2] and vals[0][0] != expected[0]


@pytest.mark.parametrize("source", ["generator", "before a parallel map"])
def test_a_hook_may_iterate_over_the_training_dataset(opened, source):
    expected = read(opened(DRAWING[source]), 8)
    dataset = DRAWING[source]()
    train = opened(lambda: dataset)
    batches = read(train, 1)
    with train.hold():
        assert len(list(dataset)) == 4
    assert batches + read(train, 7) == expected


def test_a_variable_that_a_hook_assigns_reaches_the_very_next_batch(opened):
    level = tf.Variable(0, dtype=tf.int64)
    stream = opened(lambda: Dataset.range(9).repeat().map(lambda _: level + 0).batch(1).prefetch(5))
    for value in range(1, 5):
        assert read(stream, 3) == [[value - 1]] * 3
        with stream.hold():
            level.assign(value)


def test_a_variable_that_is_read_in_parallel_is_told_of_once_a_hook_changes_it(opened):
    level = tf.Variable(0, dtype=tf.int64)
    stream = opened(lambda: Dataset.range(9).map(lambda _: level + 0, num_parallel_calls=2).batch(1))
    read(stream, 1)
    with stream.hold():
        pass
    with pytest.warns(TrainerWarning, match="no defined step"), stream.hold():
        level.assign(1)


def test_what_a_hook_sets_in_python_arrives_two_batches_later_or_with_the_next_pass(opened):
    levels = [0]
    stream = opened(lambda: generated(lambda: (levels[-1] for _ in range(8))).batch(1).prefetch(5))
    batches = []
    for count in (3, 5, 2):
        batches += read(stream, count)
        with stream.hold():
            levels.append(len(levels))
    assert [batch[0] for batch in batches] == [0, 0, 0, 0, 0, 1, 1, 1, 2, 2]


def test_input_is_read_while_the_training_thread_is_elsewhere(opened):
    has_got_there = threading.Event()

    def records():
        for record in itertools.count():
            if record == 2:
                has_got_there.set()
            yield record

    assert opened(lambda: generated(records).batch(1)).take(1).count == 1
    assert has_got_there.wait(60)


@pytest.mark.parametrize("passes", [0, 2])
def test_the_next_pass_is_begun_early_only_where_no_hook_comes_between(opened, passes):
    Path("lines").write_text("old\n")
    stream = opened(lambda: tf.data.TextLineDataset("lines").batch(1), passes_without_hooks=passes)
    assert read(stream, 1) == [[b"old", "end"]]
    stream._reader.settle()
    Path("lines").write_text("new\n")
    assert read(stream, 2) == [[b"old" if passes else b"new", "end"], [b"new", "end"]]


def aligned():
    memory = np.zeros(32, np.int64)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + 1]


class Refilled(Drawing):
    buffer = aligned()

    def __getitem__(self, index):
        self.buffer[:] = index
        return self.buffer


@pytest.mark.parametrize("kind", ["PyDataset", "generator", "numpy_function"])
def test_a_buffer_may_be_filled_again(opened, kind):
    batches = Refilled()
    data = {
        "PyDataset": batches,
        "generator": Dataset.from_generator(
            lambda: (batches[index] for index in range(4)), output_signature=tf.TensorSpec([1], tf.int64)
        ),
        "numpy_function": Dataset.range(4).map(lambda i: tf.numpy_function(batches.__getitem__, [i], tf.int64)),
    }[kind]
    assert read(opened(lambda: data, shuffle=False), 4) == [[0], [1], [2], [3, "end"]]


def test_a_cache_file_survives_a_kill_and_may_be_shared(opened):
    Path("cache_0.lockfile").write_text("Created at: 1")
    cached = Dataset.range(6).cache("cache")
    train, val = opened(lambda: cached.take(4).batch(2)), opened(lambda: cached.skip(4).batch(2), "val")
    train.peek()
    assert read(val, 1) == [[4, 5, "end"]]
    assert read(train, 4) == [[0, 1], [2, 3, "end"]] * 2


@pytest.mark.parametrize("form", [np.asarray, lambda x: Dataset.from_tensor_slices(x).batch(2)])
def test_contents_tell_other_arrays(opened, form):
    sums = [opened(lambda x=x: form(x), "val", limit=1).describe().checksum() for x in ([1, 2], [1, 2], [1, 3])]
    assert sums[0] == sums[1] != sums[2]


def test_lost_shapes_get_advice(opened):
    assert "ensure_shape" in advice(opened(DRAWING["numpy_function"]), "data")[0]
    assert advice(opened(DRAWING["generator"]), "data") == []
