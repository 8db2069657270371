"""A stream's state leads back to the very batches, however far the reader had got and however it ended."""

import gc
import threading
import warnings

import numpy as np
import pytest
import tensorflow as tf
from helpers import Crash
from streams import Drawing, drawn, generated, read

from trainer import TrainerWarning
from trainer.data import reader

Dataset = tf.data.Dataset


SOURCES = {
    "arrays": lambda: np.arange(7),
    "shuffle": lambda: Dataset.range(7).shuffle(7).batch(2),
    "inner repeat": lambda: Dataset.range(3).shuffle(3).repeat(2).batch(1),
    "shuffle, repeat": lambda: Dataset.range(7).shuffle(7).repeat().batch(2),
    "shuffle, batch, repeat": lambda: Dataset.range(7).shuffle(7).batch(2).repeat(),
    "the same with Python": lambda: (
        Dataset.range(7).shuffle(7).batch(2).repeat().map(lambda x: tf.numpy_function(np.negative, [x], tf.int64))
    ),
    "two shuffles in turn": lambda: (
        Dataset.range(5).shuffle(5).concatenate(Dataset.range(4).shuffle(4)).repeat().batch(2)
    ),
    "cache, shuffle, repeat": lambda: Dataset.range(7).cache().shuffle(7).repeat().batch(2),
    "generator": lambda: drawn().batch(2).prefetch(2),
    "generator, parallel map": lambda: drawn().map(lambda x: -x, num_parallel_calls=2).batch(2),
    "generator, repeat": lambda: drawn().repeat().batch(2),
    "PyDataset": Drawing,
    "PyDataset in threads": lambda: Drawing(workers=2),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_place_is_found_again(opened, source):
    expected = read(opened(SOURCES[source]), 17)
    stream, states = opened(SOURCES[source]), {}
    stream.peek()
    for place in range(9):
        stream.commit()
        states[place] = stream.get_state()
        read(stream, 1)
    read(stream, 5)
    states |= {14 - unread: stream.get_state(unread) for unread in (2, 5)}
    for place in (0, 3, 4, 6, 8, 9, 12):
        resumed = opened(SOURCES[source])
        if place % 3 == 0:
            resumed.peek()
        resumed.set_state(states[place])
        assert read(resumed, 5) == expected[place : place + 5], place
        resumed.close()


def test_an_interleave_that_may_lose_its_order_keeps_it(opened):
    def rows(first):  # The first is slow.
        gaps = tf.cast(first == 0, tf.int64) * 2000 + 1
        return Dataset.range(4 * gaps).filter(lambda row: row % gaps == 0).map(lambda row: first + row // gaps)

    def data():
        return Dataset.range(0, 8, 4).interleave(rows, 2, num_parallel_calls=2, deterministic=False).batch(8)

    assert read(opened(data), 1) == [[0, 4, 1, 5, 2, 6, 3, 7, "end"]]


def test_a_pass_that_has_begun_outlasts_a_resume_and_the_garbage_collector(opened):
    def data():
        return generated(lambda: range(6)).batch(1)

    read(stream := opened(data), 1)
    (resumed := opened(data)).peek()
    resumed.set_state(stream.get_state())
    gc.collect()
    assert read(resumed, 5) == [[1], [2], [3], [4], [5, "end"]]


def test_good_batches_come_before_the_very_exception_and_a_resume_goes_on_there(opened):
    error = Crash("record 5")

    def records(broken):
        for record in range(8):
            if record == 5 and broken:
                raise error
            yield record

    stream = opened(lambda: generated(lambda: records(True)).batch(2).prefetch(2))
    assert read(stream, 2) == [[0, 1], [2, 3]]
    with pytest.raises(Crash) as caught:
        stream.take(9)
    assert caught.value is error
    resumed = opened(lambda: generated(lambda: records(False)).batch(2).prefetch(2))
    resumed.set_state(stream.get_state())
    assert read(resumed, 2) == [[4, 5], [6, 7, "end"]]


@pytest.mark.parametrize("saved_at", [1, 8])
def test_a_mended_record_is_read_again_though_the_iterator_has_passed_it(opened, saved_at):
    def data(text):
        records = Dataset.from_tensor_slices([*map(str, range(20)), text, "21"])
        return records.map(tf.strings.to_number).repeat().batch(2).prefetch(4)

    stream = opened(lambda: data("twenty"))
    read(stream, saved_at)
    stream.commit()
    stream.get_state()
    read(stream, 10 - saved_at)
    with pytest.raises(tf.errors.InvalidArgumentError, match="twenty"):
        stream.take(1)
    resumed = opened(lambda: data("20"))
    resumed.set_state(stream.get_state(unread=1))
    assert read(resumed, 3) == [[18, 19], [20, 21], [0, 1]]


@pytest.mark.parametrize("kind", ["generator", "saved iterator", "PyDataset"])
def test_input_that_is_stuck_keeps_nobody_waiting(opened, kind, monkeypatch):
    monkeypatch.setattr(reader, "_SHORT_WAIT", 0.1)
    is_stuck, may_go_on = threading.Event(), threading.Event()

    def load(index):
        if index == 3:
            is_stuck.set()
            may_go_on.wait()
        return np.int64([index])

    def give_up():
        if is_stuck.is_set():
            raise Crash

    class Loaded(Drawing):
        __getitem__ = staticmethod(load)

    data = {
        "generator": lambda: generated(lambda: (load(index)[0] for index in range(4))).batch(1),
        "saved iterator": lambda: Dataset.range(4).map(lambda i: tf.numpy_function(load, [i], tf.int64)).repeat(),
        "PyDataset": lambda: Loaded(workers=2),
    }[kind]
    stream = opened(data, while_waiting=give_up, shuffle=False)
    try:
        with pytest.raises(Crash):
            read(stream, 4)
        with stream.hold():
            state = stream.get_state()
        stream.close()
    finally:
        may_go_on.set()
    resumed = opened(data, shuffle=False)
    resumed.set_state(state)
    assert read(resumed, 1)[0][0] == state["position"] <= 3


@pytest.mark.parametrize("source", SOURCES)
def test_a_limit_gives_the_same_batches_each_time(opened, source):
    stream = opened(SOURCES[source], "val", limit=2)
    first = read(stream, 2)
    assert first[1][-1] == "end" and read(stream, 4) == first * 2
    resumed = opened(SOURCES[source], "val", limit=2)
    resumed.peek()
    resumed.set_state(stream.get_state())
    assert read(resumed, 2) == first


def test_row_numbers_are_those_of_the_users_arrays(opened):
    stream = opened(lambda: 10 * np.arange(7))
    read(stream, 1)
    for page in (stream.take(9), stream.take(9)):
        for index in range(page.count):
            batch = page.form.batch(page.tensors, page.start + index)
            assert batch.numpy().tolist() == (10 * page.row_numbers(index)).tolist()
    assert opened(SOURCES["shuffle"]).take(1).row_numbers(0) is None


TIMES = 1.7e9 + np.array([10.0, 30.0])


class Times(Drawing):
    def __getitem__(self, index):
        return TIMES


@pytest.mark.parametrize("data", [lambda: TIMES, lambda: Dataset.from_tensors(TIMES), Times])
def test_float64_is_kept_on_request(opened, data):
    assert opened(data, "val", float64=True).peek().numpy().tolist() == TIMES.tolist()
    assert opened(data, "val").peek().dtype == tf.float32


@pytest.mark.parametrize("cache", ["", "file"])
@pytest.mark.parametrize("python", [tf.numpy_function, tf.py_function])
def test_python_before_a_cache_may_fill_one_buffer_again_and_raises_its_own_errors(opened, python, cache):
    memory = np.zeros(32, np.int64)
    buffer = memory[-memory.ctypes.data % 64 // 8 :][:1]  # TensorFlow does not copy an array that is aligned.

    def load(index):
        if index == 3:
            raise Crash
        buffer[:] = index
        return buffer

    def data(count):
        return Dataset.range(count).map(lambda i: python(load, [i], tf.int64)).cache(cache and f"{cache}{count}")

    assert read(opened(lambda: data(3)), 6) == [[0], [1], [2, "end"]] * 2
    with pytest.raises(Crash):
        read(opened(lambda: data(4)), 4)


def test_another_shuffle_buffer_is_told_and_the_run_goes_on(opened):
    stream = opened(lambda: Dataset.range(300).shuffle(100).repeat().batch(2))
    read(stream, 3)
    state = stream.get_state()
    for saved in (state, state | {"source": state["source"] | {"outline": None}}):  # Older runs have no outline.
        resumed = opened(lambda: Dataset.range(300).shuffle(200).repeat().batch(2))
        with pytest.warns(TrainerWarning, match="does not fit"):
            resumed.set_state(saved)
        assert len(read(resumed, 200)) == 200


def test_a_cache_is_not_saved_so_corrected_labels_are_read(opened):
    stream = opened(lambda: Dataset.from_tensor_slices([0] * 6).cache().shuffle(6).repeat().batch(2))
    read(stream, 5)
    state = stream.get_state()
    assert not any(tf.is_tensor(leaf) for leaf in tf.nest.flatten(state))
    resumed = opened(lambda: Dataset.from_tensor_slices([1] * 6).cache().shuffle(6).repeat().batch(2))
    with pytest.warns(TrainerWarning, match="data has changed"):
        resumed.set_state(state)
    assert read(resumed, 4) == [[1, 1]] * 4


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("python", [tf.numpy_function, tf.py_function])
def test_a_function_with_its_own_generator_is_told_of_on_resuming(opened, python, has_state):
    def data():
        random = np.random.default_rng(0)

        def noisy(x):
            return x + has_state * random.integers(1000)

        return Dataset.range(4).map(lambda x: tf.reshape(python(noisy, [x], tf.int64), [])).shuffle(4).repeat().batch(1)

    stream = opened(data)
    read(stream, 5)
    resumed = opened(data)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TrainerWarning)
        resumed.set_state(stream.get_state())
        batches = read(resumed, 9)
    assert ["generator of its own" in str(each.message) for each in caught] == [True] * has_state
    assert (batches == read(stream, 9)) != has_state
