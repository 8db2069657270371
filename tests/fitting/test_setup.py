"""Every verb seeds, builds, loads and reads in one order, and leaves the caller's random numbers alone."""

import copy
import gc
import random
import threading
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Ids, Mean, Net, Rate, fit, regression, sgd, trainer, weights
from pytest import approx

from callbacks import Lambda
from trainer import TrainerWarning
from trainer.checks.training import Checks
from trainer.model import inventory


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"steps_per_epoch": 10}], ids=str)
def test_a_schedule_is_called_for_no_step_past_the_end(options):
    total = 2 * options.get("steps_per_epoch", 38 // options.get("accumulate", 1))
    rates = [1 - step / total for step in range(total)]
    settings = {"run_dir": "run", "batch_size": 1, "optimizer": sgd(), "schedule": lambda step: rates[step], **options}
    fit(module := Rate(38), max_epochs=2, **settings)
    assert module.w == approx((total + 1) / 2)
    with pytest.warns(TrainerWarning, match="already finished"):
        fit(Rate(38), max_epochs=1, **settings)


def test_the_start_does_not_wait_long_on_a_slow_schedule(monkeypatch):
    calls, at_start = [], []
    monkeypatch.setattr("trainer.model.rates.time.perf_counter", lambda: 0.01 * len(calls))  # 10 ms a call.
    note = Lambda(on_start=lambda run: at_start.append(len(calls)) or run.stop())
    fit(Rate(), max_steps=3000, schedule=lambda step: calls.append(step) or 0.1, callbacks=[note])
    assert 50 < at_start[0] < 150 and max(calls) > 2900


class Splitting(Ids):
    """Holds out 20 of 100 ids at random."""

    def data(self, split):
        order = np.random.permutation(100)
        self.seen = getattr(self, "seen", {}) | {split: set(order[:20] if split == "test" else order[20:])}
        return None if split == "val" else sorted(self.seen[split])


def test_evaluate_and_a_second_fit_see_the_split_that_fit_saw():
    verbs = trainer(seed=None, run_dir="run")
    verbs.fit(trained := Splitting())
    trained_on = trained.seen["train"]
    restored = Splitting()
    for module in (trained, restored):
        assert verbs.evaluate(module, "test")["id"] == approx(np.mean(list(set(range(100)) - trained_on)))
    fit(restored, seed=None)
    assert restored.seen["train"] == trained_on


def draws():
    return random.random(), np.random.random(), float(tf.random.uniform([])), float(keras.random.uniform([]))


def test_no_verb_moves_the_callers_random_numbers():
    verbs, x = trainer(run_dir="run"), regression()[0]
    calls = [
        lambda: verbs.fit(Net(val=regression)),
        lambda: verbs.evaluate(Net(val=regression)),
        lambda: verbs.predict(Net(), x),
        lambda: verbs.restore(Net()),
        lambda: verbs.check(Net()),
        lambda: verbs.find_learning_rate(Net(), steps=10),
    ]
    keras.utils.set_random_seed(5)
    expected = [draws() for _ in range(len(calls) + 3)]
    keras.utils.set_random_seed(5)
    found = [(call(), draws())[1] for call in calls]
    found += [draws() for _ in trainer(run_dir="run", batch_size=11).predict_batches(Net(), x)]
    assert [*found, draws()] == expected


class Normalized(Mean):
    """Its layer is adapted only when the training data is asked for. The loss of a restored module is 0."""

    def __init__(self, train=(100.0, 300.0), built=False):
        self.train, self.built = train, built

    def build(self):
        self.norm = keras.layers.Normalization()
        if self.built:
            self.norm.build((None, 1))
        return super().build()

    model_options = {"start": 1.0}  # noqa: RUF012

    def data(self, split):
        if split == "train":
            self.norm.adapt(np.float32(self.train)[:, None])
        return tf.data.Dataset.from_tensors([[300.0]]).map(self.norm)


@pytest.mark.parametrize("built", [False, True])
def test_a_normalization_that_data_uses_is_loaded_before_data_runs(built):
    fit(Normalized(built=built), run_dir="run", schedule=0)
    assert trainer(run_dir="run").evaluate(Normalized(None, built)) == {"loss": approx(0, abs=1e-10)}
    trainer(run_dir="run").restore(module := Normalized(None, built))
    assert module.norm(tf.constant([[400.0]])).numpy() == approx(2)


def test_the_same_from_a_checkpoint_that_has_no_input_shapes(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("trainer.model.adapted.input_shapes", lambda module: {})
        fit(Normalized(), run_dir="run", schedule=0)
    with pytest.warns(TrainerWarning, match="train was .* and is now"):
        assert trainer(run_dir="run").evaluate(Normalized((0.0, 1.0))) == {"loss": approx(0, abs=1e-10)}


def test_a_checkpoint_of_another_run_leaves_a_trained_module_as_it_was():
    fit(Rate(), run_dir="run", optimizer=sgd(), max_steps=3)
    fit(module := Rate(), optimizer=sgd())
    with pytest.raises(ValueError, match="another run"):
        fit(module, run_dir="run", max_steps=4)
    assert module.w == 1


def test_a_refused_checkpoint_leaves_nothing_in_a_new_module_or_in_adapted_layers():
    class Adapted(Rate):
        def __init__(self, mean, word):
            super().__init__()
            self.norm, self.words = keras.layers.Normalization(axis=None), keras.layers.StringLookup()
            self.norm.adapt(np.float32([mean - 1, mean + 1]))
            self.words.adapt([word])

    fit(Adapted(100, "theirs"), run_dir="run", optimizer=sgd(), max_steps=3)
    with pytest.warns(TrainerWarning, match="adapted"), pytest.raises(ValueError, match="another run"):
        fit(module := Adapted(5, "ours"), run_dir="run", max_steps=4)
    assert (module.w, module.norm(np.float32([7])).numpy(), module.words("ours").numpy()) == (0, approx(2), 1)


def test_a_trained_module_takes_an_older_checkpoint_for_good():
    fit(module := Rate(), run_dir="run", optimizer=sgd(), max_steps=3, checkpoint_every=1)
    trainer(run_dir="run").restore(module, 1)
    gc.collect()
    assert module.w == 1


class AlwaysDropping(keras.layers.Dropout):
    def call(self, inputs):
        return super().call(inputs, training=True)


def test_each_predict_draws_anew_and_moves_no_seed_of_training():
    fit(module := Net(middle=lambda: [AlwaysDropping(0.5)]))
    seed = module.model.layers[1].seed_generator.state
    before, x = seed.numpy().tolist(), np.ones((64, 3))
    samples = [trainer().predict(module, x) for _ in range(4)]
    assert len({sample.tobytes() for sample in samples}) == 4
    assert (samples[0][:32] != samples[0][32:]).any()
    assert seed.numpy().tolist() == before


def test_a_deep_copy_of_a_trained_module_predicts_and_trains_by_itself():
    fit(module := Net())
    x, before = regression()[0], weights(module)
    twin = copy.deepcopy(module)
    assert trainer().predict(twin, x) == approx(module.model(x).numpy(), abs=1e-6)
    fit(twin)
    assert (weights(module) == before).all() and (weights(twin) != before).all()


def test_long_collections_of_data_are_not_searched_but_those_of_state_are():
    looks = []

    class Counted(list):
        def __iter__(self):
            return (looks.append(item) or item for item in super().__iter__())

    module = Rate()
    module.rows, module.counters = Counted((i, "text") for i in range(50_000)), [tf.Variable(0)] * 1001
    assert len(list(inventory.variables_under(module, set()))) == 1
    assert inventory.members(module, keras.Metric) == {}
    assert len(looks) < 100


def test_a_warning_points_at_the_users_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(batch_size=2).fit(Rate(tf.data.Dataset.range(1).batch(1)))
    assert [each.filename for each in caught if each.category is TrainerWarning] == [__file__]


def test_a_right_module_trains_the_same_without_the_checks(monkeypatch):
    def module():
        return Net(val=regression, middle=lambda: [keras.layers.Dropout(0.5)])

    expected = fit(checked := module(), batch_size=8)
    monkeypatch.setattr("trainer.checks.watching.Watcher.__call__", lambda self: warnings.catch_warnings())
    for name in vars(Checks):
        if not name.startswith("_") and not name.startswith("around_"):
            monkeypatch.setattr(Checks, name, lambda *arguments: ())
    assert fit(unchecked := module(), batch_size=8).history == expected.history
    assert (weights(unchecked) == weights(checked)).all()


def test_predict_changes_keras_for_no_other_thread_and_only_for_a_while():
    def classes():
        return keras.Layer.__call__, keras.Layer.losses, Mean.__getattribute__

    class Mode(keras.Layer):
        def call(self, x, training=True):
            modes.append(training)
            return x

    def call(batch):
        other = threading.Thread(target=lambda: Mode()(tf.zeros([1])))
        other.start()
        other.join()
        return Mode()(batch)

    modes, before = [], classes()
    fit(module := Mean([1.0]))
    trainer().predict(module, [1.0], call=call)
    assert modes[0] is True and modes[-1] is False
    assert classes() == before
