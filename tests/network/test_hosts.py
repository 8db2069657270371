"""Three hosts with addresses of their own, on network namespaces. Run these with `make test-network`, as root."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

import pytest
from forks import TESTS, finish, start_worker, wait_until
from namespaces import Network

JOB = ["-m", "trainer", TESTS / "processes/held_job.py"]
SECONDS_TO_NOTICE = 90


@pytest.fixture
def network():
    with Network(3) as network:
        yield network


def start(network, *arguments, hosts=(0, 1, 2)):
    workers = [start_worker(host, network.addresses, *JOB, *arguments, network=network.hosts[host]) for host in hosts]
    return [network.enter_context(worker) for worker in workers]


def start_until_held(network):
    workers = start(network, "run", 45)
    wait_until(lambda: os.path.exists("run.held"), 200, lambda: workers[0].output)
    return workers


def end_of(workers):
    outputs, codes = finish(workers)
    assert codes == [0, 0, 0], outputs
    return json.loads(Path("run.json").read_text())


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    with Network(3) as network, contextlib.chdir(tmp_path_factory.mktemp("unbroken")):
        return end_of(start(network, "run"))


def assert_lost(workers, host, network):
    """Each ends by itself, with the code for a retry and an error that names the host."""
    outputs, codes = finish(workers, SECONDS_TO_NOTICE)
    assert codes == [138] * len(workers), outputs
    for output in outputs:
        (error,) = (line for line in output.splitlines() if "WorkerLost: " in line)
        print(error)
        assert f"worker {host} at {network.addresses[host]}" in error, output


def assert_resumes(network, unbroken):
    assert end_of(workers := start(network, "run")) == unbroken
    assert "Starts at step 0" not in workers[0].output


@pytest.mark.parametrize("host", [0, 2])
def test_a_link_is_cut(host, network, unbroken):
    workers = start_until_held(network)
    network.cut(host)
    isolated = workers.pop(host)
    assert_lost(workers, host, network)
    assert_lost([isolated], 1, network)
    network.mend(host)
    assert_resumes(network, unbroken)


@pytest.mark.parametrize("host", [0, 1])
@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "killed"])
def test_a_host_stops(number, host, network, unbroken):
    workers = start_until_held(network)
    with workers.pop(host) as stopped:
        stopped.send_signal(number)
        assert_lost(workers, host, network)
    assert stopped.wait() == -signal.SIGKILL
    assert_resumes(network, unbroken)


def test_the_hosts_start_a_minute_apart_and_have_a_proxy_set(network, unbroken, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")  # In a host's own namespace, where nothing listens.
    network.cut(0)  # It is not even switched on.
    early = start(network, "run", hosts=[1, 2])
    time.sleep(60)
    network.mend(0)
    assert end_of([*start(network, "run", hosts=[0]), *early]) == unbroken


@pytest.mark.parametrize("host", [0, 2])
def test_an_operator_that_restarts_each_worker_by_its_exit_code_finishes_the_run(host, network, unbroken):
    """As Kubeflow does under `restartPolicy: ExitCode`. A new worker may meet others that have yet to exit."""
    workers = start_until_held(network)
    workers[host].send_signal(signal.SIGKILL)

    def restart_and_check():
        for index, worker in enumerate(workers):
            if code := worker.returncode:
                assert code == -signal.SIGKILL or code >= 128, worker.output
                (workers[index],) = start(network, "run", hosts=[index])
        return all(worker.returncode == 0 for worker in workers)

    wait_until(restart_and_check, 240, lambda: "\n----\n".join(worker.output for worker in workers))
    assert end_of(workers) == unbroken
