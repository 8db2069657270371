"""A resumed run is the same run."""

import os
import signal
import threading
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    MODES,
    Everything,
    Ids,
    Net,
    Rate,
    assert_same_run,
    crash,
    curves,
    events,
    files,
    fit,
    fit_and_crash_a_copy,
    regression,
    sgd,
    trainer,
    weights,
)

from callbacks import Lambda, ReduceOnPlateau
from trainer import TrainerWarning, schedules

Dataset = tf.data.Dataset


@pytest.mark.parametrize(
    "options",
    [
        *[{"compile": mode} for mode in MODES],
        {"devices": 3, "accumulate": 2, "optimizer": keras.optimizers.Adam(use_ema=True, ema_momentum=0.5)},
        {"devices": 2, "compile": "xla"},
        {"precision": "mixed_float16", "steps_per_epoch": 4},
    ],
    ids=lambda options: "-".join(options),
)
def test_every_kind_of_state_is_resumed(options):
    options = {"max_epochs": 3, "batch_size": 4, "schedule": schedules.Cosine(0.1), "log_every": 4, **options}
    plateau = [ReduceOnPlateau("loss", 1, 0.5, min_delta=99)]
    expected = fit_and_crash_a_copy(unbroken := Everything(), 8, plateau, checkpoint_every=7, **options)
    assert min(os.listdir("run/checkpoints")) == "step-000000007"
    history = fit(resumed := Everything(), run_dir="run", callbacks=plateau, **options)
    assert_same_run(resumed, history, unbroken, expected)
    for tag in ("loss", "rmse", "learning_rate", "gradient_norm"):
        assert curves("run/train").get(tag) == curves("unbroken/train").get(tag)
    assert curves("run/val") == curves("unbroken/val")


def test_a_drawn_seed_is_kept_from_the_start():
    options = {"seed": None, "max_steps": 3, "run_dir": "run"}
    first = []
    crash(Net(), 1, callbacks=[Lambda(on_start=lambda run: first.append(weights(run.module)))], **options)
    fit(Net(), callbacks=[Lambda(on_start=lambda run: first.append(weights(run.module)))], **options)
    fit(Net(), callbacks=[Lambda(on_start=lambda run: first.append(weights(run.module)))], seed=None)
    assert (first[0] == first[1]).all() and (first[0] != first[2]).any()


def generated(function):
    return Dataset.from_generator(function, output_signature=tf.TensorSpec([], tf.int64)).batch(1)


def with_own_generator():
    random = np.random.default_rng(0)
    return generated(lambda: iter(random.permutation(6)))


def with_stateless_noise():
    seeds = Dataset.random(rerandomize_each_iteration=True).batch(2)
    return Dataset.zip(Dataset.range(6).batch(1), seeds).map(lambda x, seed: tf.random.stateless_normal([1], seed))


class Shuffling(keras.utils.PyDataset):
    def __init__(self, noise=1.0, **options):
        super().__init__(**options)
        self.ids, self.noise = np.arange(6), noise

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.ids[index : index + 1] + self.noise * np.random.random()

    def on_epoch_end(self):
        np.random.shuffle(self.ids)


SOURCES = {
    "arrays": lambda: np.arange(6),
    "shuffle": lambda: Dataset.range(6).shuffle(6).batch(1),
    "shuffles around a cache": lambda: Dataset.range(6).shuffle(6).cache().shuffle(3).batch(1).shuffle(2),
    "unknown length": lambda: Dataset.range(12).shuffle(12).filter(lambda x: x % 2 == 0).batch(1),
    "interleave": lambda: Dataset.range(3).shuffle(3).interleave(lambda x: Dataset.range(2 * x, 2 * x + 2)).batch(1),
    "inner repeat": lambda: Dataset.range(3).shuffle(3).repeat(2).batch(1),
    "endless": lambda: Dataset.range(5).shuffle(5).repeat().batch(1),
    "noise": lambda: Dataset.range(6).map(lambda _: tf.random.normal([]), 2).batch(1),
    "stateless noise": with_stateless_noise,
    "generator": lambda: generated(lambda: iter(np.random.permutation(6))),
    "generator with its own randomness": with_own_generator,
    "endless generator": lambda: generated(lambda: iter(np.random.permutation(5))).repeat(),
    "PyDataset": Shuffling,
    "PyDataset in threads": lambda: Shuffling(noise=0, workers=2),
}


