"""The loop on one device: its arithmetic, its clock and its traces."""

import itertools
import math

import attrs
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    MODES,
    Everything,
    Ids,
    Mean,
    Net,
    Rate,
    assert_same_run,
    curves,
    fit,
    regression,
    sgd,
    trainer,
    weights,
)
from pytest import approx

from callbacks import Lambda, LayerStats
from trainer import Callback, Module, Weighted
from trainer.backend import internals
from trainer.inference.totals import Totals
from trainer.pace import Pace
from trainer.traced import blocks
from trainer.traced.page_loop import PageLoop


@pytest.mark.parametrize("as_dataset", [False, True])
@pytest.mark.parametrize("mode", [*MODES, "auto"])
def test_same_weights_as_a_hand_written_loop(mode, as_dataset):
    x, y = regression()
    module = Net(tf.data.Dataset.from_tensor_slices((x, y)).batch(8) if as_dataset else (x, y))
    options = {} if as_dataset else {"batch_size": 8, "shuffle": False}
    history = fit(module, compile=mode, max_epochs=2, schedule=lambda step: 0.05 / (1 + step), **options)

    keras.utils.set_random_seed(0)
    model, optimizer, losses = Net().build(), keras.optimizers.Adam(), []
    for step, start in enumerate([0, 8, 16] * 2):
        with tf.GradientTape() as tape:
            errors = (model(x[start : start + 8]) - y[start : start + 8]) ** 2
            loss = tf.reduce_mean(errors)
        optimizer.learning_rate = 0.05 / (1 + step)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        losses += errors.numpy().ravel().tolist()
    assert weights(module) == approx(np.concatenate([w.ravel() for w in model.get_weights()]), abs=1e-6)
    assert history.history["loss"] == approx([np.mean(losses[:22]), np.mean(losses[22:])], rel=1e-5)


@pytest.mark.parametrize("as_dataset", [False, True])
def test_new_rates_blocks_and_epochs_neither_retrace_nor_recompile(as_dataset, monkeypatch):
    def counts(rows, **options):
        traces, shapes = [], set()

        class Counting(Rate):
            def loss(self, batch, training):
                traces.append(training)
                return super().loss(batch, training)

        def run(self, page, plan=None, run=blocks.Blocks.run):
            shapes.add(tuple(tuple(tensor.shape) for tensor in page.tensors if page.form.layout != "boxed"))
            return run(self, page, plan)

        with monkeypatch.context() as patch:
            patch.setattr(blocks.Blocks, "run", run)
            data = tf.data.Dataset.range(rows).batch(4) if as_dataset else rows
            fit(Counting(data), compile="xla", batch_size=None if as_dataset else 4, **options)
        return len(traces), len(shapes)

    once, _ = counts(4)
    busy = {"max_epochs": 3, "schedule": lambda step: 1 / (1 + step), "log_every": 7}
    assert counts(80, **busy) == (once, 1)
    assert counts(81, **busy) == (once + 1, 2)


def test_xla_takes_the_number_of_batches_as_a_value(monkeypatch):
    """If the count were a constant to XLA, it would compile again for each, with no new trace to show it."""
    texts = []

    def run(self, page, plan=None, run=blocks.Blocks.run):
        if not texts:
            arguments = tf.nest.map_structure(tf.TensorSpec.from_tensor, tf.nest.flatten(self._arguments(page, plan)))
            block = self.function(page, plan)
            loop = tf.function(lambda *a: block(list(a[:-3]), *a[-3:]), jit_compile=True, autograph=False)
            texts.append(loop.experimental_get_compiler_ir(*arguments)(stage="hlo"))
        return run(self, page, plan)

    monkeypatch.setattr(blocks.Blocks, "run", run)
    fit(Rate(4), compile="xla")
    assert "while(" in texts[0]


class Convolution(Net):
    def loss(self, batch, training):
        x, y = batch
        return super().loss((tf.nn.conv1d(x[..., None], tf.ones((1, 1, 1)), 1, "SAME")[..., 0], y), training)


class Pooled(Convolution):
    def loss(self, batch, training):
        return super().loss((tf.nn.max_pool1d(batch[0][..., None], 2, 1, "SAME")[..., 0], batch[1]), training)


