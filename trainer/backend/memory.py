"""How much memory a run has used."""

import sys

import tensorflow as tf

from trainer.backend.hardware import Hardware


def peak_bytes(hardware: Hardware) -> int | None:
    """Peak memory of this host's first device, or of the whole process on a CPU. None if unavailable."""
    if hardware.kind == "cpu":
        return _of_the_process()
    device = hardware.strategy.extended.worker_devices[0] if hardware.strategy else hardware.device
    try:
        return tf.config.experimental.get_memory_info(device)["peak"]
    except (ValueError, tf.errors.OpError):  # A pod's cores are in other processes.
        return None


def _of_the_process() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
