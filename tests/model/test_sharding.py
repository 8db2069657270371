"""`shard_optimizer` gives the unsharded run with a part of the slots on each replica."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, Net, assert_same_run, crash, fit, regression, sgd, trainer, weights

from callbacks import Lambda
from trainer.model.optimizer_templates import ELEMENTWISE

optimizers = keras.optimizers
SHARDED = {"devices": 2, "shard_optimizer": True}


def assert_as_on_one_device(make, sharded=SHARDED, **options):
    options = {"batch_size": 8, "max_steps": 4, **options}
    module, whole = make(), make()
    assert_same_run(module, fit(module, **sharded, **options), whole, fit(whole, **options), 1e-5)


@pytest.mark.parametrize("kind", ELEMENTWISE, ids=lambda kind: kind.__name__)
def test_each_elementwise_optimizer_with_decay_and_its_own_clipping(kind):
    clipping = [{"clipnorm": 0.2}, {"global_clipnorm": 0.3}, {"clipvalue": 0.1}][ELEMENTWISE.index(kind) % 3]
    optimizer = kind(0.05, weight_decay=0.3, **clipping, **({"momentum": 0.5} if kind is optimizers.SGD else {}))
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    assert_as_on_one_device(lambda: Net(regression(16)), optimizer=optimizer, compile="eager", max_steps=2)


def test_averages_accumulation_constraints_and_a_skipped_step():
    x, y = regression(32)
    x[9] = np.inf

    def make():
        middle = keras.layers.Dense(3, kernel_constraint=keras.constraints.MaxNorm(0.5))
        return Net((x, y), regression(4), lambda: [type(middle).from_config(middle.get_config())])

    optimizer = optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5)
    options = {"accumulate": 2, "batch_size": 4, "shuffle": False, "max_bad_steps": 1, "clip_norm": 0.5}
    assert_as_on_one_device(make, SHARDED | {"devices": 3}, optimizer=optimizer, **options)


def test_a_table_that_is_updated_by_row_and_a_group_that_needs_whole_weights_stay_whole():
    class Tokens(Mean):
        def build(self):
            layers = [keras.layers.Embedding(9, 4), keras.layers.Dense(3, name="whole"), keras.layers.Dense(2)]
            return keras.Sequential([keras.Input((2,), dtype="int64"), *layers])

        def loss(self, batch, training):
            return (self.model(batch) - 1) ** 2

    multi = optimizers.MultiOptimizer(
        optimizers.OptimizerMap(optimizers.Adam(0.1), {".*whole.*": optimizers.Lamb(0.1)})
    )
    ids = np.arange(32).reshape(16, 2) // 4
    assert_as_on_one_device(lambda: Tokens(ids), optimizer=multi, lazy_embeddings=True, shuffle=False)


def test_a_replica_holds_its_part_of_each_slot():
    sizes = []

    def note(run):
        sizes.extend(int(tf.size(slot.value.values[3])) for slot in run.optimizer.variables[2:])

    fit(Net(), optimizer="adam", devices=4, shard_optimizer=True, callbacks=[Lambda(on_end=note)])
    assert sizes == [4, 4, 2, 2, 2, 2, 1, 1]  # The weights have 15, 5, 5 and 1 elements.


@pytest.mark.filterwarnings("ignore:.*devices:trainer.TrainerWarning")
def test_it_resumes_bit_for_bit_and_a_checkpoint_fits_any_devices():
    optimizer = optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5)
    options = {"optimizer": optimizer, "batch_size": 11, "checkpoint_every": 1, "max_steps": 6}
    expected = fit(unbroken := Net(), run_dir="unbroken", **SHARDED, **options)
    crash(Net(), 3, run_dir="same", **SHARDED, **options)
    assert_same_run(module := Net(), fit(module, run_dir="same", **SHARDED, **options), unbroken, expected)
    trainer(run_dir="same").restore(restored := Net())
    np.testing.assert_array_equal(weights(restored), weights(unbroken))

    fit(Net(), run_dir="moved", **SHARDED, **options | {"max_steps": 2})
    fit(Net(), run_dir="moved", **options | {"max_steps": 4})
    history = fit(module := Net(), run_dir="moved", devices=3, shard_optimizer=True, **options)
    assert_same_run(module, history, unbroken, expected, 1e-5)


def test_an_optimizer_that_needs_whole_weights_is_refused():
    with pytest.raises(ValueError, match="Lamb may need it whole"):
        fit(Net(), optimizer="lamb", **SHARDED)
    with pytest.raises(ValueError, match="ema_overwrite_frequency may need it whole"):
        fit(Net(), optimizer=sgd(use_ema=True, ema_overwrite_frequency=2), **SHARDED)


def test_a_tpus_compiler_is_not_told_that_slots_and_accumulated_gradients_are_equal_on_all_cores(tpu):
    class OneKernel(Net):
        def build(self):
            return keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, use_bias=False)])

    tpu.uses_front_end = True
    options = {"strategy": tpu.strategy(), "accelerator": "auto", "batch_size": 4, "accumulate": 2}
    fit(OneKernel(regression(8)), optimizer="adam", shard_optimizer=True, **options)
    written = re.findall(r"%arg\d+: tensor<\S+> {([^}]*tf.aliasing_output)", tpu.programs[-1])
    assert sum("is_same_data_across_replicas" not in each for each in written) == 4  # Two slots, a gradient, the sums.
