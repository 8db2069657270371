"""Workers that each hold their own rows. For each page they exchange how many rows they have, and nothing else."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.backend.hardware import Hardware
from trainer.backend.workers import WorkerError
from trainer.data.source import Batch, Source, with_rows


class Agreed(NamedTuple):
    counts: np.ndarray
    """A line for each batch of the page, with each host's rows."""
    ends_pass: bool
    is_even: bool
    """Whether every replica gets a row of every batch."""


class Hosts:
    def __init__(self, hardware: Hardware, name: str) -> None:
        self._team = hardware.team
        self._replicas_a_host = hardware.replicas // hardware.workers
        self._name = name

    def whole_of(self, shard: Source) -> tuple[int | None, int | None, bool]:
        """The length and the batch size of all the shards together, and whether they are endless."""
        types = tf.nest.map_structure(lambda spec: f"{spec.dtype.name} of rank {spec.shape.rank}", shard.spec)
        self._team.require_same(
            {f"the batches of {self._name}": repr(types)}, "All shards must give one kind of batch."
        )
        facts = self._team.gather([shard.length, shard.batch_size, shard.endless], "the opening of its shard")
        lengths, sizes, endless = zip(*facts, strict=True)
        return None if None in lengths else max(lengths), None if None in sizes else sum(sizes), any(endless)

    def agree(self, batches: list[Batch]) -> Agreed:
        """How many of these batches make the next page. A host whose shard has ended offers none."""
        offers = self._exchange([[batch.own_rows for batch in batches], not batches or batches[-1].ends_pass])
        count = min((len(rows) for rows, _ in offers if rows), default=0)
        if not count:
            raise ValueError(f"{self._name} is empty on every worker. Check its files and filters.")
        counts = np.array([rows[:count] or [0] * count for rows, _ in offers], np.int32).T
        is_even = counts.min(axis=1) >= self._replicas_a_host
        if (changes := np.flatnonzero(is_even != is_even[0])).size:
            count = changes[0]
        ends_pass = all(ends and len(rows) <= count for rows, ends in offers)
        return Agreed(counts[:count], ends_pass, bool(is_even[0]))

    def tell_of(self, error: BaseException) -> None:
        """In place of `agree`, so that all the workers stop at the same step."""
        self._team.gather(f"{error!r:.300}", "the next page")

    def _exchange(self, offer: Any) -> list[Any]:
        offers = self._team.gather(offer, "the next page")
        for worker, theirs in zip(self._team.names, offers, strict=True):
            if isinstance(theirs, str):
                raise WorkerError(f"{self._name} cannot be read on: {worker} met {theirs}.")
        return offers


def own_rows(size: int, hardware: Hardware) -> slice:
    """This worker's part of a global batch."""
    rank, workers = hardware.team.rank, hardware.workers
    return slice(size * rank // workers, size * (rank + 1) // workers)


def zeros(spec: Any) -> list[Any]:
    """A batch of one row, as padding for a shard that has no row at all."""

    def one(spec: Any) -> Any:
        shape = [1 if size is None else size for size in with_rows(spec).shape]
        dense = tf.zeros(shape, spec.dtype)
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensor.from_tensor(dense, None, None, spec.ragged_rank, None, spec.row_splits_dtype)
        return tf.sparse.from_dense(dense) if isinstance(spec, tf.SparseTensorSpec) else dense

    return [one(leaf) for leaf in tf.nest.flatten(spec)]
