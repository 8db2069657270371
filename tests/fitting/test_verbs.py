"""evaluate, predict, the range test and the plots."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import MODES, Everything, Mean, Net, assert_same_run, fit, regression, sgd, trainer, weights
from pytest import approx


class Outputs(Net):
    def build(self):
        x = keras.Input((3,))
        return keras.Model(x, {"twice": 2 * x, "pair": (keras.layers.Dense(1)(x), x[:, 0])})

    def loss(self, batch, training):
        return self.model(batch[0])["pair"][0] ** 2


@pytest.mark.parametrize(("devices", "mode"), [*[(1, mode) for mode in MODES], (3, "graph")])
def test_predict_keeps_order_and_structure(devices, mode):
    fit(module := Outputs(), devices=devices)
    x, y = regression(10)
    dataset = tf.data.Dataset.from_tensor_slices
    for inputs, size in ((x.tolist(), 4), (dataset(x).batch(3), None), (dataset((x, y)).batch(4), None)):
        result = trainer(devices=devices, compile=mode, batch_size=size).predict(module, inputs)
        np.testing.assert_array_equal(result["twice"], 2 * x)
        np.testing.assert_array_equal(result["pair"][1], x[:, 0])
        assert type(result["pair"]) is tuple and type(result["twice"]) is np.ndarray


def test_evaluate_from_a_checkpoint_counts_each_example_once():
    fit(trained := Everything(), run_dir="run", devices=3)
    x, y = regression(9, seed=1)
    errors = trained.model(x).numpy() - y
    expected = {"loss": np.mean(errors**2), "error": np.mean(abs(errors)), "rmse": np.mean(errors**2) ** 0.5}
    for devices in (1, 2, 4):
        assert trainer(run_dir="run", devices=devices, batch_size=4).evaluate(Everything()) == approx(expected, 1e-5)


def test_a_trainer_with_no_run_dir_restores_from_its_last_run():
    once = trainer(optimizer=sgd(0.5))
    once.fit(Mean([4.0]))
    assert once.evaluate(Mean(val=[1.0])) == {"loss": 9}
    with pytest.raises(ValueError, match=r"data\('test'\) returned None"):
        once.evaluate(Mean(), "test")
    with pytest.raises(ValueError, match="another model"):
        once.restore(wrong := Net())
    with pytest.raises(FileNotFoundError):
        trainer().predict(wrong, regression()[0])


def test_evaluate_reuses_its_loop_but_sees_a_changed_attribute():
    traces = []

    class Scaled(Mean):
        scale = 1.0

        def loss(self, batch, training):
            traces.append(batch)
            return self.scale * tf.map_fn(abs, super().loss(batch, training))

    fit(module := Scaled([1.0], [2.0]), schedule=0)
    traces.clear()
    assert trainer().evaluate(module) == {"loss": 4} and len(traces) == 1
    module.scale = 3.0
    assert trainer().evaluate(module) == {"loss": 12}


def test_the_range_test_suggests_a_rate_that_works():
    # On (w - 3)**2, SGD converges fastest at 0.5 and diverges above 1.
    result = trainer(optimizer="sgd").find_learning_rate(Mean([3.0]))
    assert 0.02 < result.suggestion < 0.2
    w, losses = 0, []
    for rate in result.rates[:80]:
        losses.append((w - 3) ** 2)
        w -= rate * 2 * (w - 3)
    assert result.losses[:80] == approx(losses, rel=1e-3)
    axes = result.plot().axes[0]
    assert axes.get_xscale() == "log" and list(axes.lines[0].get_ydata()) == result.losses


def test_the_range_test_leaves_the_module_as_it_was():
    tested, plain = Everything(), Everything()
    trainer().find_learning_rate(tested, steps=20)
    assert not hasattr(tested, "model")
    assert_same_run(tested, fit(tested), plain, fit(plain))
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 9)
    trainer(optimizer=sgd(schedule)).find_learning_rate(tested, steps=20)
    np.testing.assert_array_equal(weights(tested), weights(plain))
    assert_same_run(tested, fit(tested), plain, fit(plain))


def test_the_history_plot_overlays_training_and_validation(tmp_path):
    history = fit(Everything(), max_epochs=3)
    panels = {axes.get_title(): axes for axes in history.plot(tmp_path / "plot.png").axes}
    assert list(panels) == ["loss", "error", "rmse", "learning_rate"]
    assert [list(line.get_ydata()) for line in panels["rmse"].lines] == [
        history.history[k] for k in ("rmse", "val_rmse")
    ]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_predict_leaves_out_the_targets_for_a_sequential_model():
    fit(module := Net())
    x, y = regression()
    outputs = trainer().predict(module, tf.data.Dataset.from_tensor_slices((x, y)).batch(8))
    assert outputs == approx(module.model(x).numpy(), abs=1e-6)


class Denoiser(Mean):
    """Its model would take a tuple for one tensor."""

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(2, kernel_initializer="identity")

        def call(self, x):
            return self.dense(tf.reshape(x, [-1, 2]))

    def build(self):
        return self.Model()

    def loss(self, batch, training):
        return (self.model(batch[0]) - batch[1]) ** 2


@pytest.mark.parametrize(("mode", "is_new"), [("auto", False), ("eager", False), ("auto", True)])
def test_predict_leaves_out_targets_that_have_the_shape_of_the_inputs(mode, is_new):
    x = np.arange(6.0).reshape(3, 2)
    fit(module := Denoiser((x, -x)), schedule=0.0, run_dir="run")
    assert trainer(run_dir="run", compile=mode).predict(Denoiser() if is_new else module, (x, -x)) == approx(x)


def test_predict_gives_both_inputs_to_a_model_that_stacks_them():
    class Pair(Denoiser):
        class Model(Denoiser.Model):
            def call(self, pair):
                return self.dense(tf.reduce_sum(tf.stack(pair), 0))

    x = np.arange(6.0).reshape(3, 2)
    fit(module := Pair(((x, x), x)), schedule=0.0, run_dir="run")
    for each in (module, Pair()):
        assert trainer(run_dir="run").predict(each, (x, 2 * x)) == approx(3 * x)


@pytest.mark.parametrize("lengths", [[1, 2], [1] * 5 + [2]])
def test_outputs_of_several_lengths_are_refused_by_name(lengths):
    fit(module := Mean([1.0]))
    with pytest.raises(ValueError, match="one length"):
        trainer().predict(module, tf.data.Dataset.from_tensor_slices(lengths).map(lambda n: tf.ones([1, n])))
