"""The averaged model: statistics that fit the weights of `use_ema`, and ScheduleFreeAdamW's own average."""

import keras
import numpy as np
import pytest
from helpers import Mean, Net, assert_same_run, crash, fit, sgd, trainer
from pytest import approx

from trainer import TrainerWarning

X = np.float32([[-1.0], [1.0]] * 4)


class Drifting(Mean):
    """The bias before a BatchNormalization rises by the rate at each step. The output's mean should stay 0."""

    def __init__(self, momentum):
        super().__init__(X, X)
        self.momentum = momentum

    def build(self):
        dense = keras.layers.Dense(1, kernel_initializer="ones")
        normalization = keras.layers.BatchNormalization(momentum=self.momentum, center=False, scale=False)
        return keras.Sequential([keras.Input((1,)), dense, normalization])

    def loss(self, batch, training):
        return {"loss": 0 * batch - self.model.layers[0].bias, "mean": self.model(batch, training=training)}


@pytest.mark.parametrize(
    ("momentum", "options"),
    [(0.9, {"compile": "xla"}), (0.0, {"devices": 2}), (0.9, {"accumulate": 2, "batch_size": 4})],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*(never|BatchNormalization|Gradients do not exist)")
def test_statistics_fit_the_averaged_weights(momentum, options):
    options = {"shuffle": False, "max_steps": 300, "validate_every": 300, "run_dir": "run", **options}
    history = fit(module := Drifting(momentum), optimizer=sgd(0.02, use_ema=True, ema_momentum=0.98), **options)
    assert module.model.layers[0].bias.numpy() == approx(6 - 0.02 * 49, abs=0.01)
    loaded = trainer(run_dir="run").evaluate(Drifting(momentum))["mean"]
    assert [history.history["val_mean"][-1], np.mean(module.model(X)), loaded] == approx([0, 0, 0], abs=0.02)


def test_averaged_statistics_resume():
    def make():
        return Net(
            val=lambda: (np.ones((2, 3)), np.ones((2, 1))),
            middle=lambda: [keras.layers.BatchNormalization(momentum=0.3)],
        )

    options = {"optimizer": sgd(0.1, use_ema=True, ema_momentum=0.9), "max_steps": 6, "checkpoint_every": 2}
    crash(make(), 5, run_dir="run", **options)
    history = fit(resumed := make(), run_dir="run", **options)
    assert_same_run(resumed, history, unbroken := make(), fit(unbroken, **options))


def schedule_free(steps, rate=0.5, beta=0.9, target=3.0):
    """The averaged weight x after each step, for the loss (w - target)**2."""
    x = z = velocity = 0.0
    found = []
    for step in range(1, steps + 1):
        gradient = 2 * ((1 - beta) * z + beta * x - target)
        velocity += 0.001 * (gradient**2 - velocity)
        z -= rate * gradient / np.sqrt(velocity / (1 - 0.999**step))
        x += (z - x) / step
        found.append(x)
    return np.array(found)


@pytest.mark.parametrize("options", [{"compile": "xla"}, {"devices": 2}], ids=str)
def test_schedule_free_adamw_follows_its_formula_and_is_validated_on_its_average(options):
    options = {"optimizer": keras.optimizers.ScheduleFreeAdamW(0.5), "run_dir": "run", **options}
    fit(Mean([3.0, 3.0], [0.0]), max_steps=3, **options)
    history = fit(module := Mean([3.0, 3.0], [0.0]), max_steps=6, **options)
    trainer(run_dir="run").restore(restored := Mean())
    assert history.history["val_loss"] == approx(schedule_free(6) ** 2, 1e-4)
    assert [module.w, restored.w] == approx([schedule_free(6)[-1]] * 2, 1e-4)


def test_schedule_free_adamw_has_no_statistics_for_its_average():
    with pytest.warns(TrainerWarning, match="do not fit ScheduleFreeAdamW"):
        fit(Net(middle=lambda: [keras.layers.BatchNormalization()]), optimizer=keras.optimizers.ScheduleFreeAdamW())
