"""A run that ends at a bad step has curves up to that step."""

import numpy as np
import pytest
from helpers import Ids, curves, fit

from callbacks import Lambda


@pytest.mark.parametrize(
    ("log_every", "diverged", "resumed"), [(50, [(6, 3)], [(7, 4)]), (4, [(4, 2.5), (6, 5)], [(4, 2.5), (7, 7)])]
)
def test_the_last_steps_are_logged_and_a_resumed_run_has_the_usual_points(log_every, diverged, resumed):
    class Failing(Ids):
        def loss(self, batch, training):
            return {"loss": 0 * self.model(batch) / batch, "id": batch}

    heard, ids = [], np.float32([1, 2, 3, 4, 5, 0, 9])
    listener = Lambda(on_log=lambda run, step, values: heard.append((step, values["id"])))
    options = {"run_dir": "run", "batch_size": 1, "shuffle": False, "log_every": log_every, "callbacks": [listener]}
    with pytest.raises(FloatingPointError, match="at step 6"):
        fit(Failing(ids), **options)
    assert curves("run/train")["id"] == heard == diverged
    fit(Failing(ids), max_bad_steps=1, **options)
    assert curves("run/train")["id"] == resumed and heard == [*diverged, resumed[-1]]
