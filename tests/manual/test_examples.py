"""Each example runs with no warning, and learns. Those that take long to learn do so in `make test-long`."""

import gzip
import os
import runpy
import struct

import numpy as np
import pytest
from helpers import ROOT, curves
from pytest import approx

from trainer import Trainer

pytestmark = pytest.mark.slow


def example(name, *arguments):
    main = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]
    return main(["--accelerator", "cpu", "--run-dir", "run", *map(str, arguments)])


def test_quickstart():
    assert example("quickstart") >= 0.95


@pytest.mark.parametrize("name", ["transformer", "gan", "fine_tuning", "recommender", "text_generator"])
def test_a_few_steps(name, monkeypatch):
    def fit(trainer, module):
        trainer.max_steps = 3
        histories.append(whole_fit(trainer, module))
        return histories[-1]

    histories, whole_fit = [], Trainer.fit
    monkeypatch.setattr(Trainer, "fit", fit)
    example(name)
    assert histories and all(history.steps == [3] for history in histories)
    assert all(np.isfinite(list(history.history.values())).all() for history in histories)


def test_step_decay():
    assert example("step_decay") == approx(3 / np.pi**2, abs=0.005)


@pytest.mark.parametrize("model", ["mlp", "conv"])
def test_image_classifier_with_step_decay(model):
    assert example("image_classifier", "--dataset", "digits", "--model", model, "--step-decay", "--epochs", 7) > 0.7
    assert curves("run/train")["learning_rate"][-1] == (7 * 12, approx(0.0008))


def test_image_classifier_reads_idx_files(tmp_path):
    labels = np.arange(640, dtype="uint8") % 4
    images = (255 * np.eye(4)[labels]).astype("uint8").reshape(-1, 2, 2)
    for split in ("train", "t10k"):
        header = struct.pack(">4I", 0x803, *images.shape)
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(header + images.tobytes()))
        (tmp_path / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 640) + labels.tobytes())
    assert example("image_classifier", "--data", tmp_path) == 1


def test_history():
    assert example("history").history["val_accuracy"][-1] > 0.85
    assert os.path.exists("run/history.png")


@pytest.mark.long
def test_transformer():
    loss, guessing = example("transformer", "--max-steps", 500)
    assert loss < guessing


def test_forecasting(capsys):
    rmse, repeating = example("forecasting", "--max-epochs", 3)
    assert rmse < repeating
    assert "9,729 parameters" in capsys.readouterr().out


def test_estimator():
    assert example("estimator") < 0.2
    assert [step for step, _ in curves("run/train")["steps_per_second"]] == list(range(5, 1501, 5))
    assert sorted(os.listdir("run/checkpoints")) == ["step-000000500", "step-000001000", "step-000001500"]


@pytest.mark.long
def test_fine_tuning():
    frozen, tuned = example("fine_tuning")
    assert frozen < tuned and tuned > 0.9


@pytest.mark.long
def test_recommender():
    error, guessing = example("recommender")
    assert error < 0.6 * guessing


@pytest.mark.long
def test_gan():
    points = example("gan")
    assert np.abs(np.linalg.norm(points, axis=1) - 2).mean() < 0.2
    assert np.histogram(np.arctan2(*points.T), 8, (-np.pi, np.pi))[0].min() > 50  # All the way round.
