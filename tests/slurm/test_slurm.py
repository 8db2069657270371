"""`srun python train.py` under a real Slurm, with two tasks. Run these with `make test-slurm`."""

import json
import os
import re
import sys
import time
from pathlib import Path

import pytest
from forks import TESTS, wait_until

TRAIN = f"srun {sys.executable} {TESTS / 'processes/held_job.py'}"


class Job:
    def __init__(self, slurm, command, *options):
        self.slurm, self.log = slurm, Path("log").absolute()
        options = ["--ntasks=2", "--time=60", f"--output={self.log}", "--open-mode=append", *options]
        self.id = slurm("sbatch", "--parsable", *options, f"--wrap={command}")

    @property
    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    @property
    def state(self):
        """With the number of times that it was requeued."""
        state, restarts = self.slurm("squeue", "-h", "-t", "all", "-j", self.id, "-O", "State,RestartCnt").split()
        return state, int(restarts)

    def wait_until(self, condition):
        wait_until(lambda: condition() or time.sleep(0.4), 240, lambda: f"{self.state}\n{self.output}")

    def wait_until_held(self):
        self.wait_until(lambda: os.path.exists("run.held") or self.state[0] == "FAILED")
        assert self.state[0] == "RUNNING", self.output

    def wait_until_over(self):
        self.wait_until(lambda: self.state[0] not in ("RUNNING", "COMPLETING"))
        return self.state

    def start_again(self):
        """Slurm would wait for two minutes."""
        self.slurm("scontrol", "update", f"JobId={self.id}", "StartTime=now", "TimeLimit=60")
        self.wait_until(lambda: self.state[0] != "PENDING")

    def assert_ends_as(self, unbroken, restarts):
        assert self.wait_until_over() == ("COMPLETED", restarts), self.output
        assert json.loads(Path("run.json").read_text()) == unbroken
        starts = [int(step) for step in re.findall(r"Starts at step (\d+)", self.output)]
        assert len(starts) == restarts + 1 and starts[0] == 0 and starts[1] >= 3, self.output  # Before a due save.


def preempt(slurm):
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")


@pytest.fixture(scope="session")
def unbroken(daemons, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    daemons("srun", "--ntasks=2", "--nodes=1", f"--chdir={folder}", *TRAIN.split()[1:], "run")
    return json.loads((folder / "run.json").read_text())


@pytest.mark.parametrize("options", [["--nodes=2"], ["--nodes=1", "--signal=TERM@60"]], ids=["unwarned", "warned"])
def test_at_its_time_limit_it_saves_requeues_itself_and_ends_with_the_unbroken_runs_bits(options, slurm, unbroken):
    job = Job(slurm, f"{TRAIN} run 3", *options)
    job.wait_until_held()
    slurm("scontrol", "update", f"JobId={job.id}", f"TimeLimit={len(options)}")  # Minutes, of which start-up took some.
    assert job.wait_until_over() == ("PENDING", 1), job.output
    assert ("the warning of" in job.output) == ("--signal=TERM@60" in options), job.output
    job.start_again()
    job.assert_ends_as(unbroken, restarts=1)


@pytest.mark.parametrize("partition", ["usual", "patient"], ids=["at once", "with a grace time"])
def test_after_a_preemption_it_requeues_itself(partition, slurm, unbroken):
    job = Job(slurm, f"{TRAIN} run 3", "--nodes=2", f"--partition={partition}")
    job.wait_until_held()
    preempt(slurm)
    assert job.wait_until_over() == ("PENDING", 1) and "after its preemption" in job.output, job.output
    job.start_again()
    job.assert_ends_as(unbroken, restarts=1)


def test_scancel_saves_and_ends_it_for_good_also_near_its_limit_and_after_a_preemption(slurm):
    job = Job(slurm, f"{TRAIN} run $((3 + 30 * ${{SLURM_RESTART_COUNT:-0}}))", "--nodes=2")
    job.wait_until_held()
    preempt(slurm)
    assert job.wait_until_over() == ("PENDING", 1), job.output
    os.remove("run.held")
    job.start_again()
    job.wait_until_held()
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=5")
    slurm("scancel", job.id)
    assert job.wait_until_over() == ("CANCELLED", 1), job.output
    assert job.output.count("is requeued") == 1
    assert max(os.listdir("run/checkpoints")) >= "step-000000033"


def test_a_batch_script_with_no_srun_is_one_worker_and_requeues_too(slurm):
    job = Job(slurm, f"exec {TRAIN.removeprefix('srun ')} run 3")
    job.wait_until_held()
    preempt(slurm)
    assert job.wait_until_over() == ("PENDING", 1), job.output
    assert max(os.listdir("run/checkpoints")) >= "step-000000003"