class Text(Net):
    def loss(self, batch, training):
        return super().loss((tf.strings.to_number(tf.strings.as_string(batch[0])), batch[1]), training)


class ShapeFromValues(Net):
    def loss(self, batch, training):
        return super().loss(batch, training) + tf.reduce_sum(tf.ones([tf.cast(batch[0][0, 0] > 0, tf.int32)]))


class Asserting(Net):
    def loss(self, batch, training):
        tf.debugging.assert_less(batch[0], 100.0)
        return super().loss(batch, training)


@pytest.mark.parametrize(
    ("module", "mode"), [(Net, "xla"), (Convolution, "xla"), (Pooled, "graph"), (Text, "graph"), (Asserting, "graph")]
)
def test_auto_uses_xla_where_it_is_faster_and_possible(module, mode, capsys):
    history = fit(auto := module(), compile="auto", progress=True, batch_size=8)
    assert f"compile={mode}" in capsys.readouterr().out
    assert_same_run(auto, history, graph := module(), fit(graph, batch_size=8), 1e-5)


@pytest.mark.parametrize("mode", ["auto", "xla"])
def test_xla_gets_no_loop_around_a_convolution(mode, monkeypatch):
    loops, call = [], PageLoop.__call__
    monkeypatch.setattr(PageLoop, "__call__", lambda *a: loops.append(internals.is_tracing_for_xla()) or call(*a))
    fit(Convolution(), compile=mode, batch_size=11)
    fit(Net(), compile=mode, batch_size=11)
    assert loops == [False, True]


@pytest.mark.parametrize("kind", [ShapeFromValues, type("Both", (ShapeFromValues, Convolution), {})])
def test_auto_copes_with_shapes_that_depend_on_values(kind):
    history = fit(auto := kind(), compile="auto", batch_size=2)
    assert_same_run(auto, history, graph := kind(), fit(graph, batch_size=2), 1e-5)


def test_eager_mode_gives_loss_real_values():
    seen = []

    class Peeking(Mean):
        def loss(self, batch, training):
            seen.extend(batch.numpy())
            return super().loss(batch, training)

    fit(Peeking([1.0, 2.0]), compile="eager")
    assert set(seen) == {1, 2}


def test_python_branches_on_tensors_work():
    class Branching(Mean):
        def loss(self, batch, training):
            if tf.reduce_sum(batch) > 0:
                batch = 2 * batch
            return super().loss(batch, training)

    fit(module := Branching([1.0, 2.0]), optimizer=sgd(0.5))
    assert module.w == 3


MASKED = np.array([[1.0, 1, 1], [9, 0, 0]]), np.array([[1, 1, 1], [1, 0, 0]], bool)


@pytest.mark.parametrize("size", [1, 2])
def test_means_are_over_tokens_whatever_the_batch(size):
    history = fit(module := Mean(MASKED, MASKED), schedule=0, batch_size=size)
    assert history.history == {"loss": [21], "val_loss": [21], "learning_rate": [0]}
    assert trainer(batch_size=size).evaluate(module) == {"loss": 21}


@pytest.mark.parametrize(
    ("values", "weights", "mean"),
    [
        ([[1.0, 3], [5, 7]], [1, 3], 5),  # A weight for each row, though the two axes are of one size.
        ([1.0, 5], [[1], [3]], 4),
        ([[1.0, 3], [5, 7]], [[0, 1]], 5),
        ([1.0, math.nan], [True, False], 1),
        (tf.ragged.constant([[1.0, 1, 1], [9]]), [1, 3], 5),
    ],
)
def test_weighted(values, weights, mean):
    class Reporting(Rate):
        def loss(self, batch, training):
            return {"loss": super().loss(batch, training), "x": Weighted(values, weights)}

    assert fit(Reporting(2)).history["x"] == [mean]


def test_sums_stay_exact_over_a_billion_tokens():
    totals = Totals({"loss": range(1)})
    for _ in range(1000):
        totals.add(np.tile(np.float32([3003, 1001]), (1000, 1)))
    assert totals.get_state() == {"loss": [3_003_000_000, 1_001_000_000]}


def test_a_layer_in_two_models_is_regularized_once():
    class Shared(Rate):
        def build(self):
            layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", kernel_regularizer="l2")
            return {key: keras.Sequential([keras.Input((1,)), layer]) for key in "ab"}

        def loss(self, batch, training):
            return self.model["a"](batch[:, None]) + self.model["b"](batch[:, None])

    assert fit(Shared()).history["loss"] == approx([0.01])


