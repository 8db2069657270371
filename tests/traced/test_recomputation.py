"""A recomputed layer trains as the plain one does."""

import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Net, assert_same_run, crash, fit, regression, sgd, weights
from keras import layers

from trainer import recomputed


def as_it_is(layer):
    return layer


class Block(keras.Layer):
    """Has each effect that a second pass could repeat or lose. Its sublayers inherit `training`."""

    def __init__(self, synchronized=False, **options):
        super().__init__(**options)
        self.dense = layers.Dense(5, "tanh", activity_regularizer="l2")
        self.norm, self.dropout = layers.BatchNormalization(synchronized=synchronized), layers.Dropout(0.3)
        self.seen = keras.metrics.Sum()

    def build(self, shape):
        self.dense.build(shape)
        self.norm.build(shape)

    def call(self, x):
        y = tf.nn.dropout(self.dropout(self.norm(self.dense(x))), 0.2)
        y += 0.1 * keras.random.normal(tf.shape(y), dtype=y.dtype)
        self.add_loss(tf.reduce_mean(tf.cast(y, tf.float32) ** 2))
        self.seen.update_state(tf.ones_like(y[:, 0]))
        return x + y


def blocks(wrap, **options):
    return Net(middle=lambda: [wrap(Block(**options)), wrap(keras.Sequential([wrap(Block(**options))]))])


def assert_trains_alike(make_module, tolerance=1e-5, wrap=recomputed, **options):
    options = {"optimizer": sgd(0.05), "batch_size": 12, **options}
    plain, ours = make_module(as_it_is), make_module(wrap)
    expected = fit(plain, **options)
    assert_same_run(ours, fit(ours, **options), plain, expected, tolerance)


@pytest.mark.parametrize(
    "options",
    [{"compile": "eager"}, {"compile": "xla"}, {"precision": "mixed_bfloat16"}, {"devices": 2, "accumulate": 2}],
    ids=str,
)
def test_dropout_statistics_metrics_and_added_losses_are_as_without_it(options):
    tolerance = 2e-2 if "precision" in options else 1e-5
    assert_trains_alike(lambda wrap: blocks(wrap, synchronized="devices" in options), tolerance, **options)


def test_on_a_tpu(tpu):
    assert_trains_alike(lambda wrap: Net(middle=lambda: [wrap(Block())]), strategy=tpu.strategy(2), accelerator="auto")


def test_a_run_that_ran_out_of_memory_goes_on_with_it():
    options = {"optimizer": sgd(0.05), "batch_size": 8, "checkpoint_every": 1, "compile": "eager"}
    expected = fit(plain := blocks(as_it_is), **options)
    crash(blocks(as_it_is), 2, run_dir="run", **options)
    resumed = blocks(recomputed)
    assert_same_run(resumed, fit(resumed, run_dir="run", **options), plain, expected, 1e-5)


class Attention(keras.Layer):
    supports_masking = True

    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, 2, dropout=0.2)

    def call(self, x):
        return x + self.attention(x, x)


def tagger(wrap):
    keras.utils.set_random_seed(0)
    parts = [layers.Embedding(4, 4, mask_zero=True), Attention(), layers.GRU(3), layers.Dense(2, "softmax")]
    for part in (parts[1], parts[2]):
        part.supports_masking = True
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *map(wrap, parts)])
    model.compile(sgd(0.5), "sparse_categorical_crossentropy")
    return model


def test_masks_tables_and_logits_under_keras_fit_and_the_saved_file_is_unchanged():
    x, y = np.array([[1, 2, 0], [3, 0, 0], [2, 2, 1]]), np.array([0, 1, 1])
    models = [tagger(as_it_is), tagger(recomputed)]
    for model in models:
        model.fit(x, y, epochs=2, shuffle=False, verbose=0)
    for expected, found in zip(*(model.weights for model in models), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6, err_msg=found.path)

    layer = layers.Dense(2)
    model = keras.Sequential([keras.Input((3,)), layer])
    model.save("plain.keras")
    recomputed(layer)
    model.save("ours.keras")
    for name in ("config.json", "model.weights.h5"):
        assert zipfile.ZipFile("ours.keras").read(name) == zipfile.ZipFile("plain.keras").read(name)


class Noisy(keras.Layer):
    """x * w * noise, so the gradient of its sum is that sum over w."""

    def __init__(self, draw):
        super().__init__()
        self.draw, self.calls, self.w = draw, 0, self.add_weight(shape=(), initializer="ones")
        self.generator = tf.random.Generator.from_seed(1)

    def call(self, x):
        self.calls += 1
        return x * self.w * self.draw(self, tf.shape(x))


@pytest.mark.parametrize("compiled", [as_it_is, tf.function])
@pytest.mark.parametrize(
    "draw",
    [
        lambda layer, shape: tf.random.normal(shape),
        lambda layer, shape: keras.random.normal(shape),
        lambda layer, shape: layer.generator.normal(shape),
    ],
    ids=["tf.random", "unseeded", "generator"],
)
def test_in_a_loop_of_ones_own_it_runs_twice_with_the_same_noise(draw, compiled):
    layer = recomputed(Noisy(draw))
    layer.build(None)

    @compiled
    def step():
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(layer(tf.ones(8)))
        return total, tape.gradient(total, layer.w)

    total, gradient = step()
    assert layer.calls == 2 and float(gradient) == pytest.approx(float(total), rel=1e-5)
    assert step()[0] != total


