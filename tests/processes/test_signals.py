"""A run that a signal has paused never exits as one that finished, and its child processes obey signals."""

import os
import shutil
import signal
import subprocess

import pytest
from forks import TESTS, Process

pytestmark = pytest.mark.slow
JOB = TESTS / "processes/signalled_job.py"


@pytest.fixture
def pid_namespaces():
    if not shutil.which("unshare") or subprocess.run(["unshare", "--pid", "--fork", "true"]).returncode:
        pytest.skip("A PID namespace needs root, on Linux.")


def assert_paused(job, code):
    assert job.wait() == code and "went on" not in job.output, job.output
    assert os.listdir("run/checkpoints") == ["step-000000003"]


def test_after_the_scripts_own_handler_returns_the_process_exits_with_143():
    assert_paused(job := Process(JOB, "own handler"), 143)
    assert "handled, with step-000000003" in job.output


@pytest.mark.parametrize("as_pid_1", [False, True])
def test_forked_children_obey_sigterm_and_their_parent_still_saves(as_pid_1, request):
    if as_pid_1:
        request.getfixturevalue("pid_namespaces")
    assert_paused(job := Process(JOB, "children", as_pid_1=as_pid_1), 143 if as_pid_1 else -signal.SIGTERM)
    assert "in a hook {-15}" in job.output and "in a thread {-15}" in job.output


def test_pid_1_obeys_sigterm_before_the_first_step(pid_namespaces):
    job = Process(JOB, "building", as_pid_1=True)
    assert job.wait() == 143 and "went on" not in job.output, job.output
    assert not os.path.exists("run/checkpoints")


@pytest.mark.parametrize(("record", "is_requeued"), [("None|2026-01-01T00:00:00", True), ("TimeLimit|N/A", False)])
def test_before_the_first_step_a_slurm_job_is_requeued_only_after_a_preemption(record, is_requeued, tmp_path):
    for name, script in {"squeue": f"echo '1|0|COMPLETING|{record}|0:00|'", "scontrol": ": > requeued"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    job = Process(JOB, "building", environment={"SLURM_JOB_ID": "7", "PATH": str(tmp_path)})
    assert job.wait() == -signal.SIGTERM, job.output
    assert os.path.exists("requeued") == is_requeued
