"""Finding a TPU and connecting to it."""

import functools
import importlib.metadata
import os
import types
from typing import Any

import tensorflow as tf

LOCAL = "local"
_PJRT_SETTINGS = {
    "PJRT_DEVICE": "TPU",
    "NEXT_PLUGGABLE_DEVICE_USE_C_API": "true",
    "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": "<the path of libtpu.so>",
}


def has_local_cores() -> bool:
    return bool(tf.config.list_logical_devices("TPU"))


def address() -> str:
    """The address of the TPU to use. For a bare name, TensorFlow calls the cloud's metadata host.

    A single VM often has its own name in TPU_NAME, so local cores take precedence. A pod's coordinator has none.
    """
    name = os.environ.get("TPU_NAME") or LOCAL
    if not name.startswith("grpc://") and has_local_cores():
        return LOCAL
    return name


@functools.cache  # Initialising a TPU a second time can lose the variables on it.
def connect(address: str) -> tuple[Any, Any]:
    """The resolver and the topology."""
    if address == LOCAL and not has_local_cores():
        raise RuntimeError(f'accelerator="tpu", but TensorFlow sees no TPU. {_why_no_tpu()}')
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=address)
    tf.config.experimental_connect_to_cluster(resolver)
    return resolver, tf.tpu.experimental.initialize_tpu_system(resolver)


@functools.cache
def strategy_for_tracing(cores: int) -> Any:
    """A real TPUStrategy on fake cores. Its variables live on the host, and its graphs can be traced but not run."""
    names = ["CPU:0", *(f"TPU:{core}" for core in range(cores))]
    devices = [types.SimpleNamespace(name=f"/job:localhost/replica:0/task:0/device:{name}") for name in names]
    metadata = tf.tpu.experimental.TPUSystemMetadata(cores, 1, cores, None, devices)
    return tf.distribute.TPUStrategy(types.SimpleNamespace(get_tpu_system_metadata=lambda: metadata))


def _why_no_tpu() -> str:
    if os.environ.get("TPU_LOAD_LIBRARY") == "0":
        return "TPU_LOAD_LIBRARY=0 hides this VM's cores. Unset it, or name the pod in TPU_NAME."
    try:
        importlib.metadata.version("tensorflow-tpu")
    except importlib.metadata.PackageNotFoundError:
        return (
            "The tensorflow-tpu wheel is not installed, and the plain one has no TPU kernels. Install it on a TPU VM, "
            "or name a pod in TPU_NAME. Trainer.check(module) needs no TPU."
        )
    missing = [f"{name}={value}" for name, value in _PJRT_SETTINGS.items() if name not in os.environ]
    if missing:
        return f"v5e and later need these set before TensorFlow is imported: {' '.join(missing)}."
    return "The wheel and the variables are in place, so the hardware is absent or another process holds it."