@pytest.mark.parametrize("mode", MODES)
def test_building_an_unbuilt_model_takes_no_batch_and_moves_no_state(mode):
    class Lazy(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dropout(0.5)]

        def call(self, x, training=None):
            return self.parts[1](self.parts[0](x, training=training), training=training)

    class Unbuilt(Mean):
        def build(self):
            return Lazy()

        def loss(self, batch, training):
            return self.model(batch, training=training) ** 2

    once = iter([[[8.0], [8.0]], [[2.0], [2.0]]])
    module = Unbuilt(tf.data.Dataset.from_generator(lambda: once, output_signature=tf.TensorSpec([2, 1])))
    assert fit(module, compile=mode).steps == [2]
    assert module.model.parts[0].moving_mean.numpy() == [8 / 4 + 2 / 2]
    assert module.model.parts[1].seed_generator.state.numpy()[1] == 2


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_embedding_gradients_add_up_over_a_repeated_id(mode):
    class Embedded(Mean):
        def build(self):
            return keras.Sequential([keras.layers.Embedding(3, 1, embeddings_initializer="zeros")])

        def loss(self, batch, training):
            return -self.model(batch)

    optimizer = keras.optimizers.Adagrad(1.0, initial_accumulator_value=1.0, epsilon=0)
    fit(module := Embedded([0, 0, 0, 2]), optimizer=optimizer, compile=mode)
    assert weights(module) == approx([0.75 / math.hypot(1, 0.75), 0, 0.25 / math.hypot(1, 0.25)])


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [5]),
        ({"max_epochs": 2}, [5, 10]),
        ({"max_steps": 7}, [5, 7]),
        ({"max_steps": 12, "max_epochs": 2}, [5, 10]),
        ({"max_epochs": 4, "steps_per_epoch": 4}, [4, 8, 12, 16]),
        ({"max_epochs": 2, "validate_every": 4}, [4, 8, 10]),
        ({"max_epochs": 3, "validate_every": "2 Epochs"}, [10, 15]),
        ({"max_epochs": 2, "accumulate": 2}, [3, 6]),
    ],
)
@pytest.mark.parametrize("kind", ["arrays", "known", "unknown"])
def test_rows_and_limits(kind, options, steps):
    dataset = tf.data.Dataset.range(9).batch(2)
    module = Rate({"arrays": 9, "known": dataset, "unknown": dataset.filter(lambda _: True)}[kind])
    history = fit(module, optimizer=sgd(), batch_size=2 if kind == "arrays" else None, **options)
    assert (history.steps, module.w) == (steps, steps[-1])


def test_a_stream_carries_on_from_epoch_to_epoch():
    history = fit(Ids(tf.data.Dataset.range(3).batch(1)), steps_per_epoch=1, max_epochs=3, accumulate=2)
    assert history.history["id"] == [0.5, 1, 1.5]
    assert fit(Ids(tf.data.Dataset.counter().batch(1)), steps_per_epoch=2, max_epochs=2).history["id"] == [0.5, 2.5]


def test_hooks_run_in_order_at_their_steps():
    calls = []

    class Recorder(Callback):
        every = 3

    for name in ("on_start", "on_step", "on_validation", "on_epoch_end", "on_end"):
        setattr(Recorder, name, lambda self, run, name=name: calls.append((name[3:], run.step, run.epoch)))
    fit(Rate(6), batch_size=1, max_steps=10, validate_every=2, callbacks=[Recorder()])
    assert calls == [
        *[("start", 0, 0), ("validation", 2, 0), ("step", 3, 0), ("validation", 4, 0)],
        *[("step", 6, 1), ("validation", 6, 1), ("epoch_end", 6, 1)],
        *[("validation", 8, 1), ("step", 9, 1), ("validation", 10, 1), ("end", 10, 1)],
    ]


@pytest.mark.parametrize("hook", ["on_step", "on_epoch_end"])
def test_stopping_ends_a_row_and_a_curve(hook):
    stop = Lambda(**{hook: lambda run: run.stop()}, every=3)
    history = fit(Rate(3, [0.0]), batch_size=1, max_epochs=9, validate_every=2, callbacks=[stop])
    assert history.steps == [2, 3]
    assert [step for step, _ in curves(f"{history.run_dir}/train")["loss"]] == [3]