@pytest.mark.parametrize("source", SOURCES)
def test_data_goes_on_in_the_same_order(source):
    options = {"max_steps": 22, "validate_every": 1, "batch_size": 1 if source == "arrays" else None}
    expected = fit(Ids(SOURCES[source]), **options).history["id"]
    assert expected[:6] != expected[6:12]
    for saved in (8, 12, 15):
        crash(Ids(SOURCES[source]), saved + 1, run_dir="run", checkpoint_every=saved, **options)
    assert fit(Ids(SOURCES[source]), run_dir="run", **options).history["id"] == expected


def test_shuffled_validation_data_goes_on_in_the_same_order():
    def module():
        return Ids([0.0], lambda: Dataset.range(100).shuffle(100).take(1).batch(1))

    crash(module(), 3, run_dir="run", max_epochs=4, checkpoint_every=1)
    assert fit(module(), run_dir="run", max_epochs=4).history == fit(module(), max_epochs=4).history


@pytest.mark.parametrize("endless", [False, True])
def test_resuming_reads_no_more_than_about_an_epoch(endless):
    reads = tf.Variable(0)

    def data():
        counted = Dataset.range(20).map(lambda x: x + 0 * tf.cast(reads.assign_add(1), tf.int64)).shuffle(20)
        return (counted.repeat() if endless else counted).batch(10)

    fit(Ids(data), run_dir="run", max_steps=201)
    reads.assign(0)
    fit(Ids(data), run_dir="run", max_steps=202)
    assert reads.numpy() <= (100 if endless else 20)  # Of 2,010 so far. An endless dataset is also fetched ahead.


class Private(Shuffling):
    def __getitem__(self, index):
        return np.random.default_rng().random(1)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Ids(Private), "different values"),
        (Ids(lambda: Shuffling(workers=2)), "different values"),
        (Ids(lambda: Dataset.range(2).map(abs, num_parallel_calls=2, deterministic=False).batch(1)), "order vary"),
    ],
)
def test_what_cannot_be_resumed_is_said_before_the_first_step(module, message):
    with pytest.raises(TrainerWarning, match=message):
        fit(module)
    assert module.w == 0


