"""From `accelerator`, `devices` and `strategy` to hardware."""

import contextlib
import functools
import os
from typing import Any

import tensorflow as tf

from trainer.backend import cluster, cluster_internals, exits, internals, slurm, tpus
from trainer.backend.hardware import Hardware

Devices = str | int | tuple[int, ...]


def find(accelerator: str, devices: Devices, strategy: Any) -> Hardware:
    """Resolves the Trainer's device arguments. Raises if the requested hardware is absent."""
    exits.obey_signals_as_pid_1()
    workers = cluster.size()  # Even with a strategy: this call rejects unsupported roles in TF_CONFIG.
    if strategy is None and tf.distribute.has_strategy():
        strategy = tf.distribute.get_strategy()
    if strategy is None and workers > 1:
        strategy = _join(accelerator, devices)
    if strategy is not None:
        return _given(strategy, accelerator, devices)
    if accelerator == "tpu":
        return _tpu(tpus.address(), devices)
    if accelerator == "gpu" or (accelerator == "auto" and _gpus()):
        return _local("gpu", _choose(devices, len(_required_gpus()), "GPU"))
    if accelerator == "auto" and tpus.has_local_cores():
        return _tpu(tpus.LOCAL, devices)
    return _local("cpu", _logical_cpus(devices))


def join_before_the_script() -> None:
    """Joins the cluster, if there is one, ahead of the first tensor that the user's code makes."""
    exits.obey_signals_as_pid_1()
    if cluster.size() > 1:
        _join("auto", "auto")
        if not cluster_internals.has_global_seed():
            tf.random.set_seed(0)  # A shuffle that the script makes before `fit` must have one order on all workers.


def join_slurm_step_at_first_tensor() -> None:
    """Runs at import, so that `srun python train.py` needs no launcher. A task's child processes are no workers."""
    if not cluster.is_slurm_step():
        return
    task = os.environ.setdefault(f"TF_TRAINER_PID_IN_STEP_{os.environ.get('SLURM_STEP_ID')}", str(os.getpid()))

    def join() -> None:
        if cluster.is_slurm_step() and task == str(os.getpid()):
            join_before_the_script()

    cluster.export_slurm_step()
    cluster_internals.call_before_runtime_starts(join)


def planned(accelerator: str, devices: Devices, strategy: Any) -> tuple[str, int]:
    """The kind of device and number of replicas that `find` would give where the hardware exists."""
    if strategy is not None:
        return _kind(strategy), strategy.num_replicas_in_sync
    gpus = len(tf.config.get_visible_devices("GPU"))
    kind = accelerator
    if kind == "auto":
        kind = "gpu" if gpus else "cpu"
    usual = {"tpu": 8, "gpu": max(gpus, 1), "cpu": 1}[kind]
    return kind, len(_indices(devices, usual)) * cluster.size()


def tpu_for_tracing(replicas: int) -> Hardware:
    """TPU hardware to trace for. Two simulated cores give the same graph as more, with fewer variable copies."""
    if tpus.has_local_cores():  # Real cores must be initialised before a variable is placed on one.
        return _tpu(tpus.LOCAL, "auto")
    return Hardware("tpu", strategy=tpus.strategy_for_tracing(min(replicas, 2)))


def gpus_of_local_worker(index: int, workers: int) -> str | None:
    """CUDA_VISIBLE_DEVICES for one of several workers on this machine: an equal share, or none if there are too few."""
    count = len(tf.config.list_physical_devices("GPU"))
    if not count:
        return None
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    share = count // workers
    return ",".join(names[index * share : (index + 1) * share]) or "-1"


def _indices(devices: Devices, count_for_auto: int) -> tuple[int, ...]:
    if isinstance(devices, tuple):
        return devices
    return tuple(range(count_for_auto if isinstance(devices, str) else devices))


def _choose(devices: Devices, present: int, name: str) -> tuple[int, ...]:
    indices = _indices(devices, present)
    if max(indices) >= present:
        raise RuntimeError(f"devices={devices} needs {max(indices) + 1} {name}s, but there are {present}. Lower it.")
    return indices


