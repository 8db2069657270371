"""Slurm: the tasks of an `srun` step as workers, and requeueing a job that was cut short."""

import functools
import os
import re
import shutil
import subprocess
from typing import NamedTuple

from trainer.backend.cluster_config import Cluster

_FIRST_PORT, _PORTS = 15_000, 10_000  # Below Linux's ephemeral port range.
_WARNING_SECONDS = 16 * 60  # `--signal=TERM@900`, which Slurm may send a minute early.
_COMMAND_SECONDS = 60
_PREEMPTION = "its preemption"


def is_in_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


def task_count() -> int:
    """The tasks of this `srun` step. A batch script is one process, and so is a shell under `srun --pty`."""
    if "SLURM_PTY_PORT" in os.environ:
        return 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS") or 1)


def cluster() -> Cluster | None:
    """Every task works out the same addresses from the environment, so they need no meeting point."""
    if task_count() == 1:
        return None
    nodes, counts, index = _layout()
    hosts = _node_addresses(tuple(nodes)) if len(nodes) > 1 else ["127.0.0.1"]
    task_hosts = [host for host, count in zip(hosts, counts, strict=True) for _ in range(count)]
    job, step = int(os.environ.get("SLURM_JOB_ID", 0)), int(os.environ.get("SLURM_STEP_ID", 0))
    port = _FIRST_PORT + (job * 1009 + step * 67) % _PORTS  # Far apart for jobs and steps that start together.
    return Cluster({"worker": [f"{host}:{port + task}" for task, host in enumerate(task_hosts)]}, "worker", index)


def own_gpus(visible: int) -> range:
    """The indices of this task's GPUs. Unless Slurm binds GPUs to tasks, each task sees all of its node's."""
    is_bound = "SLURM_GPUS_PER_TASK" in os.environ or visible < int(os.environ.get("SLURM_GPUS_ON_NODE", visible))
    if is_bound or not visible:
        return range(visible)
    _, counts, index = _layout()
    tasks, local = [(count, local) for count in counts for local in range(count)][index]
    if visible < tasks:
        raise RuntimeError(f"{tasks} Slurm tasks would share {visible} GPU on this node. Ask for --gpus-per-task=1.")
    share = visible // tasks
    return range(local * share, (local + 1) * share)


def _layout() -> tuple[list[str], list[int], int]:
    """The nodes, the number of tasks on each, and this task's index when they are counted node by node."""
    environment = os.environ
    try:
        nodes = _expand(environment["SLURM_STEP_NODELIST"])
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])  # Such as "2(x3),1".
        counts = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
        index = int(environment["SLURM_PROCID"])
        if "SLURM_NODEID" in environment:  # Under a cyclic distribution PROCID does not tell the node.
            index = sum(counts[: int(environment["SLURM_NODEID"])]) + int(environment["SLURM_LOCALID"])
    except KeyError as error:
        raise ValueError(f"This Slurm step has {task_count()} tasks, but no {error.args[0]}. Set TF_CONFIG.") from None
    if len(counts) != len(nodes) or sum(counts) != task_count():
        raise ValueError(f"Slurm's {task_count()} tasks do not fit {nodes}, with {counts} each. Set TF_CONFIG.")
    return nodes, counts, index


def _expand(hostlist: str) -> list[str]:
    """ "a[08-10,12],b" is a08, a09, a10, a12 and b. A container often lacks the `scontrol` that could do this."""
    names = []
    for pattern in re.findall(r"(?:\[[^]]*]|[^,[])+", hostlist):
        head, _, rest = pattern.partition("[")
        ranges, _, tail = rest.partition("]")
        if not ranges:
            names.append(head)
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges):
            for number in range(int(first), int(last or first) + 1):
                names += _expand(f"{head}{number:0{len(first)}}{tail}")
    return names


@functools.cache
def _node_addresses(nodes: tuple[str, ...]) -> list[str]:
    """Each node's address from `scontrol`, as a Slurm node name need not be a host name."""
    known = {}
    if shutil.which("scontrol"):
        lines = _run("scontrol", "--oneliner", "show", "node", ",".join(nodes))
        known = dict(re.findall(r"^NodeName=(\S+) .*?\bNodeAddr=(\S+)", lines, re.MULTILINE))
    hosts = [known.get(node, node) for node in nodes]
    return [f"[{host}]" if ":" in host else host for host in hosts]


class _Job(NamedTuple):
    """Fields of `squeue --Format`."""

    BatchFlag: str
    RestartCnt: str
    State: str
    Reason: str
    PreemptTime: str
    TimeLeft: str


def requeue_if_cut_short(is_asked_to: bool, can_resume: bool, has_trained: bool) -> str:
    """Requeues the job if preemption or the time limit sent the signal. Returns a message, or "" if not.

    `scancel`, the time limit and preemption all send SIGTERM, so only the job's record tells them apart.
    """
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # One array element's job id also denotes the whole array.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    fields = ",".join(f"{name}:|" for name in _Job._fields)
    try:
        line = _run("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={fields}")
        cause = _cause(_Job(*map(str.strip, line.split("|")[: len(_Job._fields)])), is_asked_to) if line else None
        if cause is None or not (has_trained or cause == _PREEMPTION):  # Else start-up would time out again.
            return ""
        if not can_resume:
            return f"Slurm job {job} is not requeued, as it would restart at step 0. Set run_dir and checkpoint_every."
        _run("scontrol", "requeue", job)
    except OSError as error:
        return f"Slurm job {job} could not be requeued: {error} Submit it again to go on."
    return f"Slurm job {job} is requeued, after {cause}."


def _cause(job: _Job, is_asked_to: bool) -> str | None:
    is_requeued_already = int(job.RestartCnt) > int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if job.BatchFlag == "0" or is_requeued_already or job.State == "CANCELLED":
        return None
    if job.PreemptTime[:1].isdigit():
        return _PREEMPTION
    if job.Reason == "TimeLimit" or job.State == "TIMEOUT":
        return "its time limit"
    if job.State == "RUNNING" and (is_asked_to or _seconds(job.TimeLeft) <= _WARNING_SECONDS):
        return "the warning of its time limit"
    return None


def _seconds(duration: str) -> float:
    """Parses "[[days-]hours:]minutes:seconds". A job that has just passed its limit has "INVALID" left."""
    if not duration[:1].isdigit():
        return 0 if duration == "INVALID" else float("inf")
    parts = reversed(re.split("[-:]", duration))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


def _run(*command: str) -> str:
    """Runs a Slurm command; any failure is an OSError. Drops SQUEUE_* variables, which could filter out the job."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    environment["SLURM_TIME_FORMAT"] = "standard"
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_COMMAND_SECONDS, env=environment)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise OSError(f"{command[0]} did not run ({error}).") from None
    if done.returncode:
        raise OSError(f"{command[0]} says {done.stderr.strip()!r}.")
    return done.stdout.strip()
