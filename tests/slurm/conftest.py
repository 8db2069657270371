"""A Slurm of the tests' own: munge, a controller and two nodes, on the loopback of a network namespace.

It needs root, and Debian's slurm-wlm, munge and iproute2. It reads no configuration of the machine's.
"""

import contextlib
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from forks import TESTS, wait_until
from namespaces import Network

CONFIG = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
KillOnBadExit=1
NodeName=node[1-2] NodeHostname={host} NodeAddr=127.0.0.1 Port=[7001-7002] CPUs=2
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=patient Nodes=ALL PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm:
    def __init__(self, network, folder):
        self.prefix = ["ip", "netns", "exec", network]
        self.environment = {**os.environ, "SLURM_CONF": f"{folder}/slurm.conf", "PYTHONPATH": f"{TESTS.parent}:{TESTS}"}

    def __call__(self, *command, check=True):
        done = subprocess.run([*self.prefix, *map(str, command)], env=self.environment, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    @contextlib.contextmanager
    def daemon(self, *command):
        with subprocess.Popen([*self.prefix, *command], env=self.environment) as process:
            try:
                yield
            finally:
                process.terminate()

    def cancel_all(self):
        self("scancel", "--user=root")
        wait_until(lambda: not self("squeue", "--noheader"), 90)


@pytest.fixture(scope="session")
def daemons():
    # Slurm resolves no address, not even 127.0.0.1, on a host that has only loopback.
    with Network(1) as network, tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        Path(folder, "slurm.conf").write_text(CONFIG.format(folder=folder, host=socket.gethostname().partition(".")[0]))
        Path(folder, "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Unused, but slurmd would look for one.
        slurm = Slurm(network.hosts[0], folder)
        slurm("mungekey", f"--keyfile={folder}/munge.key")
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "log", "seed")]
        stack.enter_context(
            slurm.daemon("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        )
        wait_until(Path(folder, "munge.socket").exists, 30)
        stack.enter_context(slurm.daemon("slurmctld", "-D"))
        for node in ("node1", "node2"):
            Path(folder, f"spool-{node}").mkdir()
            stack.enter_context(slurm.daemon("slurmd", "-D", "-N", node))
        states = ["sinfo", "--noheader", "--partition=usual", "--format=%D %t"]
        wait_until(lambda: slurm(*states, check=False) == "2 idle", 60)
        yield slurm


@pytest.fixture
def slurm(daemons):
    yield daemons
    daemons.cancel_all()
