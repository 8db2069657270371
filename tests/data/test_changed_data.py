"""A place is a count of examples, so a run goes on with another batch size, and with other rows."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Ids, Mean, Net, assert_same_run, crash, fit, regression, sgd
from streams import Items, examples_of, read

from trainer import TrainerWarning
from trainer.data import OtherData, examples

Dataset = tf.data.Dataset


class Slices(keras.utils.PyDataset):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def __len__(self):
        return -(-23 // self.size)

    def __getitem__(self, index):
        return np.arange(23)[index * self.size :][: self.size]


SIZED = {
    "arrays": lambda size: np.arange(23),
    "arrays that stream": lambda size: np.arange(23),
    "by index": lambda size: Items(23, int),
    "tf.data": lambda size: Dataset.range(23).shuffle(23).batch(size),
    "a generator of batches": lambda size: (np.arange(23)[start:][:size] for start in range(0, 23, size)),
    "a PyDataset": Slices,
    "a shuffled PyDataset": Slices,
}


@pytest.mark.parametrize("kind", SIZED)
def test_any_sequence_of_batch_sizes_reads_each_example_once_a_pass(opened, kind, monkeypatch):
    if kind == "arrays that stream":
        monkeypatch.setattr(examples, "RESIDENT_BYTES", 0)
        monkeypatch.setattr("trainer.backend.hardware.Hardware.page_bytes", 80)

    def with_size(size):
        batch_size = size if isinstance(SIZED[kind](size), np.ndarray | Items) else None
        return opened(lambda: SIZED[kind](size), batch_size=batch_size, shuffle=kind != "a PyDataset")

    rng, state, found = np.random.default_rng(0), None, []
    while found.count("end") < 4:
        stream = with_size(int(rng.integers(2, 8)))
        if state:
            stream.set_state(state)
        found += examples_of(read(stream, rng.integers(4)))
        state = stream.get_state()
        stream.close()
    for start in range(0, 96, 24):
        assert sorted(found[start : start + 23]) == list(range(23))
    if kind != "a shuffled PyDataset":  # Its order is one of whole batches.
        assert found[:96] == examples_of(read(with_size(5), 20))


@pytest.mark.parametrize("make", [Slices, lambda size: Dataset.range(23).cache().batch(size).repeat()])
def test_a_resume_just_after_a_batch_that_was_cut_to_fit_repeats_no_row(opened, make):
    state, found = None, []
    for size, count in [(4, 1), (3, 1), (3, 2)]:
        stream = opened(lambda size=size: make(size), batch_size=None, shuffle=False)
        if state:
            stream.set_state(state)
        found += read(stream, count)
        state = stream.get_state()
    assert examples_of(found) == list(range(12))


@pytest.mark.parametrize("kind", ["arrays", "tf.data"])
def test_half_the_batch_and_twice_the_accumulation_is_the_same_run(kind):
    def options(size):
        return {"accumulate": 8 // size, "batch_size": size if kind == "arrays" else None, "max_epochs": 3}

    def module(size):
        return Net(regression if kind == "arrays" else lambda: Dataset.from_tensor_slices(regression()).batch(size))

    expected = fit(whole := module(8), **options(8))
    crash(module(8), 5, run_dir="run", checkpoint_every=4, **options(8))
    assert_same_run(resumed := module(4), fit(resumed, run_dir="run", **options(4)), whole, expected, 1e-5)


@pytest.mark.parametrize("form", [np.asarray, Dataset.from_tensor_slices], ids=["arrays", "tf.data"])
def test_the_run_goes_on_once_the_row_that_gave_nan_is_dropped(form):
    def module(rows):
        return Mean(form(rows) if form is np.asarray else form(rows).batch(1))

    options = {"optimizer": sgd(0.25), "shuffle": False, "run_dir": "run", "max_bad_steps": 0}
    options["batch_size"] = 1 if form is np.asarray else None
    with pytest.raises(FloatingPointError):
        fit(module(np.float32([4, 6, np.inf, 10])), **options)
    with pytest.warns(TrainerWarning) as caught:
        fit(resumed := module(np.float32([4, 6, 10])), **options)
    assert any("had 4" in str(each.message) and "now has 3" in str(each.message) for each in caught)
    assert resumed.w == 7  # Halfway to 4, to 6 and to 10.


def test_the_run_goes_on_once_a_row_that_its_saved_iterator_holds_is_dropped():
    def module(*lines):
        Path("rows").write_text("\n".join(lines))
        return Mean(tf.data.TextLineDataset("rows").map(tf.strings.to_number).repeat().batch(1))

    options = {"optimizer": sgd(0.25), "run_dir": "run", "max_bad_steps": 0, "max_steps": 3}
    with pytest.raises(FloatingPointError):
        fit(module("4", "6", "nan", "10"), **options)
    with pytest.warns(TrainerWarning, match="Reading up to the place"):
        fit(resumed := module("4", "6", "10"), **options)
    assert resumed.w == 7


@pytest.mark.parametrize("make", [np.arange, lambda count: Items(count, int)], ids=["arrays", "by index"])
def test_examples_that_now_end_before_the_place_end_their_epoch(opened, make):
    stream = opened(lambda: make(9), shuffle=False)
    read(stream, 3)
    resumed = opened(lambda: make(4), shuffle=False)
    with pytest.warns(TrainerWarning, match="had 9 examples, and now has 4"):
        resumed.set_state(stream.get_state())
    assert read(resumed, 2) == [[3, "end"], [0, 1]]


def test_a_pass_that_was_begun_shuffled_is_finished_so(opened):
    stream = opened(lambda: np.arange(6))
    read(stream, 1)
    resumed = opened(lambda: np.arange(6), keep_order=True)
    resumed.set_state({"passes": 0, "position": 1, "batch_size": 2})
    assert read(resumed, 3) == [*read(stream, 2), [0, 1]]


def noisy():
    return (np.random.randint(1000, size=2) for _ in range(9))


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.arange(9),
        lambda: Items(9, lambda i: np.random.randint(1000)),
        lambda: Dataset.range(9).shuffle(9).repeat().batch(2),
        lambda: Dataset.range(9).repeat().batch(2),
        lambda: Slices(2),
        noisy,
    ],
)
def test_a_limit_on_training_gives_the_batches_of_validation_in_each_pass(opened, make):
    options = {"limit": 3, "batch_size": None if make is noisy else 2}
    first = read(opened(make, training=False, **options), 3)
    stream = opened(make, **options)
    assert read(stream, 7) == first * 2 + first[:1] and stream.length in (3, None)
    resumed = opened(make, **options)
    resumed.set_state(stream.get_state())
    assert read(resumed, 5) == first[1:] + first


def test_another_size_of_step_is_told_of_and_loses_no_example():
    options = {"shuffle": False, "validate_every": 1, "run_dir": "run"}
    crash(Ids(np.arange(9)), 3, batch_size=2, checkpoint_every=2, **options)
    with pytest.warns(TrainerWarning, match="examples in a step"):
        assert fit(Ids(np.arange(9)), batch_size=3, **options).history["id"] == [0.5, 2.5, 5, 7.5]


@pytest.mark.parametrize(
    "make",
    [
        lambda first: Items(9, lambda i: first + i),
        lambda first: iter(range(first, first + 9)),
        lambda first: Dataset.range(first, first + 9).batch(2),
        lambda first: np.arange(first + 9),
    ],
)
def test_a_branch_can_tell_other_data(opened, make):
    stream = opened(lambda: make(0))
    read(stream, 2)
    opened(lambda: make(0)).set_state(stream.get_state(), strict=True)
    with pytest.raises(OtherData):
        opened(lambda: make(100)).set_state(stream.get_state(), strict=True)
