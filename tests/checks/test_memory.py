"""`Trainer.check` estimates memory, and lists the layers."""

import keras
import numpy as np
from helpers import Mean, trainer
from pytest import approx

from trainer import Trainer, recomputed

WIDTH, ROWS = 64, 512


class Stack(Mean):
    def __init__(self, make, shape=(WIDTH,)):
        super().__init__(np.zeros((ROWS, *shape), "float32"))
        self.make, self.shape = make, shape

    def build(self):
        return keras.Sequential([keras.Input(self.shape), *self.make()])

    def loss(self, batch, training):
        return keras.ops.mean(self.model(batch, training=training), axis=-1)


def dense(count):
    return Stack(lambda: [keras.layers.Dense(WIDTH, "tanh", name=f"d{i}", trainable=i > 0) for i in range(count)])


def test_each_part_is_estimated_for_one_replica():
    layer, output = 4 * (WIDTH + 1) * WIDTH, 4 * ROWS * WIDTH
    report = trainer(batch_size=ROWS, optimizer="adam").check(dense(12))
    memory = report.memory
    assert (memory.weights, memory.gradients, memory.batch, memory.rows) == (12 * layer, 11 * layer, output, ROWS)
    assert memory.slots == approx(2 * 11 * layer, abs=100)
    assert 12 * output <= memory.activations <= 15 * output  # Each layer's output, and the gradients in passing.
    assert [(each.name, each.parameters, each.trainable) for each in report.layers[:2]] == [
        ("d0", 4160, 0),
        ("d1", 4160, 4160),
    ]
    assert report.ok and "weights 199.7 kB" in str(report) and str(report).split()[-2:] == ["49,920", "45,760"]

    options = {"batch_size": ROWS, "optimizer": "adam", "accumulate": 2, "shard_optimizer": True}
    split = Trainer(accelerator="gpu", devices=4, **options).check(dense(12)).memory
    assert (split.weights, split.gradients, split.rows) == (memory.weights, 2 * memory.gradients, ROWS // 4)
    assert (split.slots, split.activations) == approx((memory.slots / 4, memory.activations / 4), rel=0.05)


def test_a_recurrent_layer_keeps_each_step():
    memory = trainer(batch_size=ROWS).check(Stack(lambda: [keras.layers.LSTM(8)], (50, 1))).memory
    states = 4 * ROWS * 50 * 8
    assert 6 * states < memory.activations < 30 * states  # Four gates, the cell and the output, at the least.


def test_recomputed_blocks_keep_only_their_inputs():
    def blocks():
        return [recomputed(keras.Sequential([keras.layers.Dense(WIDTH, "tanh") for _ in range(4)])) for _ in range(4)]

    outputs = trainer(batch_size=ROWS).check(Stack(blocks)).memory.activations / (4 * ROWS * WIDTH)
    assert 7 <= outputs <= 11  # Three inputs and one block's four outputs, where all sixteen would be kept.
