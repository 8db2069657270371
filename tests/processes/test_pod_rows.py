"""Each host of a pod reads and holds the rows of its own cores."""

import json
from pathlib import Path

import forks
import numpy as np
import pytest
from helpers import ROOT
from pytest import approx

pytestmark = pytest.mark.slow


def test_each_host_has_its_own_rows():
    outputs, codes = forks.finish([forks.Process(ROOT / "tests/processes/pod_rows_job.py")])
    assert codes == [0], outputs[0]
    seen = json.loads(Path("seen.json").read_text())
    assert seen["shards"] == {"hosts": [0, 1], "rows": [[0, 1], [9, 10]]}
    assert seen["arrays"] == {"hosts": [0, 0, 1, 1], "rows": [[0, 1], [2, 3]]}
    assert seen["by index"] == {"hosts": [0, 1], "rows": [[0, 1], [2, 3]]}
    assert seen["begun with one shard"] == [4, 5, 6, 7]

    batches = [[0, 1, 9, 10], [2, 3, 11, 12], [4, 5, 13, 14], [6, 7], [8]]
    assert seen["ending"] == approx([np.mean(batch) for batch in [*batches, batches[0]]])
    assert seen["predicted"] == [row for batch in batches for row in batch]
    assert seen["endless"] == approx([np.mean(batch) for batch in [*batches[:3], [6, 7, 9, 10], [8, 0, 11, 12]]])
