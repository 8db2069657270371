"""Prefetches each replica's share of the next batch to its device, so that the copy overlaps the current step.

A loop variable would not do: TensorFlow routes it through the default device, and only once the step has ended.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from trainer.traced.replicas import Share

_numbers = itertools.count()


class Staging:
    """Holds one batch at a time. Use it within one trace, whose stateful ops run in program order."""

    def __init__(self, devices: Sequence[str]) -> None:
        """`devices` has one for each replica of this process."""
        self._devices = devices
        self._name = f"trainer_shares_{next(_numbers)}"
        self._examples: list[Share] = []  # For the structure and the shapes.

    def put(self, shares: list[Share]) -> list[tf.Operation]:
        self._examples = shares
        puts = []
        for place, share in enumerate(shares):
            with tf.device(self._devices[place]):
                puts.append(tf.raw_ops.Stage(values=_tensors(share), shared_name=f"{self._name}_{place}"))
        return puts

    def take(self) -> list[Share]:
        shares = []
        for place, example in enumerate(self._examples):
            expected = _tensors(example)
            with tf.device(self._devices[place]):
                types = [tensor.dtype for tensor in expected]
                found = tf.raw_ops.Unstage(dtypes=types, shared_name=f"{self._name}_{place}")
            for tensor, like in zip(found, expected, strict=True):
                tensor.set_shape(like.shape)
            shares.append(tf.nest.pack_sequence_as(example, found, expand_composites=True))
        return shares

    def clear(self) -> None:
        for place, device in enumerate(self._devices):
            with tf.device(device):
                tf.raw_ops.StageClear(dtypes=[tf.int32], shared_name=f"{self._name}_{place}")


def _tensors(share: Share) -> list[Any]:
    return tf.nest.flatten(share, expand_composites=True)