def test_layers_in_a_list_and_variables_elsewhere_are_restored():
    outside = tf.Variable(0.0, trainable=False)

    class Listed(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [keras.layers.Normalization(), {"dense": keras.layers.Dense(1)}]
            self.count = tf.Variable(0.0, trainable=False)

        def call(self, x):
            return self.parts[1]["dense"](self.parts[0](x))

    class Holder(Net):
        def build(self):
            return Listed()

        def loss(self, batch, training):
            self.model.count.assign_add(1.0)
            outside.assign_add(1.0)
            return super().loss(batch, training)

        def data(self, split):
            self.model.parts[0].adapt(regression()[0])
            return super().data(split)

    fit(first := Holder(), run_dir="run", max_steps=2)
    x = regression()[0]
    np.testing.assert_allclose(trainer(run_dir="run", seed=5).predict(Holder(), x), first.model(x), atol=1e-6)
    outside.assign(0.0)
    fit(second := Holder(), run_dir="run", max_steps=3)
    assert (second.model.count.numpy(), outside.numpy()) == (3, 3)


def test_tensorboard_shows_each_step_once_after_a_crash():
    options = {"run_dir": "run", "max_steps": 8, "log_every": 1, "checkpoint_every": 4}
    crash(Rate(), 5, **options)
    assert [step for step, _ in curves("run/train")["loss"]] == [1, 2, 3, 4, 5]
    fit(Rate(), **options)
    assert [step for step, _ in curves("run/train")["loss"]] == list(range(1, 9))
    assert [event.WhichOneof("what") for event in events("run/train")][:2] == ["file_version", "session_log"]


def test_a_finished_run_trains_nothing_and_can_be_extended():
    ends = []
    options = {"run_dir": "run", "optimizer": sgd(), "callbacks": [Lambda(on_end=lambda run: ends.append(run.step))]}
    first = fit(Rate(), max_epochs=2, **options)
    before = files("run")
    with pytest.warns(TrainerWarning, match="already finished"):
        assert fit(module := Rate(), max_epochs=2, **options) == first
    assert (module.w, files("run")) == (2, before)
    assert fit(module, max_epochs=3, **options).history["loss"] == [0, -1, -2]
    assert ends == [2, 2, 3]


def test_a_stopped_run_stays_stopped():
    fit(Rate(), run_dir="run", max_epochs=5, callbacks=[Lambda(on_validation=lambda run: run.stop())])
    with pytest.warns(TrainerWarning, match="callback stopped it"):
        assert fit(Rate(), run_dir="run", max_epochs=9).steps == [1]


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (Net(), {"schedule": 0.5}, "schedule has changed"),
        (Net(), {"schedule": schedules.Cosine(0.1)}, "reshaped"),
        (Net(regression(seed=1)), {}, "contents of the training data"),
        (Net(), {"batch_size": 24}, "examples in a step was 32 and is now 24"),
        (Net(), {"devices": 2}, "was 1 CPU and is now 2 CPUs"),
        (Net(), {"optimizer": keras.optimizers.Adam(beta_1=0.5)}, "beta_1 was 0.9 and is now 0.5"),
    ],
)
def test_allowed_changes_are_reported(module, options, message):
    fit(Net(), run_dir="run", max_steps=2, schedule=schedules.Cosine(0.1))
    with pytest.warns(TrainerWarning, match=message):
        history = fit(
            module, **{"run_dir": "run", "max_steps": 3, "schedule": schedules.Cosine(0.1, steps=2), **options}
        )
    assert history.steps == [1, 2, 3]


class Wider(Net):
    def build(self):
        return keras.Sequential([keras.Input((3,)), keras.layers.Dense(6, "tanh"), keras.layers.Dense(1)])


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (Wider(), {}, r"weights/0 .* \(3, 5\) and is now float32 of shape \(3, 6\)"),
        (Net(middle=lambda: [keras.layers.ReLU()]), {}, "model was"),
        (Net(), {"optimizer": "adamw"}, "Adam.*AdamW"),
        (Net(), {"shuffle": False}, "shuffle was True and is now False"),
        (Net(Dataset.from_tensor_slices(regression()).batch(32)), {}, "between arrays and a dataset"),
        (Net(), {"seed": 1}, "seed was 0"),
    ],
)
def test_another_run_is_refused_and_nothing_is_touched(module, options, message):
    fit(Net(), run_dir="run")
    before = files("run")
    with pytest.raises(ValueError, match=message):
        fit(module, run_dir="run", max_epochs=2, **options)
    assert files("run") == before


def test_ctrl_c_saves_and_puts_the_handlers_back():
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    press = Lambda(on_step=lambda run: signal.raise_signal(signal.SIGINT), every=3)
    with pytest.raises(KeyboardInterrupt):
        fit(Rate(9), run_dir="run", batch_size=1, callbacks=[press])
    assert os.listdir("run/checkpoints") == ["step-000000003"]
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before
    with pytest.raises(KeyboardInterrupt):
        fit(Rate(9), run_dir="twice", batch_size=1, callbacks=[press, press])
    assert os.listdir("twice/checkpoints") == []


