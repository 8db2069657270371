"""A TPU pod, whose hosts one process drives. Each host holds the rows of its own cores, so none is sent in a step."""

from collections.abc import Sequence

import tensorflow as tf

from trainer.backend.hardware import Hardware
from trainer.data.source import with_rows
from trainer.data.stream import Form


def host_devices(hardware: Hardware) -> tuple[str, ...]:
    """The CPU of each host, in the order of the replicas. None at all unless several have equally many cores."""
    if hardware.kind != "tpu":
        return ()
    cores = map(tf.DeviceSpec.from_string, hardware.strategy.extended.worker_devices)
    cpus = [core.replace(device_type="CPU", device_index=0).to_string() for core in cores]
    hosts = tuple(dict.fromkeys(cpus))
    is_regular = cpus == [host for host in hosts for _ in range(len(cpus) // len(hosts))]
    return hosts if is_regular and len(hosts) > 1 else ()


def spread(form: Form, hardware: Hardware) -> Form:
    """The form in which each host has its part of these global batches. `form` itself where they do not divide."""
    hosts = host_devices(hardware)
    sizes = {spec.shape[0] if spec.shape.rank else None for spec in tf.nest.flatten(form.spec)}
    if not hosts or len(sizes) > 1 or (size := sizes.pop()) is None or size % hardware.replicas:
        return form
    spec = tf.nest.map_structure(lambda spec: with_rows(spec, size // len(hosts)), form.spec)
    return Form(form.layout, spec, form.usual, pod=hosts)


def sent(stacked: Sequence[tf.Tensor], hosts: Sequence[str]) -> list[tf.Tensor]:
    """Each host's rows of stacked batches, on that host."""
    parts = []
    for tensor in stacked:
        with tf.device(tensor.device):
            parts.append(tf.split(tensor, len(hosts), axis=1))
    tensors = []
    for index, host in enumerate(hosts):
        with tf.device(host):
            tensors += [tf.identity(part[index]) for part in parts]
    return tensors