@functools.cache  # The same devices give the same strategy, so a built module can be trained again.
def _local(kind: str, indices: tuple[int, ...]) -> Hardware:
    names = [f"{kind.upper()}:{index}" for index in indices]
    if len(names) == 1:
        return Hardware(kind, device=names[0])
    # Collectives break when one process holds CPU strategies of two sizes.
    reduction = tf.distribute.ReductionToOneDevice() if kind == "cpu" else None
    return Hardware(kind, strategy=tf.distribute.MirroredStrategy(names, cross_device_ops=reduction))


def _logical_cpus(devices: Devices) -> tuple[int, ...]:
    indices = _indices(devices, 1)
    count = max(indices) + 1
    present = len(tf.config.list_logical_devices("CPU"))
    if count > present > 1:
        raise RuntimeError(
            f"devices={devices} needs {count} logical CPUs, but this process has made {present} and cannot add more. "
            "Restart it, and ask for the largest number first."
        )
    if count > present:
        internals.add_logical_cpus(max(count, 8))  # Spare ones cost nothing, and a later Trainer may want them.
    return indices


def _gpus() -> list[Any]:
    gpus = tf.config.get_visible_devices("GPU")
    for gpu in gpus:
        with contextlib.suppress(RuntimeError, ValueError):  # The runtime has started, or the user set limits.
            tf.config.experimental.set_memory_growth(gpu, True)
    return gpus


def _required_gpus() -> list[Any]:
    gpus = _gpus()
    if not gpus:
        raise RuntimeError(
            'accelerator="gpu", but TensorFlow sees no GPU. Check the driver, CUDA_VISIBLE_DEVICES and '
            '`pip install "tensorflow[and-cuda]"`, or use accelerator="auto".'
        )
    return gpus


def _join(accelerator: str, devices: Devices) -> Any:
    if accelerator == "tpu":
        raise ValueError("One process drives a whole TPU pod. Start one, and name the pod in TPU_NAME.")
    if not cluster_internals.runtime_has_started():  # Else it is too late to choose, which `_given` reports.
        gpus = [] if accelerator == "cpu" else _gpus()
        if cluster.is_slurm_step():
            gpus = [gpus[index] for index in slurm.own_gpus(len(gpus))]
        chosen = _choose(devices, len(gpus), "GPU") if gpus else ()
        tf.config.set_visible_devices([gpus[index] for index in chosen], "GPU")
    if accelerator == "gpu":
        _required_gpus()
    return cluster.join()


def _kind(strategy: Any) -> str:
    return tf.DeviceSpec.from_string(strategy.extended.worker_devices[0]).device_type.lower()


def _given(strategy: Any, accelerator: str, devices: Devices) -> Hardware:
    if isinstance(strategy, tf.distribute.experimental.ParameterServerStrategy):
        raise ValueError("ParameterServerStrategy is not synchronous. Use MultiWorkerMirroredStrategy.")
    if not isinstance(strategy, tf.distribute.Strategy):  # What `get_strategy` returns outside any scope.
        return find(accelerator, devices, None)
    kind, count = _kind(strategy), len(strategy.extended.worker_devices)
    if accelerator not in ("auto", kind) or len(_indices(devices, count)) != count:
        raise ValueError(
            f"The strategy or cluster gives this process {count} {kind.upper()}, which is not "
            f"accelerator={accelerator!r}, devices={devices!r}. Leave those out, or set CUDA_VISIBLE_DEVICES."
        )
    if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        cluster.take_back_sigterm()
    return Hardware(kind, strategy=strategy)


@functools.cache
def _tpu(address: str, devices: Devices) -> Hardware:
    resolver, topology = tpus.connect(address)
    assignment = None
    if devices != "auto":
        cores = topology.device_coordinates.reshape(-1, topology.mesh_rank)
        chosen = [[cores[index]] for index in _choose(devices, len(cores), "TPU core")]
        assignment = tf.tpu.experimental.DeviceAssignment(topology, chosen)
    return Hardware("tpu", strategy=tf.distribute.TPUStrategy(resolver, experimental_device_assignment=assignment))
