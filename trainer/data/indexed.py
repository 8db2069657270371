"""Examples that are loaded by index, batch by batch. Each worker loads only its own rows."""

import zlib
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.backend import seeds
from trainer.data import collate, items, sparse
from trainer.data.arrays import Rules, convert
from trainer.data.examples import checksum_of
from trainer.data.order import Order
from trainer.data.pytorch import TorchRng
from trainer.data.sharded import Shard
from trainer.data.source import Description, OwnRows, Place, Source, with_rows
from trainer.data.stream import FIRST_ROWS, checksum


def columns(data: Any, name: str, rules: Rules) -> Any:
    """The same tuples and dicts, with a column for each array or collection. All have one row per example."""

    def sparse_or_items(value: Any, name: str) -> Any:
        if sparse.is_sparse(value):
            return sparse.column(value, name, rules)
        return items.column(value, name, rules) if items.has_items(value, name, value is not data) else None

    result = convert(data, name, rules, sparse_or_items)
    lengths = {column.name: len(column) for column in tf.nest.flatten(result)}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{key} has {length}" for key, length in lengths.items())
        raise ValueError(f"The arrays have different lengths: {listed}. Each needs one row per example.")
    if not any(lengths.values()):
        raise ValueError(f"{name} is empty. Return at least one example, or None where there is no such split.")
    return result


class Indexed(Source):
    uses_batch_size = True

    def __init__(self, structure: Any, name: str, seed: int, training: bool, order: Order, own: Shard) -> None:
        """`structure` is from `columns`. `own` is the part of each batch that this host loads."""
        super().__init__(name, seed, training)
        self._structure, self._order, self._own = structure, order, own
        self._columns = tf.nest.flatten(structure)
        self._has_items = any(isinstance(column, items.ItemColumn) for column in self._columns)
        self.batch_size, self.length = order.batch_size, order.length
        self.usual_rows = len(range(order.size)[own.rows(order.size)]) or 1
        if not self._has_items:
            self.max_prefetch = None
        self._torch = TorchRng()
        self._draws = False  # Whether `__getitem__` has been seen to draw from the global RNGs.
        self._passes = 0

    def read(self, start: Place) -> Generator[OwnRows, None, None]:
        order, self._passes = self._order, start.passes
        indices = order.indices(order.key(start.passes))
        for first in range(min(start.examples, order.examples - 1), order.examples, order.size):
            whole = indices[first : first + order.size]
            own = whole[self._own.rows(len(whole))]
            rows = own if len(own) else whole[:1]
            with tf.device("CPU:0"):
                batch = collate.tensors(self._load(rows))
            if self.spec is None:
                self._learn_from(batch, rows)
            yield OwnRows(tf.nest.flatten(batch), own, len(whole))

    def get_state(self) -> Any:
        return self._order.get_state(self._passes)

    def set_state(self, place: Place, state: Any) -> Place | None:
        self.warnings.extend(self._order.change(self.name, place, state))
        return self._order.resume(place, state)._replace(examples=place.examples)

    def should_check_last_batch(self, before: Place, place: Place) -> bool:
        return False

    def describe(self) -> Description:
        caveat = (
            f"{self.name} gives different values each time that an example is read. "
            "Draw from np.random or random in __getitem__, which are seeded for each example"
        )
        return Description(
            caveats=[caveat] if self.noisy else [],
            identity={"shuffle": self._order.shuffle},
            checksum=lambda: checksum_of(self._columns),
            fingerprint=lambda: zlib.crc32(repr((self._order.count, checksum_of(self._columns))).encode()),
            first_rows=self._first_rows,
        )

    def _load(self, rows: np.ndarray) -> Any:
        """Loads the rows. Reseeding per example is slow, so it starts only once `__getitem__` has used an RNG."""
        if not self._has_items:
            return self._read(rows)
        with self._torch.swapped_in():
            if not self._draws:
                self._reseed(int(rows[0]))
                undrawn = self._torch.fingerprint()
                batch = self._read(rows)
                self._draws = self._torch.fingerprint() != undrawn
                if not self._draws:
                    return batch
            return self._read(rows, self._reseed)

    def _read(self, rows: np.ndarray, reseed: Callable[[int], None] | None = None) -> Any:
        def read(column: Any) -> Any:
            return column.read(rows, reseed) if isinstance(column, items.ItemColumn) else column.read(rows)

        return tf.nest.pack_sequence_as(self._structure, [read(column) for column in self._columns])

    def _reseed(self, index: int) -> None:
        passes = 0 if self._order.is_limited else self._passes
        self.reseed(passes, index)
        self._torch.reseed(self.seeds_for(passes, index))

    def _learn_from(self, batch: Any, rows: np.ndarray) -> None:
        leaves = tf.nest.flatten(batch)
        is_dense = all(isinstance(leaf, tf.Tensor) for leaf in leaves)
        self.spec = tf.nest.map_structure(lambda leaf: with_rows(leaf, self._order.size if is_dense else None), batch)
        if self._has_items and is_dense:  # Reading an example again shows randomness that seeding does not reach.
            again = collate.tensors(self._load(rows[:1]))
            self.noisy = checksum(again) != checksum([leaf[:1] for leaf in leaves])

    def _first_rows(self) -> list[np.ndarray]:
        with seeds.temporarily_seeded(self._seed):
            batch = self._read(np.arange(min(FIRST_ROWS, self._order.count)))
        return [leaf for leaf in tf.nest.flatten(batch) if isinstance(leaf, np.ndarray)]
