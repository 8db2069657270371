"""The run's directory under a whole `fit`."""

import os
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import Net, Rate, curves, files, fit, sgd, trainer, weights

from callbacks import BestModel, CSVLog, Lambda
from trainer import History, TrainerWarning
from trainer.checkpoints.directory import RunDirectory


@pytest.mark.parametrize("path", ["units=[64, 32]", "not utf-8 \udce9/a*"])
def test_any_legal_path_resumes(path):
    options = {"run_dir": path, "optimizer": sgd(), "progress": True, "callbacks": [CSVLog(), BestModel("loss")]}
    fit(Rate(), max_steps=2, **options)
    assert fit(module := Rate(), max_steps=3, **options).steps == [1, 2, 3]
    assert module.w == 3
    assert len(Path(path, "history.csv").read_text().splitlines()) == 4


def test_a_hook_may_change_the_working_directory(tmp_path):
    os.mkdir("elsewhere")
    moving = Lambda(on_step=lambda run: os.chdir(tmp_path / "elsewhere"))
    fit(Rate(), run_dir="run", max_steps=3, checkpoint_every=1, callbacks=[moving, CSVLog(), BestModel("loss")])
    assert os.listdir() == []
    assert History.load(tmp_path / "run").steps == [1, 2, 3]


@pytest.mark.parametrize("checkpoint_every", [2, None])
def test_a_run_whose_directory_is_taken_by_another_stops_and_writes_nothing_there(checkpoint_every):
    def replace(run):
        if run.step == 2:
            shutil.rmtree("run")
            with RunDirectory("run", True) as other:
                other.begin(1, resumed=False, saves=False)
            theirs.update(files("run"))

    theirs = {}
    hooks = [Lambda(on_step=replace), CSVLog(), BestModel("loss")]
    with pytest.raises(OSError, match="deleted or replaced"):
        fit(Rate(), run_dir="run", max_steps=9, checkpoint_every=checkpoint_every, callbacks=hooks)
    assert files("run") == theirs


@pytest.mark.parametrize("saved", [False, True], ids=["checkpoint_every=None", "checkpoints deleted"])
def test_the_next_run_sets_curves_tables_and_models_aside(saved):
    def run(steps):
        hooks = [CSVLog(), CSVLog("tables/mine.csv"), BestModel("loss"), BestModel("loss", name="lowest")]
        fit(Rate(), run_dir="run", max_steps=steps, log_every=1, checkpoint_every=1 if saved else None, callbacks=hooks)

    run(3)
    shutil.rmtree("run/checkpoints", ignore_errors=True)
    outputs = ["history.csv", "tables/mine.csv", "best.keras", "lowest.keras", "settings.json"]
    before = [Path("run", name).read_bytes() for name in outputs]
    with pytest.warns(TrainerWarning, match="earlier-1"):
        run(1)
    assert [Path("run/earlier-1", name).read_bytes() for name in outputs] == before
    assert [len(curves(folder)["loss"]) for folder in ("run/earlier-1/train", "run/train")] == [3, 1]


def test_a_run_killed_before_its_first_checkpoint_starts_again_with_no_warning(capsys):
    options = {"max_steps": 3, "log_every": 1, "seed": None}
    kill = Lambda(on_epoch_end=lambda run: run.step == 2 and shutil.copytree("run", "killed"))
    fit(unbroken := Net(), run_dir="run", callbacks=[CSVLog(), kill], **options)
    fit(again := Net(), run_dir="killed", callbacks=[CSVLog()], progress=True, **options)
    assert "before its first checkpoint" in capsys.readouterr().out
    np.testing.assert_array_equal(weights(again), weights(unbroken))
    assert curves("killed/train")["loss"] == curves("run/train")["loss"]
    assert not os.path.exists("killed/earlier-1")


class Tuned(Net):
    def build(self):
        base = keras.layers.Dense(20_000, "tanh", use_bias=False, trainable=False)
        return keras.Sequential(
            [keras.Input((3,)), base, keras.layers.Lambda(lambda x: x[:, :2]), keras.layers.Dense(1)]
        )


def test_frozen_weights_are_stored_once_unless_a_hook_changes_them():
    def copies_on_disk():
        return sum(map(len, files("run/checkpoints").values())) // (3 * 20_000 * 4)

    options = {"run_dir": "run", "checkpoint_every": 1}
    fit(Tuned(), max_steps=3, **options)
    assert copies_on_disk() == 1
    halve = Lambda(on_step=lambda run: run.weights[0].assign(run.weights[0] / 2), every=5)
    fit(trained := Tuned(), max_steps=6, callbacks=[halve], **options)
    assert copies_on_disk() == 2
    os.rename("run", "moved")
    trainer(run_dir="moved").restore(restored := Tuned())
    np.testing.assert_array_equal(weights(restored), weights(trained))


def test_training_goes_on_with_no_output_and_no_event_file(monkeypatch):
    os.mkdir("run")
    Path("run/train").touch()
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, pytest.warns(TrainerWarning, match="events cannot be written"):
        monkeypatch.setattr(sys, "stdout", pipe)
        fit(module := Rate(), run_dir="run", optimizer=sgd(), max_steps=3, log_every=1, progress=True)
    assert module.w == 3
