"""Keras's callbacks, held against `model.fit`, and across a kill."""

import collections
import os
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Crash, Net, Rate, curves, files, fit, regression, sgd, weights
from keras import callbacks
from keras_scripts.twins import X, Y, assert_alike, both, fresh, keras_fit, killed_and_resumed, our_fit, regressor
from pytest import approx

from callbacks import EarlyStopping, Lambda

DATA = {"x": X, "y": Y, "batch_size": 5, "validation_data": (X[:7], -Y[:7])}  # The validation loss soon rises.


class Recorder(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.calls = []


def _recording(hook):
    def record(self, *arguments, logs=None):
        numbers, logs = (arguments, logs) if logs is not None else (arguments[:-1], arguments[-1])
        self.calls.append((hook, *numbers, {name: round(value, 3) for name, value in logs.items()}))

    return record


for _part in ("train", "test", "epoch", "train_batch", "test_batch"):
    for _hook in (f"on_{_part}_begin", f"on_{_part}_end"):
        setattr(Recorder, _hook, _recording(_hook))


def recorded(fit, **options):
    model, recorder = regressor(**options), Recorder()
    history = fit(model, **DATA, epochs=4, initial_epoch=1, validation_freq=[2, 4], callbacks=[recorder])
    return model, history, recorder.calls, recorder.params


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_every_hook_in_the_same_order_with_the_same_logs(steps_per_execution):
    ours, theirs = both(lambda fit: recorded(fit, steps_per_execution=steps_per_execution))
    assert ours[2:] == theirs[2:]


def test_each_hook_is_called_once_across_a_kill():
    resumed = killed_and_resumed(recorded, 5, checkpoint_every=4)
    assert resumed[2] == fresh(recorded, our_fit)[2]


def test_a_finished_stage_leaves_the_next_stages_rows_in_their_file():
    def script(fit):
        model, logger = regressor(), callbacks.CSVLogger("log.csv", append=True)
        fit(model, X, Y, callbacks=[logger])
        fit(model, X, Y, initial_epoch=1, epochs=4, callbacks=[logger])

    with pytest.warns(UserWarning, match="already finished"):
        killed_and_resumed(script, 3, checkpoint_every=2)
    assert [line[0] for line in Path("log.csv").read_text().split()[1:]] == list("0123")


def test_a_stage_after_a_paused_one_is_warned_of():
    our_fit(model := regressor(), X, Y, epochs=3, max_time="0.000001 s", run_dir="run")
    with pytest.warns(UserWarning, match="max_time paused the run in run, .* delete run.from-epoch-3"):
        our_fit(model, X, Y, initial_epoch=3, epochs=4, run_dir="run")


def test_our_monitors_wait_for_the_first_validation():
    history = our_fit(regressor(sgd(0.0)), **DATA, epochs=9, validation_freq=2, callbacks=[EarlyStopping(patience=1)])
    assert history.epoch == [0, 1, 2, 3]


def test_a_branch_keeps_trainable_flags_only_with_the_callback_that_set_them():
    class Freeze(callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if epoch == 0:
                self.model.layers[0].trainable = False

    def trains(name, *given, **options):
        our_fit(model := regressor(), X, Y, callbacks=given, run_dir=name, **options)
        return model.layers[0].trainable

    assert not trains("parent", Freeze())
    assert not trains("same", Recorder(), Freeze(), epochs=2, start_from="parent")
    assert trains("without", Recorder(), epochs=2, start_from="parent")


def test_a_url_that_a_callback_was_given_is_not_saved():
    (notifier := callbacks.Callback()).url = "https://example.invalid/ping/s3cr3t"
    our_fit(regressor(), X, Y, callbacks=[notifier], run_dir="run")
    assert not any(b"s3cr3t" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


def stock(fit):
    model = regressor()
    given = [
        callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        callbacks.ReduceLROnPlateau(patience=2, factor=0.5),
        callbacks.EarlyStopping(patience=4, min_delta=0.01, restore_best_weights=True),
        callbacks.ModelCheckpoint("out/best-{epoch}.keras", save_best_only=True),
        callbacks.ModelCheckpoint("out/every-{epoch}-{batch}.weights.h5", save_weights_only=True, save_freq=4),
        callbacks.CSVLogger("out/log.csv"),
        callbacks.TensorBoard("out/board"),
        callbacks.TerminateOnNaN(),
    ]
    os.makedirs("out", exist_ok=True)
    history = fit(model, **DATA, epochs=20, callbacks=given)
    names = sorted(os.listdir("out"))
    best = keras.saving.load_model(f"out/{max(name for name in names if name.startswith('best'))}")
    saved = np.concatenate([np.ravel(each.numpy()) for each in best.weights + best.optimizer.variables])
    table = Path("out/log.csv").read_text()
    board = {tag: dict(points) for tag, points in curves("out/board/train").items()}
    shutil.rmtree("out")
    return model, history, names, saved, table, board


def test_the_stock_callbacks_and_their_files():
    ours, theirs = both(stock)
    assert len(ours[1].epoch) < 20 and ours[1].history["learning_rate"][-1] < 0.05
    assert ours[2] == theirs[2]
    np.testing.assert_allclose(ours[3], theirs[3], atol=1e-5)
    (header, *rows), (their_header, *their_rows) = ours[4].split(), theirs[4].split()
    assert header == their_header
    np.testing.assert_allclose(np.loadtxt(rows, delimiter=","), np.loadtxt(their_rows, delimiter=","), atol=1e-5)
    assert ours[5] == {tag: approx(points, abs=1e-5) for tag, points in theirs[5].items()}

    resumed = killed_and_resumed(stock, 13, checkpoint_every=8)  # A row of the CSV lies after the checkpoint.
    assert_alike(resumed, ours, 0)
    assert (resumed[2], resumed[4], resumed[5]) == (ours[2], ours[4], ours[5])
    np.testing.assert_array_equal(resumed[3], ours[3])


def test_attributes_survive_a_kill_but_for_settings_and_secrets():
    class Keeper(callbacks.Callback):
        def __init__(self, note, seen):
            super().__init__()
            self.note, self.seen, self.api_key = note, seen, "kept-out-of-files"
            self.counts, self.recent, self.sums = collections.Counter(), collections.deque(maxlen=2), np.zeros(2)

        def on_train_begin(self, logs=None):
            self.model.set_weights([np.ones_like(each) / 4 for each in self.model.get_weights()])
            self.model.optimizer.learning_rate = 0.01

        def on_epoch_end(self, epoch, logs=None):
            self.seen.append((epoch, "end"))
            self.counts[epoch % 2] += 1
            self.recent.append(epoch)
            self.sums += epoch
            self.model.optimizer.learning_rate = 0.02

    notes = iter(["whole", "killed", "resumed"])

    def script(fit):
        model, seen = regressor(), []
        keeper = Keeper(next(notes), seen)
        return model, fit(model, **DATA, epochs=3, callbacks=[keeper]), keeper, seen

    whole, resumed = fresh(script, our_fit), killed_and_resumed(script, 8, checkpoint_every=7)
    assert_alike(resumed, whole, 0)
    keeper, seen = resumed[2:]
    assert (keeper.note, seen, keeper.counts) == ("resumed", [(0, "end"), (1, "end"), (2, "end")], {0: 2, 1: 1})
    assert (list(keeper.recent), keeper.sums.tolist()) == ([1, 2], [3, 3])
    assert not any(b"kept-out-of-files" in content for content in files("run").values())


def test_a_hook_stops_within_an_epoch_and_another_evaluates():
    class Stop(callbacks.Callback):
        def on_batch_end(self, batch, logs=None):
            self.model.stop_training = int(self.model.optimizer.iterations.numpy()) == 5

    class Evaluate(callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["held"] = float(self.model.get_metrics_result()["mae"])
            logs["held_loss"] = float(self.model.get_metrics_result()["loss"])
            logs["test_loss"], _ = self.model.evaluate(X, 2 * Y, verbose=0)

    def script(fit):
        model = regressor()
        return model, fit(model, **DATA, epochs=5, callbacks=[Stop(), Evaluate()])

    ours, _ = both(script)
    assert ours[1].steps == [3, 5] and ours[1].of_run.history["test_loss"] == ours[1].history["test_loss"]


def test_a_hook_that_resets_the_metrics_gets_each_batchs_own_loss():
    class PerBatch(Recorder):
        def on_train_batch_begin(self, batch, logs=None):
            self.model.reset_metrics()

    def script(fit):
        model, recorder = regressor(), PerBatch()
        return model, fit(model, **DATA, callbacks=[recorder]), recorder.calls

    ours, theirs = both(script)
    assert ours[2] == theirs[2]


def test_a_callback_list_with_hooks_of_its_own_is_refused():
    class Own(callbacks.CallbackList):
        def on_epoch_end(self, epoch, logs=None):
            pass

    with pytest.raises(TypeError, match=r"Own\.on_epoch_end would never be called"):
        our_fit(regressor(), X, Y, callbacks=Own())


@pytest.mark.parametrize("swap", [[], [True]], ids=["plain", "swapped"])
def test_averaged_weights(swap):
    def script(fit):
        model = regressor(sgd(0.1, use_ema=True, ema_momentum=0.8))
        return model, fit(model, **DATA, epochs=2, callbacks=[callbacks.SwapEMAWeights(each) for each in swap])

    both(script)


def test_terminate_on_nan_ends_the_run_with_its_last_good_weights(capsys):
    model, targets = regressor(), np.where(np.arange(14)[:, None] == 7, np.nan, Y)
    history = our_fit(model, X, targets, 5, epochs=3, callbacks=[callbacks.TerminateOnNaN()])
    assert history.epoch == [0] and np.isnan(history.history["loss"][0])
    assert "Batch 1: Invalid loss" in capsys.readouterr().out
    assert all(np.isfinite(each).all() for each in model.get_weights())


def test_backup_and_restore_works_alone_and_stands_aside_for_a_run_dir():
    def interrupt(epoch, logs):
        if epoch == 2:
            raise Crash

    def script(fit, more=()):
        model = regressor(sgd(keras.optimizers.schedules.ExponentialDecay(0.1, 3, 0.5), momentum=0.5))
        return model, fit(model, X, Y, 5, epochs=4, callbacks=[callbacks.BackupAndRestore("backup"), *more])

    def twice(fit):
        with pytest.raises(Crash):
            script(fit, [callbacks.LambdaCallback(on_epoch_begin=interrupt)])
        return script(fit)

    ours, _ = both(twice)
    assert ours[1].epoch == [2, 3] and not os.path.exists("backup")
    resumed = killed_and_resumed(script, 8, checkpoint_every=4)
    assert resumed[1].epoch == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="Give run_dir instead"):
        fit(Rate(), schedule=lambda step: 0.1, callbacks=[callbacks.BackupAndRestore("backup")])


def test_the_progress_bar_of_keras_replaces_ours(capsys):
    our_fit(regressor(), X, Y, 5, epochs=2, verbose=2, callbacks=[callbacks.ProgbarLogger()])
    printed = capsys.readouterr().out
    assert "Epoch 2/2" in printed and "3/3" in printed and "Training" not in printed


@pytest.mark.parametrize("split", [{}, {"devices": 2, "accumulate": 2}], ids=str)
def test_a_rate_that_a_hook_sets_is_applied_and_logged_with_any_module(split):
    rising = callbacks.LearningRateScheduler(lambda epoch, rate: rate + 0.25)
    order = []
    ours = Lambda(on_epoch_end=lambda run: order.append("ours"))
    theirs = callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: order.append(epoch))
    options = {"optimizer": sgd(0.0), "batch_size": 2, "max_epochs": 3} | split
    history = fit(module := Rate(2 * split.get("accumulate", 1)), callbacks=[rising, ours, theirs], **options)
    assert history.history["learning_rate"] == [0.25, 0.5, 0.75] and module.w == approx(1.5)
    assert order == [0, "ours", 1, "ours", 2, "ours"] and not hasattr(module.model, "optimizer")


def test_under_a_schedule_an_assigned_rate_scales_the_rest():
    halve = callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=1e9)
    history = fit(Rate(), optimizer=sgd(), schedule=lambda step: step + 1.0, max_epochs=4, callbacks=[halve])
    assert history.history["learning_rate"] == approx([1, 2, 1.5, 1])


def test_a_rate_that_is_no_number_is_refused():
    with pytest.raises(ValueError, match="Set a finite rate"):
        fit(Rate(), callbacks=[callbacks.LearningRateScheduler(lambda epoch: np.nan)])


def give_a_schedule(model):
    model.optimizer.learning_rate = keras.optimizers.schedules.CosineDecay(0.2, 10)


@pytest.mark.parametrize(
    ("change", "message"),
    [(give_a_schedule, "a new schedule"), (lambda model: model.compile("adam", "mae"), "compiled the model again")],
)
def test_what_a_run_cannot_follow_is_refused(change, message):
    model = regressor()
    late = callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: epoch and change(model))
    with pytest.raises(ValueError, match=message):
        our_fit(model, X, Y, epochs=2, callbacks=[late])