def test_a_signal_does_not_wait_for_validation_which_is_made_up_later():
    options = {"batch_size": 2, "max_epochs": 1}
    press = Lambda(on_step=lambda run: signal.raise_signal(signal.SIGINT), every=11)
    with pytest.raises(KeyboardInterrupt):
        fit(Everything(), run_dir="run", callbacks=[press], **options)
    assert curves("run/val") == {}
    history = fit(resumed := Everything(), run_dir="run", **options)
    assert_same_run(resumed, history, unbroken := Everything(), fit(unbroken, **options))
    assert len(os.listdir("run/checkpoints")) == 1


def test_fit_works_in_a_thread():
    thread = threading.Thread(target=fit, args=[module := Rate()], kwargs={"optimizer": sgd(), "max_steps": 2})
    thread.start()
    thread.join()
    assert module.w == 2


@pytest.mark.parametrize("devices", [1, 2])
def test_variables_outside_the_module_each_get_their_own_value_back(devices):
    def run(steps):
        counters = []

        class Counting(Rate):
            def build(self):
                counters.extend(tf.Variable(0.0, trainable=False) for _ in range(12))
                return super().build()

            def loss(self, batch, training):
                for size, counter in enumerate(counters):
                    counter.assign_add(size)
                return super().loss(batch, training)

        fit(Counting(2), run_dir="run", max_steps=steps, devices=devices)
        return [counter.numpy() for counter in counters]

    run(2)
    assert run(3) == list(range(0, 36, 3))


def with_lazy_noise():
    random = np.random.default_rng(0)
    return generated(lambda: (random.integers(1000) for _ in range(3)))


def with_a_shuffle_inside():
    inner = Dataset.range(100).shuffle(100).take(3)
    return Dataset.range(1).flat_map(lambda _: inner).batch(1)


@pytest.mark.parametrize("source", [with_lazy_noise, with_a_shuffle_inside])
@pytest.mark.parametrize("epochs", [1, 3])
def test_a_resume_between_epochs_is_the_same_run_or_says_that_it_is_not(source, epochs):
    expected = fit(Ids(source), max_epochs=5, validate_every=1).history["id"]
    fit(Ids(source), run_dir="run", max_epochs=epochs, validate_every=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TrainerWarning)
        ids = fit(Ids(source), run_dir="run", max_epochs=5, validate_every=1).history["id"]
    assert len(ids) == 15
    assert (ids == expected) != any("not the one that the stopped run had" in str(each.message) for each in caught)


def test_validation_data_that_repeats_a_shuffle_goes_on_in_the_same_order():
    def module():
        return Ids([0.0], lambda: Dataset.range(100).shuffle(100).take(1).repeat(3).batch(1))

    crash(module(), 3, run_dir="run", max_epochs=4, checkpoint_every=1)
    assert fit(module(), run_dir="run", max_epochs=4).history == fit(module(), max_epochs=4).history


def test_a_validation_that_was_cut_short_leaves_no_trace():
    class Counting(Rate):
        def build(self):
            self.seen = tf.Variable(0, trainable=False)
            return super().build()

        def loss(self, batch, training):
            self.seen.assign_add(0 if training else 1)
            return super().loss(batch, training)

    press = Lambda(on_step=lambda run: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fit(Counting(1, np.zeros(9)), run_dir="run", batch_size=1, callbacks=[press])
    fit(module := Counting(1, np.zeros(9)), run_dir="run", batch_size=1)
    assert module.seen.numpy() == 9


def test_the_curves_of_a_run_with_no_checkpoints_outlive_the_next_run():
    options = {"run_dir": "run", "checkpoint_every": None, "log_every": 1}
    fit(Rate(), max_steps=3, **options)
    with pytest.warns(TrainerWarning, match="earlier-1"):
        fit(Rate(), max_steps=1, **options)
    assert [len(curves(folder)["loss"]) for folder in ("run/earlier-1/train", "run/train")] == [3, 1]
