"""The callbacks package, with a restart in the middle wherever there is something to remember."""

import csv
import os
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, Net, Rate, crash, events, fit, regression, sgd, trainer, weights
from pytest import approx

from callbacks import BestModel, CSVLog, EarlyStopping, ExportSavedModel, Histograms, Lambda, Profiler, ReduceOnPlateau
from trainer import TrainerWarning


class Scripted(Rate):
    """w counts the steps, and the n-th validation gives the n-th of `losses`."""

    def __init__(self, *losses):
        super().__init__(1, [0.0])
        self.losses = [0.0, *losses, *[losses[-1]] * 9]

    def build(self):
        return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])

    def loss(self, batch, training):
        w = self.model(tf.ones([1, 1]))
        return -w if training else tf.gather(self.losses, tf.cast(w, tf.int32))

    @property
    def w(self):
        return weights(self).item()


OPTIONS = {"run_dir": "run", "optimizer": sgd(), "checkpoint_every": 1}


def test_best_and_patience_survive_a_restart():
    def callbacks():
        return [EarlyStopping("val_loss", 3, restore_best_weights=True), BestModel("val_loss"), CSVLog()]

    crash(Scripted(5, 1, 2, 3, 4), 5, callbacks(), max_epochs=9, **OPTIONS)
    history = fit(module := Scripted(5, 1, 2, 3, 4), callbacks=callbacks(), max_epochs=9, **OPTIONS)
    assert (history.history["val_loss"], module.w) == ([5, 1, 2, 3, 4], 2)
    assert keras.saving.load_model("run/best.keras").get_weights()[0] == 2
    with open("run/history.csv") as file:
        assert [(row["step"], float(row["val_loss"])) for row in csv.DictReader(file)] == list(
            zip("12345", [5, 1, 2, 3, 4], strict=True)
        )
    with pytest.warns(TrainerWarning, match="finished"):
        fit(module := Scripted(5, 1, 2, 3, 4), callbacks=callbacks(), max_epochs=9, **OPTIONS)
    assert module.w == 2


def test_min_delta_and_reuse_in_another_run():
    stopping = EarlyStopping("val_loss", 2, min_delta=0.5)
    for losses in ([5, 4.75, 4.5, 1], [9, 8.75, 8.5, 1]):
        assert fit(Scripted(*losses), optimizer=sgd(), max_epochs=9, callbacks=[stopping]).steps == [1, 2, 3]


def test_nan_is_never_the_best():
    with pytest.warns(TrainerWarning, match="not finite"):
        fit(Scripted(np.nan, 2, np.nan), callbacks=[BestModel()], max_epochs=3, **OPTIONS)
    assert keras.saving.load_model("run/best.keras").get_weights()[0] == 2


def test_plateau_with_a_cool_down_and_a_floor():
    plateau = ReduceOnPlateau("val_loss", 2, 0.5, cooldown=1, min_rate=0.3)
    rates = fit(Scripted(1), callbacks=[plateau], max_epochs=10, **OPTIONS).history["learning_rate"]
    assert rates == approx([1, 1, 1, 0.5, 0.5, 0.5, 0.3, 0.3, 0.3, 0.3])


def test_the_direction_is_inferred_or_asked_for():
    class Named(Rate):
        def loss(self, batch, training):
            return dict.fromkeys(["loss", "top_5_Accuracy", "thing"], super().loss(batch, training))

    assert fit(Named(), max_epochs=5, callbacks=[EarlyStopping("loss", 1)]).steps[-1] == 5
    assert fit(Named(), max_epochs=5, callbacks=[EarlyStopping("top_5_Accuracy", 1)]).steps[-1] == 2
    with pytest.raises(ValueError, match='mode="min"'):
        fit(Named(), callbacks=[EarlyStopping("thing")])
    with pytest.raises(ValueError, match="only loss, top_5_Accuracy, thing, learning_rate"):
        fit(module := Named(), callbacks=[BestModel("val_loss")])
    assert module.w == 0


