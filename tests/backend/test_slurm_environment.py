"""Reading Slurm's variables, and deciding to requeue, with scripts in place of its commands.

tests/slurm/ runs the same under a real Slurm.
"""

import os
import signal
from pathlib import Path

import pytest
from helpers import Rate, fit

from callbacks import Lambda
from trainer.backend import cluster, slurm


@pytest.fixture
def step(monkeypatch, tmp_path):
    """Sets Slurm's variables. PATH holds only the commands that a test writes."""
    monkeypatch.setenv("PATH", str(tmp_path))
    slurm._node_addresses.cache_clear()

    def enter(**variables):
        for name, value in ({"JOB_ID": 7} | variables).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return enter


def tasks(count, nodes, per_node, **variables):
    return {"STEP_NUM_TASKS": count, "STEP_NODELIST": nodes, "STEP_TASKS_PER_NODE": per_node, "PROCID": 0} | variables


def command(name, script):
    Path(name).write_text(f"#!/bin/sh\n{script}\n")
    os.chmod(name, 0o755)


@pytest.mark.parametrize(
    ("nodes", "per_node", "hosts"),
    [
        ("gpu-7", "2", "127.0.0.1 127.0.0.1"),
        ("a[08-10,12],b", "1(x5)", "a08 a09 a10 a12 b"),
        ("n[9-10],login.site", "2(x2),1", "n9 n9 n10 n10 login.site"),
        ("r[1-2]c[1,3]-ib", "1,2,1(x2)", "r1c1-ib r1c3-ib r1c3-ib r2c1-ib r2c3-ib"),
    ],
)
def test_every_task_gets_the_same_cluster_and_its_own_place(nodes, per_node, hosts, step):
    hosts, found = hosts.split(), []
    for task in range(len(hosts)):
        step(**tasks(len(hosts), nodes, per_node, PROCID=task))
        found.append(cluster.find())
    addresses = found[0].jobs["worker"]
    assert [address.partition(":")[0] for address in addresses] == hosts and len(set(addresses)) == len(hosts)
    assert [(each.jobs, each.task) for each in found] == [({"worker": addresses}, task) for task in range(len(hosts))]
    for other in ({"JOB_ID": 8}, {"STEP_ID": 1}):
        step(**other)
        assert not set(cluster.find().jobs["worker"]) & set(addresses)


def test_under_a_cyclic_distribution_a_task_is_on_its_own_node_at_that_nodes_address(step):
    command("scontrol", "echo 'NodeName=a Arch=x NodeAddr=a-ib NodeHostName=a'; echo 'NodeName=b Arch=x NodeAddr=b-ib'")
    step(**tasks(4, "a,b", "2(x2)", PROCID=1, NODEID=1, LOCALID=0))
    found = cluster.find()
    assert found.addresses[found.name].startswith("b-ib:")


@pytest.mark.parametrize(
    ("variables", "tf_config"),
    [
        ({"NTASKS": 4, "PROCID": 0}, ""),  # A batch script with no srun.
        (tasks(1, "a", "1"), ""),
        (tasks(2, "a", "2", PTY_PORT=4000), ""),
        (tasks(2, "a", "2"), "{}"),
    ],
)
def test_a_process_that_trains_alone(variables, tf_config, step, monkeypatch):
    step(**variables)
    monkeypatch.setenv("TF_CONFIG", tf_config)
    assert fit(Rate()).steps == [1]


@pytest.mark.parametrize(
    ("variables", "error", "message"),
    [
        ({"STEP_NUM_TASKS": 2}, ValueError, "no SLURM_STEP_NODELIST"),
        (tasks(3, "a", "2"), ValueError, "3 tasks do not fit"),
        (tasks(2, "a", "2"), RuntimeError, "once `trainer` is imported.*python -m trainer"),
    ],
)
def test_a_step_that_cannot_be_joined(variables, error, message, step):
    fit(Rate())
    step(**variables)
    with pytest.raises(error, match=message):
        fit(Rate())


def test_tasks_on_one_node_divide_its_gpus_unless_slurm_has(step):
    step(**tasks(3, "a,b", "1,2", PROCID=2, GPUS_ON_NODE=4))
    assert (slurm.own_gpus(4), slurm.own_gpus(2), slurm.own_gpus(0)) == (range(2, 4), range(2), range(0))
    step(GPUS_ON_NODE=1)
    with pytest.raises(RuntimeError, match="2 Slurm tasks would share 1 GPU"):
        slurm.own_gpus(1)


def signalled(record, number=signal.SIGTERM, **options):
    """Signals a run that has this record in `squeue`. Returns the arguments of `scontrol` and the checkpoints then."""
    command("squeue", f"echo '{record.replace(' ', '|')}|'")
    command("scontrol", 'echo "$@" run/checkpoints/* > called')
    hook = Lambda(on_step=lambda run: signal.raise_signal(number))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match=str(128 + number)):
        patch.setattr("trainer.fitting.signals.signal.raise_signal", deferred_only(signal.raise_signal))
        fit(Rate(3), **{"run_dir": "run", "batch_size": 1, "compile": "eager", "callbacks": [hook], **options})
    return Path("called").read_text().strip() if os.path.exists("called") else None


def deferred_only(raise_signal):
    """The default action would end pytest."""
    return lambda number: signal.getsignal(number) == signal.SIG_DFL or raise_signal(number)


@pytest.mark.parametrize(
    ("record", "is_requeued"),
    [
        ("1 0 COMPLETING TimeLimit N/A INVALID", True),
        ("1 0 RUNNING None N/A 1:55", True),
        ("1 0 RUNNING None 2026-01-01T00:00:00 1-00:00:00", True),
        ("1 0 COMPLETING None N/A 1:55", False),  # scancel
        ("1 0 RUNNING None N/A 1:00:00", False),  # kill
        ("1 0 RUNNING None N/A UNLIMITED", False),
        ("1 1 COMPLETING None 2026-01-01T00:00:00 1:55", False),  # Slurm has requeued it.
        ("0 0 COMPLETING TimeLimit N/A INVALID", False),  # Not a batch job.
    ],
)
def test_only_a_time_limit_or_a_preemption_requeues_and_only_after_the_save(record, is_requeued, step):
    step()
    assert signalled(record) == ("requeue 7 run/checkpoints/step-000000001" if is_requeued else None)


def test_sigusr1_requeues_at_any_time_and_one_element_of_an_array_alone(step):
    step(ARRAY_JOB_ID=7, ARRAY_TASK_ID=3)
    assert signalled("1 0 RUNNING None N/A 9:00:00", signal.SIGUSR1).startswith("requeue 7_3 ")


@pytest.mark.parametrize("options", [{"run_dir": None}, {"checkpoint_every": None}])
def test_a_run_that_would_start_again_from_nothing_is_not_requeued(options, step, capsys):
    step()
    assert signalled("1 0 COMPLETING TimeLimit N/A INVALID", **options) is None
    assert "is not requeued" in capsys.readouterr().err
