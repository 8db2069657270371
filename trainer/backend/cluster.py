"""Joining the other workers, which TF_CONFIG or a Slurm step names."""

import contextlib
import functools
import json
import os
import signal
import socket
import threading
import time
from typing import Any

import tensorflow as tf

from trainer.backend import cluster_config, cluster_internals, slurm, workers
from trainer.backend.cluster_config import Cluster
from trainer.messages import warn

_WARN_AFTER, _GIVE_UP_AFTER = 120, 1800  # Seconds of waiting for the others to start.
_CONNECT_SECONDS = 300  # For TensorFlow's own handshake, once all have started. Its default is an hour.
_FROM_SLURM = "from_slurm_step"  # A key in the TF_CONFIG that we set.
_ALONE = "For a process that is to run alone, set TF_CONFIG={}."


def find() -> Cluster | None:
    """The cluster that TF_CONFIG or Slurm describes, or None for a single process."""
    text = os.environ.get("TF_CONFIG")
    return cluster_config.from_tf_config(text) if text and _FROM_SLURM not in text else slurm.cluster()


def is_slurm_step() -> bool:
    """Whether the workers are Slurm's tasks. TF_CONFIG takes precedence."""
    text = os.environ.get("TF_CONFIG")
    return (not text or _FROM_SLURM in text) and slurm.task_count() > 1


def export_slurm_step() -> None:
    """Sets TF_CONFIG, for a script that makes a `MultiWorkerMirroredStrategy()` of its own."""
    with contextlib.suppress(ValueError, OSError):  # `join` raises the same error later.
        if step := slurm.cluster():
            task = {"type": step.job, "index": step.task}
            os.environ["TF_CONFIG"] = json.dumps({"cluster": step.jobs, "task": task, _FROM_SLURM: True})
            _bypass_proxies(step)


def size() -> int:
    cluster = find()
    return cluster.size if cluster else 1


@functools.cache
def join() -> Any:
    """Waits for every worker to start, and returns their `MultiWorkerMirroredStrategy`."""
    cluster = find()
    assert cluster is not None
    cluster_internals.call_before_runtime_starts(None)
    if cluster_internals.runtime_has_started():
        cause = "TF_CONFIG names several workers"
        if is_slurm_step():
            cause = "This Slurm step has several tasks, which join once `trainer` is imported"
        raise RuntimeError(
            f"{cause}, but this script made a tensor, dataset, model or optimizer before it could join them. "
            f"Start it with `python -m trainer script.py`, which joins first. {_ALONE}"
        )
    _bypass_proxies(cluster)
    _wait_for_the_others(cluster)
    try:
        strategy = _connect(cluster)
        workers.Team(strategy).gather(None, "the start")  # Only the first collective can hang on a dead worker.
    except tf.errors.OpError as error:
        raise workers.lost(f"The workers {cluster.addresses} could not connect: {error.message[:1000]}") from error
    finally:
        take_back_sigterm()
    return strategy


def take_back_sigterm() -> None:
    """Reinstalls Python's SIGTERM handler. Joining a cluster replaces it with a C handler that swallows SIGTERM."""
    handler = signal.getsignal(signal.SIGTERM)
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _bypass_proxies(cluster: Cluster) -> None:
    """gRPC would send the workers' traffic to `http_proxy`, which many clusters set."""
    hosts = {address.rpartition(":")[0].strip("[]") for address in cluster.addresses.values()}
    bypassed = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
    os.environ["no_grpc_proxy"] = ",".join(filter(None, [bypassed, *sorted(hosts)]))  # noqa: SIM112


def _wait_for_the_others(cluster: Cluster) -> None:
    """Listens until all other workers are reachable. TensorFlow's own wait ignores signals and names no worker."""
    absent = cluster.addresses
    began, has_warned = time.monotonic(), False
    with _listen(absent.pop(cluster.name)):
        while absent := {name: address for name, address in absent.items() if not workers.is_listening(address)}:
            waited = time.monotonic() - began
            if waited > _GIVE_UP_AFTER:
                raise workers.lost(
                    f"These workers did not start in {waited / 60:.0f} minutes: {workers.listed(absent)}."
                )
            if waited > _WARN_AFTER and not has_warned:
                has_warned = True
                warn(f"Still waiting for these workers to start: {workers.listed(absent)}. Check them. {_ALONE}")
            time.sleep(0.1)


def _listen(address: str) -> contextlib.AbstractContextManager[socket.socket]:
    family = socket.AF_INET6 if address.startswith("[") else socket.AF_INET
    try:
        return socket.create_server(("", int(address.rpartition(":")[2])), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise OSError(
            f"This worker cannot listen at {address}: {os.strerror(error.errno or 0)}. End the process that has the "
            f"port, or use another; a new Slurm job gets other ports. {_ALONE}"
        ) from None


def _connect(cluster: Cluster) -> Any:
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(cluster.jobs),
        task_type=cluster.job,
        task_id=cluster.task,
        num_accelerators={"GPU": len(tf.config.get_visible_devices("GPU"))},
        rpc_layer=cluster.protocol,
    )
    cluster_internals.limit_connecting(cluster.jobs, _CONNECT_SECONDS)
    return tf.distribute.MultiWorkerMirroredStrategy(resolver, _communication())


def _communication() -> Any:
    ways = tf.distribute.experimental.CommunicationImplementation
    way = ways.NCCL if tf.config.get_visible_devices("GPU") else ways.AUTO  # AUTO never chooses NCCL.
    return tf.distribute.experimental.CommunicationOptions(implementation=way)
