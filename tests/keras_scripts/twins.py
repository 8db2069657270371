"""Runs one script twice, with `model.fit` and with `fit_keras`, and holds the two against each other."""

import functools
import warnings
from unittest import mock

import keras
import numpy as np
import pytest
from helpers import Crash, CrashAfter

from trainer import fit_keras
from trainer.fitting.saver import Saver

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(14, 3)).astype("float32")
Y = (X @ [[1.0], [-2.0], [0.5]] + 0.3 * RANDOM.normal(size=(14, 1))).astype("float32")
LABELS = RANDOM.integers(0, 3, 14)


def regressor(optimizer=None, **options):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])
    model.compile(optimizer or keras.optimizers.SGD(0.1, momentum=0.5), "mse", **{"metrics": ["mae"], **options})
    return model


def keras_fit(model, *data, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`shuffle=True` was passed")
        return model.fit(*data, **{"shuffle": False, "verbose": 0, **options})


def our_fit(model, *data, **options):
    """The two draw other orders, so neither shuffles."""
    return fit_keras(model, *data, **{"shuffle": False, "verbose": 0, "compile": "graph", **options})


def fresh(script, fit):
    """As in a new process."""
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    return script(fit)


def both(script, tolerance=1e-5, **options):
    """`script(fit)` returns a model, its history, and whatever else the test wants to compare."""
    theirs, ours = fresh(script, keras_fit), fresh(script, functools.partial(our_fit, **options))
    assert_alike(ours, theirs, tolerance)
    return ours, theirs


def assert_alike(ours, theirs, tolerance):
    for found, expected in zip(ours[0].get_weights(), theirs[0].get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=tolerance, rtol=tolerance)
    assert list(ours[1].history) == list(theirs[1].history)
    for name, values in theirs[1].history.items():
        np.testing.assert_allclose(ours[1].history[name], values, atol=tolerance, rtol=tolerance, err_msg=name)
    assert ours[1].epoch == theirs[1].epoch and ours[0].history is ours[1]


def killed_and_resumed(script, after, **options):
    """The script's result from a second start, when the first was killed after a step with no last checkpoint."""

    def dying_fit(model, *data, callbacks=(), **arguments):
        return our_fit(model, *data, callbacks=[*callbacks, CrashAfter(after)], run_dir="run", **arguments | options)

    with pytest.raises(Crash), mock.patch.object(Saver, "rescue", lambda self, *_, **__: self.finish()):
        fresh(script, dying_fit)
    return fresh(script, functools.partial(our_fit, run_dir="run", **options))