def test_averaged_weights_are_validated_saved_and_final():
    module, seen = Scripted(1), []
    module.loss = lambda batch, training: -module.model(tf.ones([1, 1]))
    callbacks = [BestModel(), Lambda(on_step=lambda run: seen.append(module.w))]
    options = OPTIONS | {"optimizer": sgd(use_ema=True, ema_momentum=0.5)}
    history = fit(module, callbacks=callbacks, max_epochs=3, **options)
    assert (seen, history.history["val_loss"], module.w) == ([1, 2, 3], [-1, -1.5, -2.25], 2.25)
    assert keras.saving.load_model("run/best.keras").get_weights()[0] == 2.25
    trainer(run_dir="run").restore(restored := Scripted(1))
    assert restored.w == 2.25


def test_a_loaded_best_model_can_be_evaluated():
    fit(Scripted(5, 1, 2), callbacks=[BestModel()], max_epochs=3, **OPTIONS)
    module = Scripted(5, 1, 2)
    module.model = keras.saving.load_model("run/best.keras")
    assert trainer(run_dir="run").evaluate(module) == {"loss": 1}


@pytest.mark.parametrize("devices", [1, 2])
def test_export_serves_the_final_model(devices):
    fit(module := Net(), run_dir="run", devices=devices, callbacks=[ExportSavedModel()])
    x = regression()[0]
    assert tf.saved_model.load("run/saved_model").serve(x).numpy() == approx(module.model(x).numpy(), abs=1e-6)


@pytest.mark.parametrize(("every", "steps"), [(None, [3]), (2, [2])])
def test_histograms(every, steps):
    fit(Rate(3), run_dir="run", batch_size=1, callbacks=[Histograms(every)])
    assert [e.step for e in events("run/train") for v in e.summary.value if v.tag.startswith("weights/")] == steps


def test_the_profiler_covers_its_steps(monkeypatch):
    module, calls = Rate(9), []
    for name in ("start", "stop"):
        real = getattr(tf.profiler.experimental, name)
        monkeypatch.setattr(tf.profiler.experimental, name, lambda *a, real=real: calls.append(module.w) or real(*a))
    fit(module, batch_size=1, callbacks=[Profiler(3, 7)], **OPTIONS | {"checkpoint_every": None})
    assert calls == [2, 7]
    assert all(map(os.path.getsize, profiles := list(Path("run/profile").rglob("*.xplane.pb")))) and profiles


def test_two_best_models_need_two_names():
    with pytest.raises(ValueError, match="another name="):
        fit(Scripted(1), callbacks=[BestModel("val_loss"), BestModel("loss")])
    fit(Scripted(5, 1, 2), callbacks=[BestModel(), BestModel("loss", name="lowest")], max_epochs=3, **OPTIONS)
    assert [keras.saving.load_model(f"run/{name}.keras").get_weights()[0] for name in ("best", "lowest")] == [2, 3]


def test_averages_are_not_used_before_the_first_update():
    fit(module := Mean([np.inf], start=3.0), optimizer=sgd(use_ema=True), max_bad_steps=1)
    assert module.w == 3


def test_a_change_to_the_averaged_weights_is_not_dropped_in_silence():
    prune = Lambda(on_validation=lambda run: run.module.model.w.assign(0.0))
    with pytest.raises(ValueError, match="would be lost"):
        fit(Rate(), optimizer=sgd(use_ema=True), callbacks=[prune])


@pytest.mark.parametrize("order", [1, -1])
def test_the_export_has_the_restored_weights_in_either_order(order, capsys):
    callbacks = [ExportSavedModel(), EarlyStopping(patience=1, restore_best_weights=True)][::order]
    fit(Scripted(5, 1, 2), callbacks=callbacks, max_epochs=9, progress=True, **OPTIONS)
    assert tf.saved_model.load("run/saved_model").serve(tf.ones([1, 1])) == 2
    assert "EarlyStopping stopped the run after step 3." in capsys.readouterr().out


def test_a_cut_stays_above_the_floor_as_the_schedule_falls():
    plateau = ReduceOnPlateau("loss", 1, 0.5, mode="max", min_rate=0.4)
    history = fit(
        Rate(), optimizer="sgd", schedule=lambda step: [1, 0.9, 0.8, 0.6, 0.3][step], max_steps=5, callbacks=[plateau]
    )
    assert history.history["learning_rate"] == pytest.approx([1, 0.9, 0.4, 0.4, 0.3])
