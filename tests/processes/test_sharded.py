"""Two real workers, each of which reads and keeps its own rows."""

import json
from pathlib import Path

import forks
import keras
import numpy as np
import pytest
from helpers import ROOT, Net, fit, regression, sgd, weights
from pytest import approx

pytestmark = pytest.mark.slow


def test_two_workers_read_their_own_rows():
    outputs, codes = forks.run_cluster(2, ROOT / "tests/processes/sharded_job.py")
    assert codes == [0, 0], "\n".join(outputs)
    first, second = (json.loads(Path(f"seen.{rank}.json").read_text()) for rank in range(2))

    assert first["uneven"] == [[[2, 2], [0, 1]], [[2, 1], [2, 3]], [[2, 0], [4, 5]], [[1, 0], [6]]]
    assert second["uneven"] == [[[2, 2], [100, 101]], [[2, 1], [102]], [[2, 0], []], [[1, 0], []]]
    assert (first["arrays"], second["arrays"]) == ([[[2, 2], [0, 1]], [[0, 1], []]], [[[2, 2], [2, 3]], [[0, 1], [4]]])
    assert second["shards of arrays"] == [[[2, 3], [10, 11, 12]], [[1, 0], []]]
    assert second["failing"] == [2, "KeyError", "'a bad record'"]
    assert first["failing"][:2] == [2, "WorkerError"] and "worker 1 met KeyError" in first["failing"][2]
    assert (first["indexed"][0], second["indexed"][0]) == ([0, 1, 4, 5, 8], [2, 3, 6, 7, 8])  # 8 pads the first's.

    rows, (x, y) = [*range(7), 100, 101, 102], regression(9)
    alone = Net((x, y), (x, y), lambda: [keras.layers.BatchNormalization()])
    history = fit(alone, batch_size=4, shuffle=False, max_epochs=2, optimizer=sgd(0.1))
    for seen in (first, second):
        assert seen["mean"] == [approx(np.mean(rows)), [approx(np.var(rows))]]
        assert seen["predicted"] == [0, 1, 100, 101, 2, 3, 102, 4, 5, 6]
        assert seen["empty"] == approx(1)
        for name in ("shuffled", "endless"):
            assert seen[name] == [first[name][0]] * 2
        assert seen["indexed"][1:] == [approx(weights(alone), abs=1e-4), approx(history.history["val_loss"], 1e-4)]
        assert seen["predicted rows"] == approx(x[:, 0])
        assert "trainer.Sharded" in seen["by hand"]
        assert "row 3" in seen["infinite"]
