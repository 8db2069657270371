"""`Trainer.check` for a TPU that is not here."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, Net, regression, trainer

from trainer import Trainer

Dataset = tf.data.Dataset


class Uncompilable(Net):
    def loss(self, batch, training):
        x = tf.strings.to_number(tf.strings.as_string(batch[0]))
        x += tf.numpy_function(np.sum, [x], tf.float32)
        return super().loss((tf.reshape(x, [-1, 3]), batch[1]), training)


class Unbounded(Mean):
    def loss(self, batch, training):
        first = self.model(batch)
        return tf.while_loop(lambda x: tf.reduce_sum(x) < 9, lambda x: [x * x + 1], [first])[0]


class Anything(Mean):
    def loss(self, batch, training):
        return self.model(tf.zeros([1]))


class Drawing(Mean):
    def loss(self, batch, training):
        return super().loss(batch + tf.raw_ops.RandomUniform(shape=[1], dtype=tf.float32), training)


class Summing(Mean):
    def loss(self, batch, training):
        return tf.reduce_sum(super().loss(batch, training))


RAGGED = tf.ragged.constant([[1.0], [1.0, 2.0]] * 4)


@pytest.mark.parametrize(
    ("module", "options", "problem"),
    [
        (Uncompilable(), {}, r"AsString at .*test_preflight.py:\d+, PyFunc at .*, StringToNumber"),
        (Unbounded([1.0]), {}, "XLA cannot compile the step.*maximum_iteration"),
        (Anything(["a"]), {}, "string tensor"),
        (Anything(Dataset.from_tensors(RAGGED)), {}, "ragged tensor"),
        (Anything([1.0], Dataset.from_tensors(RAGGED.to_sparse())), {}, r"data\('val'\) has a sparse tensor"),
        (Anything(Dataset.range(16).map(tf.range).padded_batch(8)), {}, "would recompile"),
        (Net(), {"batch_size": 12}, "12 does not divide by 8 replicas. Use 16"),
        (Net(Dataset.from_tensor_slices(regression()).batch(6)), {"devices": 4}, "6 does not divide by 4"),
        (Drawing([1.0]), {}, "RandomUniform.*cannot be resumed"),
        (Summing([1.0, 2.0]), {}, "not a mean over the rows"),
        (Net((np.zeros((3, 3)), np.zeros(2))), {}, "different lengths"),
    ],
)
def test_check_finds(module, options, problem):
    report = Trainer(accelerator="tpu", **options).check(module)
    assert not report.ok
    assert any(re.search(problem, found, re.DOTALL) for found in report.problems), str(report)


class Recurrent(Net):
    def build(self):
        layers = [keras.layers.Reshape((3, 1)), keras.layers.GRU(2), keras.layers.BatchNormalization(synchronized=True)]
        return keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dropout(0.1), keras.layers.Dense(1)])


def test_check_passes_a_sound_module_and_leaves_it_unbuilt(tmp_path):
    report = Trainer(accelerator="tpu").check(module := Recurrent(val=regression))
    assert (report.ok, report.problems) == (True, [])
    assert "no blockers found" in str(report)
    assert not hasattr(module, "model") and not list(tmp_path.iterdir())
    assert trainer().check(Uncompilable()).ok


def test_batch_normalization_is_a_note_and_no_problem():
    report = Trainer(accelerator="tpu").check(Net(middle=lambda: [keras.layers.BatchNormalization()]))
    assert report.ok and len(report.notes) == 1
    assert "not synchronized" in report.notes[0] and "not synchronized" in str(report)


class SumsInt64(Mean):
    """Right on a CPU and on GPUs. A TPU has no sum of that type."""

    def loss(self, batch, training):
        count = tf.distribute.get_replica_context().all_reduce("sum", tf.size(batch, tf.int64))
        return super().loss(batch, training) * tf.cast(count, tf.float32)


class SumsInt64InValidation(SumsInt64):
    def loss(self, batch, training):
        return (Mean if training else SumsInt64).loss(self, batch, training)


@pytest.mark.parametrize("kind", [SumsInt64, SumsInt64InValidation])
def test_check_finds_what_fails_only_under_the_tpus_strategy(kind):
    (problem,) = Trainer(accelerator="tpu").check(kind([1.0] * 8, [1.0] * 8)).problems
    assert "int64" in problem


def test_check_finds_an_op_that_only_the_update_has():
    def update(step):
        step.apply([tf.strings.to_number(tf.strings.as_string(each)) for each in step.gradients()])

    (problem,) = Trainer(accelerator="tpu", update=update).check(Mean([1.0] * 8)).problems
    assert "AsString" in problem


def test_a_model_built_outside_build_is_a_problem_and_an_unbuilt_one_is_none():
    def problems(model):
        module = Net()
        module.build = lambda: keras.Sequential([keras.Input((3,)), model])
        return Trainer(accelerator="tpu").check(module).problems

    assert problems(layer := keras.layers.Dense(1)) == []
    assert "was made outside build()" in problems(layer)[0]
