"""Tells which kind of data `Module.data` has returned, and opens it."""

from collections.abc import Callable
from typing import Any

import attrs
import keras
import tensorflow as tf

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

_SHARD_SEED_STEP = 0x9E3779B9


@attrs.frozen
class _Request:
    name: str
    batch_size: int | None
    seed: int
    training: bool
    shuffles_batches: bool
    keep_order: bool
    rules: Rules
    reopen: Callable[[], Any] | None
    default_batch_size: int = 32

    def for_shard(self, shard: Shard) -> "_Request":
        """The request for one shard, with its share of the batch size and its own seed."""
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

    `keep_order` overrules `shuffle`, for predictions, or a model that carries state from batch to batch.
    With a `limit`, every pass is the same first `limit` batches, unshuffled, even in training.
    float64 becomes floatx, unless `float64` is set.
    `reopen` makes the data again, for the next pass over an iterator. It may leave the global RNGs seeded.
    `while_waiting` is called about five times a second while the caller waits for input, and may raise.
    `passes_without_hooks` is how many passes are sure to run with no hook between them; prefetch may cross those.
    """
    rules = Rules(allow_nan, float64)
    varies = training and limit is None
    request = _Request(name, batch_size, seed, varies, varies and shuffle and not keep_order, keep_order, rules, reopen)

    def open_(data: Any, request: _Request, reading: Reading) -> Any:
        source, source_limit, columns = _batched(data, request), limit, []
        if source is None:
            structure = indexed.columns(data, name, rules)
            columns, size = tf.nest.flatten(structure), request.batch_size or request.default_batch_size
            order = Order(len(columns[0]), size, request.seed, shuffle, keep_order, limit)
            if reading == "all" and can_gather(columns, hardware):
                return Examples(structure, name, hardware, order, training)
            own = Shard(0, 1)
            if reading == "all" and hardware.workers > 1:
                reading, own = "own rows", Shard(hardware.team.rank, hardware.workers)
            source = indexed.Indexed(structure, name, request.seed, request.training, order, own)
            source_limit = None  # `order` already applies the limit.
        stream = Batches(
            source,
            hardware,
            training=training,
            reading=reading,
            limit=source_limit,
            while_waiting=while_waiting or (lambda: None),
            passes_without_hooks=passes_without_hooks,
        )
        stream.dataframe_columns = [column.labels for column in columns if isinstance(column, Column) and column.labels]
        return stream

    def open_shard(shard: Shard) -> Any:
        reading: Reading = "pod shard" if pod.host_devices(hardware) else "own shard" if shard.count > 1 else "all"
        return open_(data.function(shard), request.for_shard(shard), reading)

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
    """The source for data that is read batch by batch, or None for indexable examples."""
    name, seed, training, rules = request.name, request.seed, request.training, request.rules
    if isinstance(data, tf.data.Dataset):
        return tf_data.open_pipeline(data, name, seed, training, rules.float64, request.keep_order)
    if isinstance(data, keras.utils.PyDataset):
        return PySource(data, name, seed, training, rules, request.shuffles_batches)
    if isinstance(data, tf.distribute.DistributedDataset):
        raise TypeError(f"{name} is a distributed dataset. Return the dataset itself: the Trainer distributes it.")
    if iterables.is_iterable(data, name):
        return iterables.IterableSource(data, name, seed, training, rules, request.batch_size, request.reopen)
    return None
