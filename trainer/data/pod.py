"""Input for a TPU pod, driven by one process. Each host holds its own cores' rows, so a step transfers none."""

from collections.abc import Sequence

import tensorflow as tf

from trainer.backend.hardware import Hardware
from trainer.data.source import with_rows
from trainer.data.stream import Form


def host_devices(hardware: Hardware) -> tuple[str, ...]:
    """Each host's CPU device, in replica order. Empty unless there are several hosts with equally many cores."""
    if hardware.kind != "tpu":
        return ()
    cores = map(tf.DeviceSpec.from_string, hardware.strategy.extended.worker_devices)
    cpus = [core.replace(device_type="CPU", device_index=0).to_string() for core in cores]
    hosts = tuple(dict.fromkeys(cpus))
    is_regular = cpus == [host for host in hosts for _ in range(len(cpus) // len(hosts))]
    return hosts if is_regular and len(hosts) > 1 else ()


def spread(form: Form, hardware: Hardware) -> Form:
    """The form with each global batch split over the pod's hosts, or `form` itself if it does not divide evenly."""
    hosts = host_devices(hardware)
    sizes = {spec.shape[0] if spec.shape.rank else None for spec in tf.nest.flatten(form.spec)}
    if not hosts or len(sizes) > 1 or (size := sizes.pop()) is None or size % hardware.replicas:
        return form
    spec = tf.nest.map_structure(lambda spec: with_rows(spec, size // len(hosts)), form.spec)
    return Form(form.layout, spec, form.usual, pod=hosts)


def sent(stacked: Sequence[tf.Tensor], hosts: Sequence[str]) -> list[tf.Tensor]:
    """Splits stacked batches by rows, and copies each part to its host."""
    parts = []
    for tensor in stacked:
        with tf.device(tensor.device):
            parts.append(tf.split(tensor, len(hosts), axis=1))
    tensors = []
    for index, host in enumerate(hosts):
        with tf.device(host):
            tensors += [tf.identity(part[index]) for part in parts]
    return tensors
