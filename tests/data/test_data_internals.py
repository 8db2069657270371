"""A private name of `tf.data` that has moved is noticed before it can give a wrong result."""

import pytest
import tensorflow as tf
from helpers import Ids, fit

from trainer.backend import data_internals
from trainer.data.tf_data import iterators, probe


def test_a_name_that_has_moved_stops_the_run(monkeypatch):
    monkeypatch.setattr(data_internals, "_WRAPPED", ())
    probe.check.cache_clear()
    with pytest.raises(RuntimeError, match=r"has changed how .* keeps the inputs of a stage"):
        fit(Ids(tf.data.Dataset.range(1).batch(1)))


def state_after(dataset, count):
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    iterator = iter(dataset.with_options(options))
    for _ in range(count):
        next(iterator)
    return iterators.save(iterator)


def test_a_state_that_lacks_a_shuffle_is_not_whole():
    dataset = tf.data.Dataset.range(3).shuffle(3).batch(2).repeat()
    assert [data_internals.is_restorable(state_after(dataset, count), shuffles=1) for count in (1, 2)] == [True, False]


def test_a_state_that_holds_an_error_is_not_whole():
    dataset = tf.data.Dataset.from_tensor_slices(["1", "two"]).map(tf.strings.to_number).prefetch(4)
    assert any(not data_internals.is_restorable(state_after(dataset, 1)) for _ in range(1000))
