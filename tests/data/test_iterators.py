"""Freeing a `tf.data` iterator can take a minute, so the thread that trains never does it."""

import threading
import weakref

import pytest
import tensorflow as tf
from helpers import Mean, fit

from trainer.data.tf_data import iterators


@pytest.mark.parametrize("repeat", [False, True])
def test_iterators_are_freed_on_another_thread(monkeypatch, repeat):
    make, freed, all_freed = tf.data.Dataset.__iter__, [], threading.Event()
    count = 1 if repeat else 3  # Two whole passes, and one that is left in the middle.

    def note():
        freed.append(threading.current_thread())
        if len(freed) == count:
            all_freed.set()

    def watched(dataset):
        iterator = make(dataset)
        weakref.finalize(iterators.handle(iterator), note)
        return iterator

    monkeypatch.setattr(tf.data.Dataset, "__iter__", watched)
    dataset = tf.data.Dataset.from_tensor_slices([1.0, 2.0, 3.0]).batch(1)
    fit(Mean(dataset.repeat() if repeat else dataset), max_steps=7, log_every=None)
    assert all_freed.wait(120) and threading.current_thread() not in freed


def test_a_pass_left_in_the_middle_gives_up_its_cache_file(tmp_path):
    dataset = tf.data.Dataset.range(100).batch(1).cache(str(tmp_path / "cache"))
    reader = iterators.one_pass(dataset)
    next(reader)
    assert list(tmp_path.glob("*.lockfile"))
    reader.close()
    assert [int(ids[0]) for (ids,) in iterators.one_pass(dataset)] == list(range(100))
