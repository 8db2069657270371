"""Each recipe takes a few steps. In `make test-long` it passes `verify`, and learns."""

import importlib

import numpy as np
import pytest
from sklearn.datasets import load_digits

pytestmark = pytest.mark.slow
MODULES = {
    "wgan_gp": "Ring",
    "mean_teacher": "FewLabels",
    "sam": "Digits",
    "vae": "VAE",
    "contrastive": "Halves",
    "truncated_bptt": "Echo",
}


def recipe(name):
    return importlib.import_module(f"examples.recipes.{name}")


def result(name):
    return recipe(name).main(["--accelerator", "cpu", "--run-dir", "run"])


@pytest.mark.parametrize("name", MODULES)
def test_a_few_steps(name):
    trainer = recipe(name).make_trainer(accelerator="cpu", compile="graph")
    trainer.max_steps = 6
    history = trainer.fit(getattr(recipe(name), MODULES[name])())
    assert history.steps[-1] == 6 and np.isfinite(list(history.history.values())).all()


@pytest.mark.long
@pytest.mark.parametrize("name", MODULES)
def test_it_passes_verify(name):
    report = recipe(name).make_trainer(accelerator="cpu", compile="graph").verify(getattr(recipe(name), MODULES[name]))
    assert report.problems == []
    if name in ("sam", "contrastive", "truncated_bptt"):  # The others draw random numbers on each replica.
        assert report.notes == []


@pytest.mark.long
def test_wgan_gp():
    points = result("wgan_gp")
    assert np.abs(np.linalg.norm(points, axis=1) - 2).mean() < 0.2
    assert np.histogram(np.arctan2(*points.T), 8, (-np.pi, np.pi))[0].min() > 50  # All the way round.


@pytest.mark.long
def test_mean_teacher():
    assert result("mean_teacher") > 0.85


@pytest.mark.long
def test_sam():
    assert result("sam") > 0.95


@pytest.mark.long
def test_vae():
    history = result("vae")
    assert history["beta"] == pytest.approx([0.249, 0.499, 0.749, 0.999, 1, 1, 1, 1])
    lit = (load_digits().data > 7).mean(0).clip(1e-9, 1)
    independent_pixels = -np.sum(lit * np.log(lit) + (1 - lit) * np.log(1 - lit))
    assert history["val_loss"][-1] < independent_pixels - 3 and history["val_kl"][-1] > 2


@pytest.mark.long
def test_contrastive():
    assert result("contrastive") < np.log(100) - 1.5


@pytest.mark.long
def test_truncated_bptt():
    assert result("truncated_bptt") > 0.99  # With no state, 3 bits in 8 would be guesses.
