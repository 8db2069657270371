"""Each user of the global RNGs has numbers of its own: a split, a hook, a thread and a run."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Ids, Net, crash, fit, regression, trainer, weights
from pytest import approx
from streams import drawn

from callbacks import Lambda
from trainer.backend import seeds

DRAWS = {
    "NumPy": lambda count: np.random.normal(size=count),
    "Python": lambda count: np.array([random.random() for _ in range(count)]),
    "TensorFlow": lambda count: tf.random.normal([count]).numpy(),
    "Keras": lambda count: keras.random.normal([count]).numpy(),
}


class Drawn(Ids):
    def __init__(self, draw, form=np.asarray):
        super().__init__()
        self.draw, self.form, self.rows = draw, form, {}

    def data(self, split):
        self.rows[split] = self.draw(40 if split == "train" else 10)
        return self.form(self.rows[split])


def as_dataset(rows):
    return tf.data.Dataset.from_tensor_slices(rows).shuffle(40).batch(10)


@pytest.mark.parametrize(("draw", "form"), [*((name, np.asarray) for name in DRAWS), ("NumPy", as_dataset)])
def test_a_split_that_is_drawn_has_rows_of_its_own(draw, form):
    history = fit(module := Drawn(DRAWS[draw], form), run_dir="run").history
    assert history["val_id"] == approx([module.rows["val"].mean()], abs=1e-6)
    later = Drawn(DRAWS[draw], form)
    assert trainer(run_dir="run").evaluate(later, "val")["id"] == approx(history["val_id"][0], abs=1e-6)
    trainer().evaluate(later, "test")
    assert len({*module.rows["train"], *module.rows["val"], *later.rows["test"]}) == 60


class Timed(Ids):
    """Splits 40 ids at random, beside a column that is alike in both splits by design."""

    def __init__(self, draw, pause=0.0):
        super().__init__()
        self.draw, self.pause, self.first = draw, pause, {}

    def data(self, split):
        time.sleep(self.pause)
        ids = np.argsort(self.draw(40))[slice(30) if split == "train" else slice(30, None)]
        self.first.setdefault(split, ids)
        return np.sin(np.arange(len(ids))), ids

    def loss(self, batch, training):
        return super().loss(batch[1], training)


def test_a_split_by_a_permutation_stays_one_split():
    history = fit(module := Timed(DRAWS["NumPy"])).history
    assert 30 * history["id"][0] + 10 * history["val_id"][0] == approx(sum(range(40)))
    assert history["val_id"] == approx([module.first["val"].mean()])


@pytest.mark.parametrize("draw", ["NumPy", "TensorFlow"])
def test_unseeded_fits_in_threads_each_have_one_split_and_leave_the_rngs_alone(draw):
    modules = [Timed(DRAWS[draw], pause) for pause in (0.05, 0.12)]
    with seeds.preserved():
        keras.utils.set_random_seed(3)
        expected = DRAWS[draw](2)
        keras.utils.set_random_seed(3)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda name, module: fit(module, seed=None, run_dir=name), "ab", modules))
        assert DRAWS[draw](2) == approx(expected)
    for module in modules:
        assert sorted([*module.first["train"], *module.first["val"]]) == list(range(40))


def test_data_may_call_the_trainer_on_python_input():
    fit(teacher := Net())
    x = regression()[0]

    def labelled():
        batches = tf.data.Dataset.from_generator(lambda: [x], output_signature=tf.TensorSpec([None, 3]))
        return trainer().predict(teacher, batches)[:, 0]

    assert fit(Ids(labelled)).history["id"] == approx([teacher.model(x).numpy().mean()], abs=1e-6)


def test_hooks_draw_the_same_after_a_resume():
    def drawing(found):
        def hook(run):
            found[run.step] = [float(draw(1)[0]) for draw in DRAWS.values()]

        return {"callbacks": [Lambda(on_step=hook, every=1)], "max_steps": 4}

    fit(Ids([1]), **drawing(expected := {}))
    crash(Ids([1]), 3, run_dir="run", checkpoint_every=2, **drawing({}))
    fit(Ids([1]), run_dir="run", **drawing(resumed := {}))
    assert resumed == {step: expected[step] for step in (3, 4)}
    assert len(np.unique(list(expected.values()))) == 16


def test_a_seed_at_the_top_of_a_script_fixes_each_run_in_it():
    def script():
        keras.utils.set_random_seed(7)
        for module in (modules := [Net(), Net()]):
            fit(module, seed=None)
        return [weights(module).tolist() for module in modules]

    with seeds.preserved():
        first, second = script()
        assert script() == [first, second] and first != second


def test_a_hook_may_read_the_training_dataset_and_call_the_trainer_and_the_run_is_the_same():
    def data():
        return drawn().map(tf.negative, 2).batch(1)

    def hook(run):
        assert len(list(shared)) == 7
        assert len(trainer().predict(run.module, shared, call=lambda batch: batch)) == 7

    options = {"max_epochs": 2, "validate_every": 1}
    history = fit(Ids(shared := data()), callbacks=[Lambda(on_step=hook, every=5)], **options).history
    assert history == fit(Ids(data), **options).history