@pytest.mark.parametrize("hook", ["on_train_begin", "on_epoch_begin", "on_train_batch_begin"])
def test_all_that_a_hook_does_before_the_first_step_counts(hook):
    class Scaled(keras.Sequential):
        def call(self, x):
            return super().call(x) * self.factor

    def script(fit):
        def prepare(*_, **__):
            if not hasattr(model, "factor"):
                model.factor, model.optimizer.momentum = 2.0, 0.9
                give_a_schedule(model)

        model = Scaled([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile(sgd(0.1, momentum=0.1), "mse")
        return model, fit(model, X, Y, 7, callbacks=[callbacks.LambdaCallback(**{hook: prepare})])

    both(script)


def test_a_change_that_comes_after_the_trace_and_before_the_first_step_gets_a_warning():
    model = regressor()
    faster = callbacks.LambdaCallback(on_epoch_begin=lambda *_: setattr(model.optimizer, "momentum", 0.9))
    with pytest.warns(UserWarning, match=r"momentum before the first step"):
        our_fit(model, X, Y, callbacks=[callbacks.BackupAndRestore("backup"), faster])


def test_tensorboard_gets_the_summaries_of_a_layer():
    class Reporting(keras.Sequential):
        def call(self, x):
            tf.summary.scalar("mean", tf.reduce_mean(x), step=self.optimizer.iterations)
            return super().call(x)

    def script(fit):
        model = Reporting(regressor().layers)
        model.compile("sgd", "mse")
        history = fit(model, X, Y, 7, epochs=2, callbacks=[callbacks.TensorBoard("board", update_freq=1)])
        points = [points for tag, points in curves("board/train").items() if tag.endswith("mean")]
        shutil.rmtree("board")
        return model, history, points

    ours, theirs = both(script, compile="auto")
    assert np.shape(ours[2]) == (1, 4, 2)
    np.testing.assert_allclose(ours[2], theirs[2], atol=1e-6)


def test_the_first_epoch_begins_before_its_data_is_read():
    class Growing(keras.utils.PyDataset):
        factor = 0

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return X[index::2] * self.factor, Y[index::2]

    def script(fit):
        model, data = regressor(), Growing()
        grow = callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: setattr(data, "factor", epoch + 1))
        return model, fit(model, data, epochs=2, callbacks=[grow])

    both(script)


@pytest.mark.parametrize("killed_after", [2, 8])
def test_a_resumed_run_keeps_what_the_first_epoch_began_with(killed_after):
    class WarmUp(callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.is_warming, self.rates = False, []

        def on_epoch_begin(self, epoch, logs=None):
            self.is_warming = epoch == 0
            self.rates.append(float(self.model.optimizer.learning_rate))
            if epoch == 0:
                self.model.optimizer.momentum, self.model.layers[0].trainable = 0.9, False

        def on_epoch_end(self, epoch, logs=None):
            logs["warming"] = float(self.is_warming)

    def script(fit):
        model, warm_up = regressor(), WarmUp()
        halve = callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        return model, fit(model, X, Y, 5, epochs=3, callbacks=[halve, warm_up]), warm_up.rates

    resumed = killed_and_resumed(script, killed_after, checkpoint_every=killed_after - 1)
    assert_alike(resumed, fresh(script, keras_fit), 1e-5)
    assert resumed[2] == approx([0.05, 0.025, 0.0125])


def test_a_late_thaw_has_no_effect_on_the_step_of_keras():
    def script(fit):
        model = regressor(sgd(0.1, gradient_accumulation_steps=2))
        thaw = callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: setattr(model.layers[0], "trainable", epoch > 0)
        )
        return model, fit(model, X, Y, 7, epochs=2, callbacks=[thaw])

    with pytest.warns(UserWarning, match="has no effect, as under fit"):
        both(script)


class Doubling(keras.Sequential):
    """Validates with twice its weights, as a model that swaps in averages would, and reports one more value."""

    def evaluate(self, *arguments, **options):
        own = self.get_weights()
        self.set_weights([2 * each for each in own])
        logs = super().evaluate(*arguments, **options)
        self.set_weights(own)
        return logs | {"root": logs["loss"] ** 0.5}


def with_own_evaluate(fit, **data):
    model, recorder = Doubling(regressor().layers), Recorder()
    model.compile("sgd", "mse", metrics=["mae"])
    history = fit(model, X, Y, 5, epochs=4, validation_freq=2, callbacks=[recorder], **data)
    return model, history, recorder.calls, {name: float(value) for name, value in model.get_metrics_result().items()}


def test_a_models_own_evaluate_validates():
    def script(fit):
        return with_own_evaluate(fit, validation_split=0.3, validation_batch_size=2, validation_steps=2)

    ours, theirs = both(script)
    assert ours[2] == theirs[2] and ours[3] == approx(theirs[3], abs=1e-5)
    assert ours[1].of_run.history["val_root"][1::2] == ours[1].history["val_root"]
    assert_alike(killed_and_resumed(script, 6, checkpoint_every=5), ours, 0)
    assert dict(curves("run/val")["root"]) == approx(dict(zip([4, 8], ours[1].history["val_root"], strict=True)))


def test_our_monitors_and_a_generator_work_with_a_models_own_evaluate():
    model = Doubling(regressor().layers)
    model.compile(sgd(0.0), "mse")
    batches = ((X[start::2], Y[start::2]) for start in range(2))
    history = our_fit(model, X, Y, epochs=9, validation_data=batches, callbacks=[EarlyStopping(patience=2)])
    assert history.history["val_loss"] == approx([model.evaluate(X, Y, verbose=0, return_dict=True)["loss"]] * 3)


def test_variables_metrics_and_models_of_a_callback_survive_a_kill():
    class Average(callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.shadow, self.loss = keras.models.clone_model(self.model), keras.metrics.Sum()
            self.shadow.set_weights(self.model.get_weights())
            self.weights, self.counts = self.model.weights, [keras.Variable(0.0)]

        def on_epoch_end(self, epoch, logs=None):
            logs["summed"] = float(self.loss(logs["loss"]) + self.counts[0].assign_add(1.0))
            for mean, weight in zip(self.shadow.weights, self.weights, strict=True):
                mean.assign((mean + weight) / 2)

        def on_train_end(self, logs=None):
            self.model.set_weights(self.shadow.get_weights())

    def script(fit):
        model = regressor()
        return model, fit(model, X, Y, 7, epochs=3, callbacks=[Average()])

    assert_alike(killed_and_resumed(script, 4, checkpoint_every=3), fresh(script, keras_fit), 1e-5)


def test_a_dict_of_models_is_one_model_and_a_monitor_knows_its_direction():
    class Pair(Net):
        def build(self):
            return {"first": Net.build(self), "second": Net.build(self)}

        def loss(self, batch, training):
            x, y = batch
            errors = (self.model["first"](x) + self.model["second"](x) - y) ** 2
            return {"loss": errors, "accuracy": errors}

    seen = []
    module, stop = Pair(val=regression), callbacks.EarlyStopping("val_accuracy", patience=1, restore_best_weights=True)
    keep = Lambda(on_validation=lambda run: seen.append(weights(module)))
    history = fit(module, optimizer=sgd(0.01), max_epochs=5, callbacks=[keep, stop])
    assert history.steps == [1, 2]
    np.testing.assert_array_equal(weights(module), seen[0])


def test_on_a_tpu(tpu):
    module = Rate(8)
    rising = callbacks.LearningRateScheduler(lambda epoch: 0.25 * (epoch + 1))
    fit(module, strategy=tpu.strategy(), accelerator="auto", optimizer=sgd(), max_epochs=2, callbacks=[rising])
    assert module.w == approx(0.75)


def test_optuna_prunes_a_trial():
    optuna = pytest.importorskip("optuna")
    integration = pytest.importorskip("optuna_integration")

    def values(fit):
        study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0.0, n_warmup_steps=2))
        pruning = integration.KerasPruningCallback
        study.optimize(lambda trial: fit(regressor(), **DATA, epochs=9, callbacks=[pruning(trial, "val_loss")]), 1)
        assert study.trials[0].state == optuna.trial.TrialState.PRUNED
        return study.trials[0].intermediate_values

    assert fresh(values, our_fit) == approx(fresh(values, keras_fit), abs=1e-5)


@pytest.mark.long
def test_the_callback_of_mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    mlflow = pytest.importorskip("mlflow")
    from mlflow.keras.callback import MlflowCallback

    def logged(fit):
        with mlflow.start_run() as run:
            fit(regressor(), **DATA, epochs=2, callbacks=[MlflowCallback()])
            mlflow.flush_async_logging()
        data = mlflow.get_run(run.info.run_id).data
        return data.metrics, data.params

    (metrics, params), (their_metrics, their_params) = fresh(logged, our_fit), fresh(logged, keras_fit)
    assert metrics == approx(their_metrics, abs=1e-5) and "validation_loss" in metrics and params == their_params