def test_a_gradient_penalty_and_a_tensor_kept_as_an_attribute():
    class Keeping(layers.Dense):
        def call(self, x):
            self.hidden = tf.sin(x)
            return super().call(self.hidden * self.gate)

    class Penalized(Net):
        def build(self):
            self.inner = self.middle[0](Keeping(5, "tanh"))
            self.inner.build((None, 5))
            return {"first": keras.Sequential([keras.Input((3,)), layers.Dense(5)]), "": keras.Sequential([self.inner])}

        def loss(self, batch, training):
            with tf.GradientTape() as tape:
                tape.watch(batch[0])
                hidden = self.model["first"](batch[0])
                self.inner.gate = tf.sigmoid(hidden)
                output = self.inner(hidden)
            slopes = tape.gradient(output, batch[0])
            return tf.reduce_sum(slopes**2, 1) + tf.reduce_sum(self.inner.hidden, 1)

    assert_trains_alike(lambda wrap: Penalized(middle=[wrap]))


def test_a_weight_that_is_updated_before_the_backward_pass_counts_as_it_was():
    layer = recomputed(layers.Dense(1, kernel_initializer="ones"))
    layer.build((None, 1))

    @tf.function
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
        layer.kernel.assign([[5.0]])
        return tape.gradient(y, x)

    assert (slope(tf.ones((1, 1))), layer.kernel.numpy()) == (1, 5)


def test_keras_remat_and_remat_scope_are_right_under_dropout():
    class Remat(keras.Layer):
        def __init__(self, wrap):
            super().__init__()
            self.block = Block()
            self.run = wrap(lambda x: self.block(x))

        def call(self, x):
            return self.run(x)

    def layers_of(wrap):
        with keras.RematScope(None if wrap is as_it_is else "full"):
            dropout = layers.Dropout(0.5)
        return [Remat(wrap), dropout]

    assert_trains_alike(lambda wrap: Net(middle=lambda: layers_of(wrap)), wrap=keras.remat)


def test_a_frozen_layer_is_not_written_to():
    def run(wrap):
        frozen = layers.Dense(5, kernel_initializer="identity", trainable=False)
        fit(module := Net(regression, middle=lambda: [wrap(frozen)]), optimizer=sgd(0.1))
        return module, frozen

    module, frozen = run(recomputed)
    np.testing.assert_allclose(weights(module), weights(run(as_it_is)[0]), atol=1e-6)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = frozen(x)
        return tape.gradient(y, x)

    ops = [op.type for op in step.get_concrete_function(tf.ones((1, 5))).graph.get_operations()]
    assert ops.count("BiasAdd") == 2 and "AssignVariableOp" not in ops


def test_it_takes_a_layer():
    with pytest.raises(TypeError, match="takes a Keras layer"):
        recomputed(layers.Dense)


@pytest.mark.parametrize("options", [{"compile": "eager"}, {"devices": 2}], ids=str)
def test_the_modules_own_generators_metrics_and_variables_move_once(options):
    class Noisy(Net):
        wrap = staticmethod(as_it_is)

        def build(self):
            self.seeds, self.generator = keras.random.SeedGenerator(1), tf.random.Generator.from_seed(1)
            self.rows = keras.metrics.Sum()
            self.calls, self.counts = tf.Variable(0.0, trainable=False), tf.Variable([0.0], trainable=False)

            def noise(x):
                self.rows.update_state(tf.ones_like(x[:, 0]))
                self.calls.assign_add(1.0)
                self.counts.scatter_add(tf.IndexedSlices([1.0], [0]))
                x *= self.generator.normal(tf.shape(x)) / self.calls
                return tf.cond(tf.size(x) > 0, lambda: x * keras.random.normal(tf.shape(x), seed=self.seeds), lambda: x)

            noisy = self.wrap(layers.Lambda(noise, output_shape=(5,)))
            return keras.Sequential([keras.Input((3,)), layers.Dense(5), noisy, layers.Dense(1)])

    class Recomputed(Noisy):
        wrap = staticmethod(recomputed)

    options = {"optimizer": sgd(0.1), "max_steps": 2, **options}
    history = fit(module := Recomputed(), **options)
    assert history.history["rows"] == [22, 22] and module.calls.numpy() == module.counts.numpy() == 2
    assert_same_run(module, history, plain := Noisy(), fit(plain, **options), 1e-6)


def test_numpy_draws_the_same_mask_again_in_an_eager_step():
    def masked(wrap):
        mask = layers.Lambda(lambda x: x * np.random.random(5).astype("float32"), output_shape=(5,))
        return Net(middle=lambda: [wrap(mask)])

    assert_trains_alike(masked, compile="eager")
