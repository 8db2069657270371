"""Workers that each hold their own rows. For each page they exchange how many rows they have, and nothing else."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.backend.hardware import Hardware
from trainer.backend.workers import WorkerError
from trainer.data.source import Batch, Source, with_rows


class Agreed(NamedTuple):
    counts: np.ndarray
    """Row counts, of shape (batches in the page, hosts)."""
    ends_pass: bool
    is_even: bool
    """Whether every replica gets a row of every batch."""


class Hosts:
    def __init__(self, hardware: Hardware, name: str) -> None:
        self._team = hardware.team
        self._replicas_a_host = hardware.replicas // hardware.workers
        self._name = name

    def whole_of(self, shard: Source) -> tuple[int | None, int | None, bool]:
        types = tf.nest.map_structure(lambda spec: f"{spec.dtype.name} of rank {spec.shape.rank}", shard.spec)
        self._team.require_same(
            {f"the batches of {self._name}": repr(types)}, "All shards must give one kind of batch."
        )
        return whole(self._team.gather([shard.length, shard.batch_size, shard.endless], "the opening of its shard"))

    def agree(self, batches: list[Batch]) -> Agreed:
        offers = self._team.gather(offer(batches), "the next page")
        for worker, theirs in zip(self._team.names, offers, strict=True):
            if isinstance(theirs, str):
                raise WorkerError(f"{self._name} cannot be read on: {worker} met {theirs}.")
        return agreed(offers, self._replicas_a_host, self._name)

    def tell_of(self, error: BaseException) -> None:
        """Sends this worker's read error in place of `agree`, so that all workers stop at the same step."""
        self._team.gather(f"{error!r:.300}", "the next page")


def whole(shards: Sequence[Sequence[Any]]) -> tuple[int | None, int | None, bool]:
    """Combines the shards' (length, batch size, endless) into those of the whole data."""
    lengths, sizes, endless = zip(*shards, strict=True)
    return None if None in lengths else max(lengths), None if None in sizes else sum(sizes), any(endless)


def offer(batches: list[Batch]) -> tuple[list[int], bool]:
    """The row count of each of a host's next batches, and whether they end its pass. An ended shard has none."""
    return [batch.own_rows for batch in batches], not batches or bool(batches[-1].ends_pass)


def agreed(offers: list[tuple[list[int], bool]], replicas_a_host: int, name: str) -> Agreed:
    """Decides from all hosts' offers how many batches make the next page."""
    count = min((len(rows) for rows, _ in offers if rows), default=0)
    if not count:
        raise ValueError(f"{name} is empty on every host. Check its files and filters.")
    counts = np.array([rows[:count] or [0] * count for rows, _ in offers], np.int32).T
    is_even = counts.min(axis=1) >= replicas_a_host
    if (changes := np.flatnonzero(is_even != is_even[0])).size:
        count = changes[0]
    ends_pass = all(ends and len(rows) <= count for rows, ends in offers)
    return Agreed(counts[:count], ends_pass, bool(is_even[0]))


def other_shards(name: str, before: int, now: int) -> str:
    return (
        f"{name} was read in {before} shards, and is now read in {now}, so its place is lost. Resume on as many "
        "hosts, or branch into a new run_dir with start_from."
    )


def zeros(spec: Any) -> list[Any]:
    """A batch of one row, as padding for a shard that has no row at all."""

    def one(spec: Any) -> Any:
        shape = [1 if size is None else size for size in with_rows(spec).shape]
        dense = tf.zeros(shape, spec.dtype)
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensor.from_tensor(dense, None, None, spec.ragged_rank, None, spec.row_splits_dtype)
        return tf.sparse.from_dense(dense) if isinstance(spec, tf.SparseTensorSpec) else dense

    return [one(leaf) for leaf in tf.nest.flatten(spec)]
