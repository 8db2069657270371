"""Tells which kind of data `Module.data` has returned, and opens it."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import keras
import tensorflow as tf

from trainer.backend import seeds
from trainer.backend.hardware import Hardware
from trainer.data import indexed, iterables, pod, tf_data
from trainer.data.arrays import Column, Rules
from trainer.data.batches import Batches, Reading
from trainer.data.examples import Examples, can_gather
from trainer.data.order import Order
from trainer.data.pod_shards import PodShards
from trainer.data.py_datasets import PySource
from trainer.data.sharded import Shard, Sharded
from trainer.data.source import Source
from trainer.data.stream import Stream
from trainer.data.tf_data import iterators

_SHARD_SEED_STEP = 0x9E3779B9


@attrs.frozen
class _Request:
    name: str
    batch_size: int | None
    seed: int
    training: bool
    shuffle: bool
    keep_order: bool
    limit: int | None
    rules: Rules
    reopen: Callable[[], Any] | None
    default_batch_size: int = 32

    def order(self, columns: Any) -> Order:
        count, size = len(tf.nest.flatten(columns)[0]), self.batch_size or self.default_batch_size
        return Order(count, size, self.seed, self.shuffle, self.keep_order, self.limit)

    def of(self, shard: Shard) -> "_Request":
        """A shard has its part of the batch size, and seeds of its own."""
        reopen, size = self.reopen, self.batch_size
        if size and size < shard.count:
            raise ValueError(f"batch_size={size} is less than one example for each of {shard.count} shards. Raise it.")
        return attrs.evolve(
            self,
            seed=(self.seed + shard.index * _SHARD_SEED_STEP) % 2**32,
            batch_size=size and len(range(size)[shard.rows(size)]),
            default_batch_size=max(self.default_batch_size // shard.count, 1),
            reopen=reopen and (lambda: reopen().function(shard)),
        )


def open_stream(
    data: Any,
    name: str,
    hardware: Hardware,
    *,
    batch_size: int | None,
    seed: int,
    training: bool = False,
    shuffle: bool = False,
    keep_order: bool = False,
    allow_nan: bool = False,
    limit: int | None = None,
    float64: bool = False,
    reopen: Callable[[], Any] | None = None,
    while_waiting: Callable[[], None] | None = None,
    passes_without_hooks: int = 0,
) -> Stream:
    """`name` is what messages call the data, such as "data('train')".

    `keep_order` overrules `shuffle`, for a model that carries state from batch to batch.
    With a `limit`, a pass is the first so many batches, unshuffled: the same in each pass, in training or not.
    float64 becomes floatx, unless `float64` is set.
    `reopen` makes the data again, for the next pass over an iterator. It may leave the global RNGs seeded.
    `while_waiting` is called about five times a second while the caller waits for input, and may raise.
    If the run is sure to make `passes_without_hooks` with no hook between them, each may be read ahead of its turn.
    """
    rules = Rules(allow_nan, float64)
    request = _Request(name, batch_size, seed, training and limit is None, shuffle, keep_order, limit, rules, reopen)
    batches = functools.partial(
        Batches,
        hardware=hardware,
        training=training,
        while_waiting=while_waiting or (lambda: None),
        passes_without_hooks=passes_without_hooks,
    )

    def open_(data: Any, request: _Request, reading: Reading) -> Any:
        source = _batched(data, request)
        if source is not None:
            stream = batches(source, reading=reading, limit=limit, device=_remote_device(data))
            stream.uses_batch_size = _batches_examples(data, request)
            return stream
        columns = indexed.columns(data, name, rules)
        order = request.order(columns)
        dense = [column for column in tf.nest.flatten(columns) if isinstance(column, Column)]
        if reading == "all" and can_gather(tf.nest.flatten(columns), hardware):
            return Examples(columns, name, hardware, order, training)
        own = Shard(0, 1)
        if reading == "all" and hardware.workers > 1:
            reading, own = "own rows", Shard(hardware.team.rank, hardware.workers)
        source = indexed.Indexed(columns, name, request.seed, request.training, order, own)
        stream = batches(source, reading=reading, limit=None)  # Its order has the limit.
        stream.frames, stream.uses_batch_size = [column.labels for column in dense if column.labels], True
        return stream

    def open_shard(shard: Shard) -> Any:
        reading: Reading = "pod shard" if pod.host_devices(hardware) else "own shard" if shard.count > 1 else "all"
        return open_(data.function(shard), request.of(shard), reading)

    if not isinstance(data, Sharded):
        stream = open_(data, request, "all")
    elif pod.host_devices(hardware):
        stream = PodShards(open_shard, name, hardware)
    else:
        stream = open_shard(Shard(hardware.team.rank, hardware.workers))
    if stream.endless and not training:
        stream.close()
        raise ValueError(f"{name} is endless, so a pass over it would never finish. Drop .repeat(), or add .take(n).")
    return stream


def _batched(data: Any, request: _Request) -> Source | None:
    """None for examples that have an index."""
    name, seed, training, rules = request.name, request.seed, request.training, request.rules
    if isinstance(data, tf.data.Dataset):
        return tf_data.open_pipeline(data, name, seed, training, rules.float64)
    if isinstance(data, keras.utils.PyDataset):
        return PySource(data, name, seed, training, rules, request.shuffle and training and not request.keep_order)
    if isinstance(data, tf.distribute.DistributedDataset):
        raise TypeError(f"{name} is a distributed dataset. Return the dataset itself: the Trainer distributes it.")
    if iterables.is_iterable(data, name):

        def reopen() -> Any:
            with seeds.left_as_found():
                return request.reopen and request.reopen()

        size = request.batch_size if _batches_examples(data, request) else None
        return iterables.IterableSource(data, name, seed, training, rules, size, reopen if request.reopen else None)
    return None


def _remote_device(data: Any) -> str | None:
    """A dataset that was made on a pod's host can be read only there."""
    if isinstance(data, tf.data.Dataset) and not iterators.is_local(data):
        return tf.data.experimental.to_variant(data).device
    return None


def _batches_examples(data: Any, request: _Request) -> bool:
    """Whether it is an iterable of examples, which the Trainer batches."""
    if not request.batch_size or isinstance(data, tf.data.Dataset | keras.utils.PyDataset):
        return False
    return not iterables.makes_batches(data)
