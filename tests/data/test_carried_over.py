"""What data carries from one pass or split to the next neither leaks nor is lost on resuming."""

import random

import numpy as np
import pytest
import tensorflow as tf
from helpers import Ids, fit
from pytest import approx
from streams import examples_of, read

from trainer import TrainerWarning


def order(epoch):
    return np.random.default_rng(epoch).permutation(7).tolist()


def passes(*epochs):
    return [each for epoch in epochs for each in [*order(epoch), "end"]]


def resumed(opened, make, batches, make_again=None, **options):
    """`make` gives the `data` of a new process."""
    read(stream := opened(make(), **options), batches)
    (again := opened((make_again or make)(), **options)).set_state(stream.get_state())
    return again


def test_the_part_that_is_taken_from_a_cached_shuffle_never_holds_the_rest(opened):
    def rows():
        return tf.data.Dataset.range(20).shuffle(20).cache()

    (held_out,) = read(opened(lambda: rows().skip(15).batch(5), "val"), 1)
    for taken in read(opened(lambda: rows().take(15).batch(15)), 3):
        assert sorted(taken[:-1] + held_out[:-1]) == list(range(20))


def test_noise_beside_a_split_by_a_permutation_does_not_split_it_anew():
    class Noised(Ids):
        def data(self, split):
            ids = np.random.permutation(40)[slice(30) if split == "train" else slice(30, None)]
            return ids, np.random.normal(size=len(ids))

        def loss(self, batch, training):
            return super().loss(batch[0], training)

    with pytest.warns(TrainerWarning, match="same random draws"):
        history = fit(Noised()).history
    assert 30 * history["id"][0] + 10 * history["val_id"][0] == approx(sum(range(40)))


@pytest.mark.parametrize("width", [1, 2])
def test_inputs_that_are_drawn_with_noisy_targets_are_drawn_again(width):
    firsts = {}

    class Synthetic(Ids):
        def data(self, split):
            x = np.random.normal(size=(30 if split == "train" else 10, width))
            firsts[split] = x[0, 0]
            return x, x.sum(1) + np.random.normal(size=len(x))

        def loss(self, batch, training):
            return super().loss(batch[1], training)

    fit(Synthetic())
    assert firsts["train"] != firsts["val"]


def test_a_list_of_pairs_of_arrays_beside_its_labels_is_one_array(opened):
    pairs = [(np.full(3, index), np.full(3, -index)) for index in range(4)]
    found, _ = opened(lambda: (pairs, np.arange(4)), "val").peek()
    assert found.numpy().tolist() == [[[0] * 3, [0] * 3], [[1] * 3, [-1] * 3]]


def test_a_generator_goes_on_after_an_epoch_with_half_the_batch_on_two_replicas():
    rng = np.random.default_rng(0)
    expected = [step.mean() for _ in range(4) for step in np.split(rng.permutation(7), [4])]
    for epochs, size in ((2, 4), (3, 4), (4, 2)):
        options = {"batch_size": size, "accumulate": 4 // size, "devices": 2, "validate_every": 1}
        history = fit(Ids(with_an_rng_outside()), max_epochs=epochs, run_dir="run", **options).history
    assert history["id"] == approx(expected)


def with_an_rng_outside():
    rng = np.random.default_rng(0)
    return lambda: iter(rng.permutation(7))


def shuffling_in_place():
    ids = list(range(7))

    def examples():
        random.shuffle(ids)
        yield from ids

    return examples


@pytest.mark.parametrize("make", [with_an_rng_outside, shuffling_in_place])
@pytest.mark.parametrize("place", [12, 14])
def test_a_generator_whose_order_follows_from_the_passes_before(opened, make, place):
    assert read(resumed(opened, make, place), 6) == read(opened(make()), place + 6)[place:]


def counting_as_it_ends():
    epochs = []

    def examples(ids):
        yield from ids
        epochs.append(ids)

    return lambda: examples(order(len(epochs)))


def test_a_pass_ends_before_the_next_is_made(opened):
    assert examples_of(read(resumed(opened, counting_as_it_ends, 4), 4)) == passes(1)


class Noisy:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return (self.rng.integers(1000) for _ in range(7))


@pytest.mark.parametrize("place", [8, 9])
def test_an_rng_that_is_drawn_from_for_each_item_is_told_of(opened, place):
    with pytest.warns(TrainerWarning, match="not the one that the stopped run had"):
        resumed(opened, lambda: Noisy, place)


class Loader:
    """Goes on from its own place, whenever it is begun."""

    def __init__(self, size=2):
        self.size, self.epoch, self.index = size, 0, 0

    def __iter__(self):
        return iter(self.batch, None)

    def batch(self):
        ids = order(self.epoch)[self.index :][: self.size]
        self.epoch, self.index = (self.epoch, self.index + len(ids)) if ids else (self.epoch + 1, 0)
        return ids or None

    def get_state(self):
        return self.epoch, self.index

    def set_state(self, state):
        self.epoch, self.index = state


class OwnIterator(Loader):
    def __iter__(self):
        return self

    def __next__(self):
        return next(super().__iter__())


def test_an_iterator_that_the_module_keeps_has_its_state_after_the_end_of_a_pass(opened):
    def make():
        kept = OwnIterator()
        return lambda: kept

    assert examples_of(read(resumed(opened, make, 8, batch_size=None), 4)) == passes(2)


def test_a_loader_with_a_state_goes_on_from_the_same_example_with_another_batch_size(opened):
    stream = resumed(opened, lambda: Loader, 9, lambda: lambda: Loader(3), batch_size=None)
    assert examples_of(read(stream, 6)) == passes(2, 3)[2:]


def test_the_first_validation_after_a_resume_has_all_its_rows(opened):
    stream = resumed(opened, lambda: Loader, 8, split="val", batch_size=None)
    assert set(examples_of(read(stream, 4))[:8]) == {*range(7), "end"}


def test_opening_a_finished_run_does_not_replay_its_last_epoch():
    given = []

    class Counted:
        def __iter__(self):
            for index in range(40):
                given.append(index)
                yield np.float32([index])

    fit(Ids(Counted()), run_dir="run")
    given.clear()
    with pytest.warns(TrainerWarning, match="already finished"):
        fit(Ids(Counted()), run_dir="run")
    assert 39 not in given
