"""Tells which kind of data `Module.data` has returned, and opens it."""

from collections.abc import Callable
from typing import Any

import attrs
import keras
import tensorflow as tf

from trainer.backend import seeds
from trainer.backend.hardware import Hardware
from trainer.data import hosts, indexed, iterables, tf_data
from trainer.data.arrays import Column, Rules
from trainer.data.batches import Batches, Reading
from trainer.data.examples import Examples
from trainer.data.order import Order
from trainer.data.py_datasets import PySource
from trainer.data.sharded import Shard, Sharded
from trainer.data.source import Source
from trainer.data.stream import Stream

_DEFAULT_BATCH_SIZE = 32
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

    def order(self, columns: Any, default_size: int = _DEFAULT_BATCH_SIZE) -> Order:
        count, size = len(tf.nest.flatten(columns)[0]), self.batch_size or default_size
        return Order(count, size, self.seed, self.shuffle, self.keep_order, self.limit)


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
    reading: Reading = "all"
    default_size = _DEFAULT_BATCH_SIZE
    if isinstance(data, Sharded):
        data, request = _own_shard(data, request, hardware)
        if hardware.workers > 1:
            reading, default_size = "own shard", max(default_size // hardware.workers, 1)

    source, frames = _batched(data, request), []
    if source is None:
        columns = indexed.columns(data, name, rules)
        order = request.order(columns, default_size)
        dense = [column for column in tf.nest.flatten(columns) if isinstance(column, Column)]
        if hardware.workers == 1 and len(dense) == len(tf.nest.flatten(columns)):
            return Examples(columns, name, hardware, order, training)
        if hardware.workers > 1 and reading == "all":
            reading = "own rows"
        own_rows = (lambda size: hosts.own_rows(size, hardware)) if reading == "own rows" else slice
        source = indexed.Indexed(columns, name, request.seed, request.training, order, own_rows)
        frames, limit = [column.labels for column in dense if column.labels], None  # Its order has the limit.

    stream = Batches(
        source,
        hardware,
        training=training,
        reading=reading,
        limit=limit,
        while_waiting=while_waiting or (lambda: None),
        passes_without_hooks=passes_without_hooks,
    )
    stream.frames = frames
    stream.uses_batch_size = isinstance(source, indexed.Indexed) or _batches_examples(data, request)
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


def _batches_examples(data: Any, request: _Request) -> bool:
    """Whether it is an iterable of examples, which the Trainer batches."""
    if not request.batch_size or isinstance(data, tf.data.Dataset | keras.utils.PyDataset):
        return False
    return not iterables.makes_batches(data)


def _own_shard(data: Sharded, request: _Request, hardware: Hardware) -> tuple[Any, _Request]:
    shard = Shard(hardware.team.rank, hardware.workers)
    reopen, size = request.reopen, request.batch_size
    if size and size < shard.count:
        raise ValueError(f"batch_size={size} is less than one example for each of the {shard.count} shards. Raise it.")
    return data.function(shard), attrs.evolve(
        request,
        seed=(request.seed + shard.index * _SHARD_SEED_STEP) % 2**32,
        batch_size=size and len(range(size)[hosts.own_rows(size, hardware)]),
        reopen=reopen and (lambda: reopen().function(shard)),
    )
