"""A patch holds only for the work that asked for it, and is always taken off."""

import contextvars
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, OneWeight, fit, sgd, trainer

from trainer.backend import patching


class Owner:
    def value(self):
        return 1

    @property
    def size(self):
        return 1


def adding(number):
    return lambda original, *arguments: original(*arguments) + number


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("where", ["instance", "class", "property"])
def test_threads_see_only_their_own_patches_and_leave_in_any_order(where, order):
    instance, members = Owner(), dict(vars(Owner))
    owner, name = instance if where == "instance" else Owner, "size" if where == "property" else "value"

    def read():
        return instance.size if where == "property" else instance.value()

    threads = [contextvars.Context() for _ in order]
    patches = [patching.wrapped(owner, name, adding(10 * (index + 1))) for index in range(3)]
    for thread, patch in zip(threads, patches, strict=True):
        thread.run(patch.__enter__)
    expected = [11, 21, 31]
    for index in order:
        assert [thread.run(read) for thread in threads] == expected and read() == 1
        threads[index].run(patches[index].__exit__, None, None, None)
        expected[index] = 1
    assert not vars(instance) and dict(vars(Owner)) == members


def test_patches_nest_and_can_be_carried_to_another_thread_and_time():
    owner = Owner()
    with patching.wrapped(Owner, "value", adding(10)), patching.wrapped(Owner, "value", adding(100)):
        later = patching.carried(lambda: owner.value())
    with ThreadPoolExecutor() as pool:
        assert (pool.submit(later).result(), later(), owner.value()) == (111, 111, 1)


def test_a_patch_needs_something_to_replace():
    with pytest.raises(AttributeError, match="Upgrade tf-trainer"), patching.wrapped(Owner, "moved", adding(1)):
        pass


def test_keras_is_as_it_was_while_and_after_two_threads_predict_on_replicas():
    modules = [Mean([1.0, 1.0]), Mean([1.0, 1.0])]
    for module in modules:
        fit(module, devices=2, compile="eager")
    strategy = modules[0].model.w.value.distribute_strategy
    inside, may_leave = [threading.Event() for _ in modules], [threading.Event() for _ in modules]

    def keras_step():
        """Under the loss (w - 1)**2 from 0, at the rate 0.25."""
        with strategy.scope():
            model = OneWeight()
            model.compile(sgd(0.25), "mse")
        model.fit(np.ones((2, 1)), np.ones((2, 1)), verbose=0)
        return float(model.w.numpy())

    def predict(index):
        calls = itertools.count()

        def call(batch):
            if next(calls) == 2:  # The first trace, which has both replicas, is over.
                inside[index].set()
                assert may_leave[index].wait(60)
            return tf.identity(batch)

        return trainer(devices=2).predict(modules[index], np.ones(2), call=call).tolist()

    members = dict(vars(keras.Layer))
    with ThreadPoolExecutor() as pool:
        results = []
        try:
            for index in range(2):
                results.append(pool.submit(predict, index))
                assert inside[index].wait(60)
            assert keras_step() == 0.5
            may_leave[0].set()  # The first in is the first out.
            results[0].result()
        finally:
            for event in may_leave:
                event.set()
    assert [result.result() for result in results] == [[1, 1]] * 2
    assert keras_step() == 0.5 and dict(vars(keras.Layer)) == members
