"""One module, the same result however the batch is split."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    MODES,
    Everything,
    Mean,
    Net,
    OneWeight,
    Rate,
    assert_same_run,
    curves,
    fit,
    regression,
    seeds_up_to,
    sgd,
    trainer,
    weights,
)
from pytest import approx

from trainer import Module, TrainerWarning, Weighted

MASKED = np.array([[1.0, 1, 1], [9, 0, 0]]), np.array([[1, 1, 1], [1, 0, 0]])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("split", [{"devices": 2}, {"accumulate": 2, "batch_size": 1}], ids=["replicas", "accumulate"])
def test_tokens_are_weighed_over_the_whole_batch(split, mode):
    history = fit(module := Mean(MASKED), optimizer=sgd(0.5), compile=mode, **split)
    assert (module.w, history.history["loss"]) == (approx(3), approx([21]))


@pytest.mark.parametrize(
    ("y", "options", "w"),
    [
        ([1, 1, 1, 9], {"batch_size": 2, "accumulate": 2}, 3),
        ([1, 1, 10], {}, 4),
        ([4], {}, 4),
        ([10, 10, 10, 10], {"optimizer": sgd(), "clip_norm": 1}, 1),
        ([10, 10, -2, -2], {"optimizer": sgd(), "clip_norm": 1}, 1),
        ([10, 10, -2, -2], {"optimizer": sgd(), "clip_norm": 1, "accumulate": 2, "batch_size": 2}, 1),
        ([10, 10, -2, -2], {"optimizer": sgd(clipnorm=1.0)}, 1),
        ([10, 10, -2, -2], {"optimizer": sgd(global_clipnorm=1.0)}, 1),
        ([10, 10, -2, -2], {"optimizer": sgd(clipvalue=1.0)}, 1),
        ([10, 10, -2, -2], {"optimizer": sgd(loss_scale_factor=64.0), "clip_norm": 1}, 1),
        ([1, 1, 1, 9], {"optimizer": keras.optimizers.LossScaleOptimizer(sgd(0.5))}, 3),
    ],
)
def test_one_step_on_two_replicas(y, options, w):
    fit(module := Mean(np.float64(y)), **{"devices": 2, "optimizer": sgd(0.5), "shuffle": False, **options})
    assert module.w == approx(w)


def test_an_epoch_shorter_than_accumulate_still_updates():
    fit(module := Rate(3), optimizer=sgd(), batch_size=1, accumulate=4)
    assert module.w == 1


@pytest.mark.parametrize("devices", [1, 2])
def test_a_regularizer_counts_once(devices):
    module = Mean([1.0, 1.0], start=1.0, regularizer=keras.regularizers.L2(0.1))
    history = fit(module, optimizer=sgd(0.5), devices=devices)
    assert (module.w, history.history["loss"]) == (approx(0.9), approx([0.1]))


def test_batch_normalization_with_more_replicas_than_rows():
    module = Net(regression(9), middle=lambda: [keras.layers.BatchNormalization()])
    fit(module, batch_size=8, devices=2)
    assert np.isfinite(weights(module)).all()
    first, second = module.model.layers[1].moving_mean.value.values
    np.testing.assert_array_equal(first, second)


def test_each_replica_draws_its_own_dropout():
    class Masks(Rate):
        def build(self):
            self.dropout = keras.layers.Dropout(0.5)
            return super().build()

        def loss(self, batch, training):
            bits = self.dropout(tf.ones([1, 20]), training=True) / 2
            code = tf.reduce_sum(bits * 2.0 ** np.arange(20), 1)
            return {"loss": super().loss(batch, training), "a": Weighted(code, batch), "b": Weighted(code, 1 - batch)}

    history = fit(Masks(np.float32([1, 0])), devices=2, shuffle=False, max_epochs=3).history
    assert len({*history["a"], *history["b"]}) == 6


class Tagger(Module):
    """Embeddings, a mask, both kinds of regularizer, synchronized statistics and a Keras metric."""

    def __init__(self, rows, batches, seed, normalize):
        random = np.random.default_rng(seed)
        self.arrays = random.integers(0, 6, (rows, 4)), random.normal(size=(rows, 4)), random.random((rows, 4)) < 0.6
        self.batches, self.normalize = batches, normalize

    def build(self):
        self.rmse = keras.metrics.RootMeanSquaredError()
        return keras.Sequential(
            [
                keras.layers.Embedding(6, 3, embeddings_initializer="glorot_normal"),
                *[keras.layers.BatchNormalization(synchronized=True)] * self.normalize,
                keras.layers.Dense(1, kernel_regularizer="l2"),
            ]
        )

    def loss(self, batch, training):
        ids, y, mask = batch
        prediction = self.model(ids, training=training)[..., 0]
        self.rmse.update_state(y, prediction)
        return {"loss": Weighted((prediction - y) ** 2, mask), "size": tf.reduce_mean(tf.abs(y))}

    def data(self, split):
        return tf.data.Dataset.from_tensor_slices(self.arrays).batch(self.batches) if self.batches else self.arrays


@pytest.mark.parametrize("seed", seeds_up_to(4, 10))
def test_any_split_gives_the_one_device_run(seed):
    random = np.random.default_rng(seed)
    devices, accumulate, size = 1 + seed % 4, int(random.integers(1, 4)), int(random.integers(1, 7))
    rows, as_dataset, clip = int(random.integers(5, 24)), seed % 3 == 0, random.choice([None, 0.3])

    def run(size, **options):
        module = Tagger(rows, size * as_dataset, seed, normalize=accumulate == 1)
        options |= {"optimizer": sgd(0.1, momentum=0.9, weight_decay=0.01), "clip_norm": clip, "max_epochs": 2}
        return module, fit(module, batch_size=None if as_dataset else size, **options)

    assert_same_run(*run(size, devices=devices, accumulate=accumulate), *run(size * accumulate), 1e-5)


def test_the_graph_does_not_grow_with_accumulate():
    def traces(accumulate):
        calls = []

        class Counting(Rate):
            def loss(self, batch, training):
                calls.append(batch)
                return super().loss(batch, training)

        fit(Counting(32), batch_size=1, accumulate=accumulate)
        return len(calls)

    assert traces(2) == traces(32)


class Scalar(Mean):
    def __init__(self, reduce):
        super().__init__(np.float32([1, 1, 10]))
        self.reduce = reduce

    def loss(self, batch, training):
        return self.reduce(batch[:, None], self.model(batch)[:, None])


@pytest.mark.parametrize("reduce", [keras.losses.MeanSquaredError(), lambda y, w: tf.reduce_mean((y - w) ** 2)])
def test_scalar_means_are_right_on_replicas(reduce):
    history = fit(module := Scalar(reduce), optimizer=sgd(0.5), devices=2)
    assert (module.w, history.history["loss"]) == (approx(4), approx([34]))


def test_a_loss_object_is_right_where_replicas_wait_for_each_other_inside_loss():
    class Synchronized(Net):
        def loss(self, batch, training):
            return keras.losses.MeanSquaredError()(batch[1], self.model(batch[0], training=training))

    one, two = (Synchronized(middle=lambda: [keras.layers.BatchNormalization(synchronized=True)]) for _ in range(2))
    assert_same_run(two, fit(two, optimizer="sgd", devices=2), one, fit(one, optimizer="sgd"), tolerance=1e-5)
    strategy = two.model.weights[0].value.distribute_strategy
    halves = strategy.run(lambda: keras.losses.MeanSquaredError()(tf.ones([1, 1]), tf.zeros([1, 1])))
    assert strategy.reduce("sum", halves, None) == 1  # Keras divides by the replicas again, as its own `fit` needs.


@pytest.mark.parametrize(
    "reduce",
    [
        keras.losses.MeanSquaredError(reduction="sum"),
        lambda y, w: tf.sqrt(tf.reduce_mean((y - w) ** 2)),
        lambda y, w: tf.nn.compute_average_loss((y - w) ** 2),
    ],
)
def test_other_scalars_are_refused_on_replicas(reduce):
    with pytest.raises(ValueError, match="value for each example"):
        fit(module := Scalar(reduce), devices=2)
    assert module.w == 0


def test_a_sum_is_doubted_under_accumulation():
    with pytest.warns(TrainerWarning, match="not a mean"):
        fit(Scalar(keras.losses.MeanSquaredError(reduction="sum")), accumulate=2)


@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_stays_near_float32_and_leaves_the_policy(precision):
    options = {"optimizer": keras.optimizers.LossScaleOptimizer(sgd(0.05), initial_scale=64.0), "max_epochs": 3}
    history = fit(module := Net(), precision=precision, devices=2, **options)
    assert module.model.layers[0].compute_dtype == precision.removeprefix("mixed_")
    assert keras.config.dtype_policy().name == "float32"
    assert_same_run(module, history, exact := Net(), fit(exact, **options), 0.03)


@pytest.mark.parametrize("options", [{"devices": 2}, {"compile": "xla"}, {"accumulate": 2, "batch_size": 1}], ids=str)
def test_an_overflow_anywhere_costs_no_step(options):
    class Half(Mean):
        def build(self):
            return keras.Sequential(
                [keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")]
            )

        def loss(self, batch, training):
            return -tf.cast(self.model(batch), tf.float32)

    # The second row's scaled gradient is 2**15 * 8 / 2 or more, and float16 ends just short of 2**16.
    module = Half([[0.0], [8.0]])
    history = fit(
        module, precision="mixed_float16", optimizer=sgd(), max_steps=5, log_every=1, shuffle=False, **options
    )
    halvings = 3 if "accumulate" in options else 2
    assert weights(module) == [4 * 5]
    logged = curves(f"{history.run_dir}/train")
    assert (logged["skipped_steps"][-1], logged["loss_scale"][-1]) == ((5, 0), (5, 2 ** (15 - halvings)))


def test_the_loss_scale_grows_after_steps_with_no_overflow():
    optimizer = keras.optimizers.LossScaleOptimizer(sgd(), initial_scale=4.0, dynamic_growth_steps=2)
    history = fit(module := Rate(), optimizer=optimizer, max_steps=5, log_every=1)
    assert [scale for _, scale in curves(f"{history.run_dir}/train")["loss_scale"]] == [4, 8, 8, 16, 16]
    assert module.w == 5


def test_a_given_strategy_is_used_as_it_is():
    fit(Rate(), devices=2)  # Makes the logical CPUs.
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())
    for given in (strategy, tf.distribute.OneDeviceStrategy("CPU:1")):
        fit(module := Mean([1.0, 1, 10]), strategy=given, optimizer=sgd(0.5))
        assert module.w == approx(4)
        assert given.extended.variable_created_in_scope(module.model.w.value)


def test_what_cannot_be_mirrored_is_refused():
    class Early(Everything):
        def build(self):
            model = super().build()
            self.rmse = metric
            return model

    metric = keras.metrics.RootMeanSquaredError()
    with pytest.raises(ValueError, match=r"outside build\(\)"):
        fit(Early(), devices=2)
    fit(module := Rate())
    with pytest.raises(ValueError, match="built for 1 CPU"):
        fit(module, devices=2)
    with pytest.raises(ValueError, match="accumulate=4"):
        fit(Rate(), optimizer=sgd(gradient_accumulation_steps=4))


@pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="this machine has a GPU")
def test_an_absent_gpu_is_an_error_when_work_starts():
    on_gpu = trainer(accelerator="GPU")
    with pytest.raises(RuntimeError, match="sees no GPU"):
        on_gpu.fit(Rate())


@pytest.mark.parametrize(
    "reduce",
    [
        lambda values, mask: tf.reduce_sum(values * mask) / tf.reduce_sum(mask),
        lambda values, mask: tf.reduce_mean(tf.boolean_mask(values, mask > 0)),
    ],
)
def test_a_masked_mean_is_refused_even_where_the_first_rows_have_one_mask(reduce):
    class MaskedMean(Mean):
        def loss(self, batch, training):
            return reduce((self.model(batch[0]) - batch[0]) ** 2, batch[1])

    with pytest.raises(ValueError, match="masked mean"):
        fit(MaskedMean((np.arange(16.0), np.float32([1] * 12 + [0] * 4))), devices=2, shuffle=False)


def test_a_model_of_one_batch_size_can_accumulate_a_scalar():
    class Stateful(Mean):
        def build(self):
            return keras.Sequential([keras.Input((2, 1), batch_size=4), keras.layers.GRU(1, stateful=True)])

        def loss(self, batch, training):
            return tf.reduce_mean(self.model(batch))

    assert fit(Stateful(np.ones((8, 2, 1))), batch_size=4, accumulate=2).steps == [1]


def test_add_loss_is_kept_apart_where_replicas_wait_for_each_other():
    class Activity(keras.layers.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_mean(x**2))
            return x

    one, two = (Net(middle=lambda: [Activity(), keras.layers.BatchNormalization(synchronized=True)]) for _ in range(2))
    assert_same_run(two, fit(two, optimizer="sgd", devices=2), one, fit(one, optimizer="sgd"), tolerance=1e-5)


def test_a_metric_that_does_not_add_up_is_doubted_on_replicas():
    class Largest(keras.Metric):
        def __init__(self):
            super().__init__()
            self.largest = self.add_variable((), "zeros")

        def update_state(self, values):
            self.largest.assign(tf.maximum(self.largest, tf.reduce_max(values)))

        def result(self):
            return self.largest

    class Watched(Mean):
        def build(self):
            self.in_a_tuple = (Largest(),)
            return super().build()

        def loss(self, batch, training):
            self.in_a_tuple[0].update_state(batch)
            return super().loss(batch, training)

    assert fit(Watched([1.0, 3.0])).history["in_a_tuple/0"] == [3]
    with pytest.raises(TrainerWarning, match="overwrites a variable"):
        fit(Watched([1.0, 3.0]), devices=2)


@pytest.mark.parametrize("devices", [1, 2])
def test_long_rows_do_not_overflow_float16(devices):
    class Tokens(Mean):
        def build(self):
            return keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])

        def loss(self, batch, training):
            return -tf.cast(self.model(batch), tf.float32)

    fit(module := Tokens(np.ones((2, 64, 1))), precision="mixed_float16", optimizer=sgd(), devices=devices)
    assert weights(module) == [1]


def test_loss_may_change_its_batch():
    class Halved(Mean):
        def loss(self, batch, training):
            batch["y"] /= 2
            return tf.reduce_mean(super().loss(batch.pop("y"), training))

    fit(module := Halved({"y": np.array([2.0, 6.0])}), optimizer=sgd(0.5), batch_size=1, accumulate=2)
    assert module.w == approx(2)


@pytest.mark.parametrize("flatten", [lambda values, y: values[y > 0], lambda values, y: tf.reshape(values, [-1])])
def test_an_added_loss_is_a_mean_over_the_rows_beside_flattened_tokens(flatten):
    class Adding(OneWeight):
        def call(self, y):
            self.add_loss(-self.w * tf.reduce_mean(y))
            return super().call(y)

    class Tokens(Mean):
        def build(self):
            return Adding()

        def loss(self, batch, training):
            return flatten(0 * self.model(batch), batch)

    def batches():
        return tf.data.Dataset.from_generator(
            lambda: [[[1.0]], [[3.0, 3.0, 3.0]]], output_signature=tf.TensorSpec([1, None])
        )

    fit(module := Tokens(batches), optimizer=sgd(), accumulate=2)
    assert module.w == approx((1 + 3) / 2)


def test_a_loss_that_selects_its_tokens_is_right_and_not_doubted():
    class Selecting(Mean):
        def build(self):
            return keras.Sequential([keras.Input((2,)), keras.layers.Embedding(3, 1, "zeros", mask_zero=True)])

        def loss(self, batch, training):
            return -self.model(batch)[batch != 0]

    fit(module := Selecting(np.array([[1, 0], [2, 2]])), optimizer=sgd(), devices=2)
    assert weights(module) == approx([0, 1 / 3, 2 / 3])
