"""Real workers, where each reads its own rows, holds its part of the optimizer and writes its part of a checkpoint."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from forks import TESTS, run_cluster
from processes.host_parts_job import train
from pytest import approx

from trainer import TrainerWarning

pytestmark = pytest.mark.slow
JOB = TESTS / "processes/host_parts_job.py"


def end_of(directory):
    return json.loads(Path(f"{directory}.json").read_text())


def newest(directory):
    return max(path.parent.name for path in Path(directory).glob("checkpoints/*/checkpoint.json"))


def test_a_host_dies_in_a_save_and_the_run_goes_on_with_any_number_of_workers():
    outputs, codes = run_cluster(2, JOB, "unbroken:arrays", "killed:arrays:dies")
    assert codes == [138, -signal.SIGKILL], outputs
    assert newest("killed") == "step-000000004"
    assert end_of("unbroken") == approx(train("whole", "arrays", shard_optimizer=False), abs=1e-5)

    for name in ("on-1", "on-3"):
        shutil.copytree("killed", name)
    outputs, codes = run_cluster(2, JOB, "killed:arrays")
    assert codes == [0, 0] and "damaged" not in outputs[0], outputs
    assert end_of("killed") == end_of("unbroken")
    outputs, codes = run_cluster(3, JOB, "on-3:arrays")
    assert codes == [0, 0, 0], outputs
    assert end_of("on-3") == approx(end_of("unbroken"), abs=1e-5)
    with pytest.warns(TrainerWarning, match="2 workers and is now 1 CPU"):
        assert train("on-1", "arrays", shard_optimizer=False) == approx(end_of("unbroken"), abs=1e-5)


@pytest.mark.long
def test_shards_with_a_sharded_optimizer_equal_one_cpu_and_resume_after_a_signal_to_one_host():
    outputs, codes = run_cluster(2, JOB, "unbroken:Sharded", "paused:Sharded:SIGTERM")
    assert codes == [-signal.SIGTERM] * 2, outputs
    assert newest("paused") == "step-000000005"
    assert end_of("unbroken") == approx(train("whole", "Sharded", shard_optimizer=False), abs=1e-5)

    shutil.copytree("paused", "on-1")
    outputs, codes = run_cluster(2, JOB, "paused:Sharded")
    assert codes == [0, 0], outputs
    assert end_of("paused") == end_of("unbroken")
    with pytest.raises(ValueError, match="start_from"):
        train("on-1", "Sharded")
