"""Each role that TF_CONFIG can give a process is played, or refused by its name before anything is written."""

import json
import os
import socket

import pytest
import tensorflow as tf
from helpers import Rate, fit

from trainer import TrainerWarning
from trainer.backend import cluster, cluster_internals
from trainer.backend.workers import WorkerLost

A, B, C = (f"127.0.0.1:{port}" for port in (1, 2, 3))


def config(role="worker", index=0, **jobs):
    return json.dumps({"cluster": jobs, "task": {"type": role, "index": index}, "environment": "cloud"})


REFUSED = {
    '"evaluator"': config("evaluator", worker=[A]),
    '"evaluator".*TF_CONFIG={}': config("evaluator", worker=[A, B], evaluator=[C]),
    '"ps"': config("ps", worker=[A], ps=[B]),
    "parameter servers": config(worker=[A], ps=[B]),
    '"sparseCluster".*enableDynamicWorker': json.dumps({"sparseCluster": {"worker": {"1": B}, "ps": []}, "task": {}}),
    '2 tasks as "chief" or "master"': config("master", chief=[A], master=[B]),
    "unknown role 'workers'": config("workers", workers=[A, B]),
    "index 1, and the cluster has 1 of type 'worker'": config(index=1, worker=[A]),
    "type 'chief'": config("chief", worker=[A, B]),
    "type None": json.dumps({"cluster": {"worker": [A, B]}}),
    'a list of "host:port"': config(worker=["localhost", B]),
    "the same address": config(worker=[A, A]),
    "must be JSON": "{'cluster': {}, 'job': 'secret'}",
    "JSON such as": "[]",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_cause(message, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", REFUSED[message])
    for strategy in (None, tf.distribute.OneDeviceStrategy("CPU:0")):
        with pytest.raises(ValueError, match=message) as caught:
            fit(Rate(), run_dir="run", strategy=strategy)
    assert not os.path.exists("run") and "secret" not in str(caught.value)


@pytest.mark.parametrize("text", ["", "{}", config("master", master=[A]), config(worker=[A], evaluator=[B], ps=[])])
def test_a_cluster_of_one_trains_alone(text, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", text)
    assert fit(Rate()).steps == [1]


@pytest.fixture
def unstarted(monkeypatch):
    """As in a process that has made no tensor."""
    monkeypatch.setattr(cluster_internals, "runtime_has_started", lambda: False)
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda *devices: None)
    monkeypatch.setattr("sys.excepthook", print)
    monkeypatch.setenv("no_grpc_proxy", "")
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as absent:
        absent.bind(("127.0.0.1", 0))
        addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in (server, absent)]
        monkeypatch.setenv("TF_CONFIG", config(worker=addresses))
        yield server


def test_a_port_that_is_taken(unstarted):
    with pytest.raises(OSError, match=r"cannot listen at 127\.0\.0\.1:\d+: Address already in use"):
        fit(Rate())


def test_a_worker_that_never_starts_is_named_and_then_given_up(unstarted, monkeypatch):
    unstarted.close()
    monkeypatch.setattr(cluster, "_WARN_AFTER", 0)
    monkeypatch.setattr(cluster, "_GIVE_UP_AFTER", 0.3)
    with (
        pytest.warns(TrainerWarning, match="Still waiting.*worker 1 at"),
        pytest.raises(WorkerLost, match="worker 1 at"),
    ):
        fit(Rate())
