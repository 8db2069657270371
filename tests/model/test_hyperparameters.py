"""What a comparison with a checkpoint sees of a module's attributes."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import Rate

from trainer.model import hyperparameters

LARGE = {
    "array": lambda last: np.array([1.0, 2.0, last]),
    "tensor": lambda last: tf.constant([1, last]),
    "objects": lambda last: np.array(["a", last], object),
    "long list": lambda last: [*range(100), last],
    "vocabulary": lambda last: {f"word {index}": index for index in [*range(40), 40 + last]},
    "set": lambda last: {"a", "b", str(last)},
    "arrays in a dict": lambda last: {"mean": np.zeros(2), "scale": np.full(2, last)},
}


def seen(value):
    module = Rate()
    module.value, module.function, module.api_keys = value, [len] * 40, ["a1"] * 40
    found = hyperparameters.comparable(module, hyperparameters.names(module))
    assert "function" not in found and found["api_keys"] == "***"
    return found["value"]


@pytest.mark.parametrize("make", LARGE.values(), ids=LARGE)
def test_a_large_value_has_a_short_digest_that_follows_it(make):
    assert seen(make(3)) == seen(make(3)) != seen(make(4))
    assert len(seen(make(3))) < 60


def test_an_array_too_large_to_read_is_sampled():
    assert seen(np.broadcast_to(1, (10**6, 10**6))) != seen(np.broadcast_to(2, (10**6, 10**6)))
