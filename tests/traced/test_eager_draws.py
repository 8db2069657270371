"""An eager `loss` may draw from Python's and NumPy's RNGs, though a batch may be run more than once."""

import random

import numpy as np
import pytest
from helpers import Mean, fit, sgd

from trainer import Weighted

QUICK = {"compile": "eager", "log_every": None, "optimizer": sgd(), "batch_size": 4, "accumulate": 2}


class Masked(Mean):
    """Whatever the mask, each term's mean is -w. So a step at rate 1 adds 2 to w."""

    def __init__(self):
        super().__init__(np.zeros(24, "float32"))
        self.drawn = []

    def loss(self, batch, training):
        mask = np.random.uniform(size=len(batch)) * random.random()
        self.drawn.append(mask[0])
        return {"loss": Weighted(-self.model(batch), mask) + -self.model(batch), "mask": mask.astype("float32")}


@pytest.mark.parametrize("devices", [1, 2])
def test_a_random_mask_is_weighed_as_it_is_applied_and_is_new_for_each_batch(devices):
    fit(module := Masked(), devices=devices, checkpoint_every=None, **QUICK)
    assert module.w == pytest.approx(3 * 2)
    assert len(set(module.drawn[-12 * devices :])) == 6 * devices


def test_a_resumed_run_draws_the_same():
    expected = fit(Masked(), max_steps=2, validate_every=1, **QUICK)
    fit(Masked(), run_dir="run", max_steps=1, validate_every=1, **QUICK)
    assert fit(Masked(), run_dir="run", max_steps=2, validate_every=1, **QUICK).history == expected.history