def test_max_time_pauses_without_ending_a_row():
    options = {"run_dir": "run", "max_epochs": 1, "batch_size": 1, "optimizer": sgd()}
    assert fit(module := Rate(5), max_time="0.000001 s", **options).steps == []
    assert module.w == 1
    assert fit(Rate(5), **options).history["loss"] == [-2]


def test_blocks_grow_to_a_quarter_of_a_second():
    clock = itertools.accumulate([0, 0, 0.001, 0, 0.008, 0, 0.0625, 0, 10])
    pace, sizes = Pace(lambda: next(clock)), []
    for _ in range(4):
        pace.begin()
        pace.end(pace.steps)
        sizes.append(pace.steps)
    assert sizes == [8, 64, approx(256, abs=1), 6]


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_watching_never_changes_a_bit(mode):
    options = {"compile": mode, "max_epochs": 2, "batch_size": 3}
    expected = fit(plain := Everything(), log_every=None, checkpoint_every=None, **options)
    watcher = Lambda(on_step=lambda run: trainer().evaluate(run.module), every=5)
    history = fit(watched := Everything(), log_every=1, checkpoint_every=3, callbacks=[watcher], **options)
    assert_same_run(watched, history, plain, expected)


def test_keras_metrics_are_reset_and_kept_apart():
    class Measured(Mean):
        def build(self):
            self.total, self.held_out = keras.metrics.Sum(), keras.metrics.Sum()
            return super().build()

        def loss(self, batch, training):
            self.total.update_state(batch)
            if not training:
                self.held_out.update_state(batch)
            return super().loss(batch, training)

    history = fit(Measured([1.0, 2, 3], [10.0, 20]), max_epochs=2, batch_size=2).history
    assert (history["total"], history["val_total"], history["val_held_out"]) == ([6, 6], [30, 30], [30, 30])
    assert "held_out" not in history


def test_a_second_fit_goes_on_with_a_fresh_optimizer_and_sees_trainable():
    optimizer = sgd(1.0, momentum=0.5)
    module, twice = Rate(), trainer(optimizer=optimizer, max_steps=2)
    assert [twice.fit(module).run_dir for _ in range(2)] == ["runs/Rate-1", "runs/Rate-2"]
    assert module.w == 2 * (1 + 1.5)
    assert not optimizer.built and optimizer.iterations.numpy() == 0

    fit(net := Net())
    net.model.layers[0].trainable, before = False, weights(net)
    fit(net)
    assert (weights(net) != before).tolist() == [False] * 20 + [True] * 6


def test_a_module_may_be_a_frozen_attrs_class():
    @attrs.frozen
    class Frozen(Module):
        y: float
        build, loss = (lambda self: Mean().build()), Mean.loss

        def data(self, split):
            return [self.y]

    assert trainer().check(module := Frozen(4.0)).ok
    assert fit(module, optimizer=sgd(0.5)).history["val_loss"] == [0]


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_points_inside_a_block_have_their_own_loss_rate_and_norm(mode):
    class Wide(Mean):
        def build(self):
            return keras.Sequential([keras.layers.Dense(4096, use_bias=False, kernel_initializer="zeros")])

        def loss(self, batch, training):
            return {"loss": tf.reduce_sum(self.model(batch), 1), "id": batch}

    options = {"batch_size": 1, "shuffle": False, "log_every": 3, "schedule": lambda step: step, "compile": mode}
    logged = curves(fit(Wide(np.arange(1.0, 61)[:, None]), **options).run_dir + "/train")
    assert logged["id"] == logged["learning_rate"] == [(step, step - 1) for step in range(3, 61, 3)]
    assert logged["gradient_norm"] == [(step, approx(64 * step)) for step in range(3, 61, 3)]


def test_no_case_op_waits_for_the_model(monkeypatch):
    """XLA would interpret the whole model to see if the op's index is a constant, which can take minutes."""
    monkeypatch.delattr(tf, "switch_case")
    fit(module := Rate(), optimizer=sgd(), max_steps=2, callbacks=[LayerStats(every=2)])
    assert module.w == 2
