"""Reads a source one batch at a time, pass after pass, and tracks the place."""

import contextlib
import itertools
from collections.abc import Generator
from typing import Any

import tensorflow as tf

from trainer.backend.data_internals import shape_of
from trainer.data.source import START, Batch, OwnRows, Place, Source, with_rows


class Cursor:
    def __init__(self, source: Source, limit: int | None, may_be_empty: bool) -> None:
        """With a `limit`, each pass is the source's first `limit` batches, cached in memory if they could vary."""
        self.place = START
        """The place of the next batch to be read."""
        self.newest: Batch | None = None
        self._source = source
        self.limit = limit
        self._may_be_empty = may_be_empty
        self._pass: Generator[Any, None, None] | None = None
        self._kept: list[Any] | None = None

    @property
    def end_is_in_doubt(self) -> bool:
        """Whether the newest batch may be the last of its pass."""
        return self.newest is not None and self.newest.ends_pass is None

    def fetch(self) -> Batch | None:
        """Reads the next batch, or None at the end of a pass. This is the slow part; pass its result to `count`."""
        source = self._source
        source.rng.activate()
        if self._pass is None:
            self._pass = source.read(self.place) if self.limit is None else self._first_batches()
        found = next(self._pass, None)
        source.rng.heartbeat()
        if found is None:
            self._pass = None
            self._check_end()
            return None
        if isinstance(found, OwnRows):
            leaves, indices = self._leaves(found.batch), found.indices
            own_rows, rows = len(indices), found.rows
        else:
            leaves, indices = self._leaves(found), None
            own_rows = rows = _rows(leaves)
        following = self.place.position + 1
        more_follow = (source.endless or following < (source.length or 0)) and following != self.limit
        ends_pass = False if more_follow else None
        return Batch(self.place, leaves, ends_pass, rows, own_rows, source.get_state(), indices)

    def count(self, batch: Batch | None) -> None:
        self.resolve_ends_pass(ends_pass=batch is None)
        if batch is None:
            self.place = Place(self.place.passes + 1, 0, 0)
        else:
            self.newest, self.place = batch, batch.end

    def resolve_ends_pass(self, ends_pass: bool) -> None:
        if self.newest is not None and self.newest.ends_pass is None:
            self.newest.ends_pass = ends_pass

    def seek(self, place: Place, state: Any) -> Place | None:
        """Seeks to `place` or before it, as `Source.set_state` does. Pass the result to `jump`."""
        if self.limit is None:
            return self._source.set_state(place, state)
        if place.passes == 0:
            return None
        while self._source.varies and self.place.passes == 0:  # Finish and cache the unrepeatable first pass.
            self.count(self.fetch())
        return Place(place.passes, 0, 0)

    def jump(self, place: Place) -> None:
        self.close()
        self.place = place

    def close(self) -> None:
        if self._pass is not None:
            self._pass.close()
        self._pass = self.newest = None

    def _first_batches(self) -> Generator[Any, None, None]:
        if self._kept is not None:
            yield from self._kept
            return
        kept = []
        with contextlib.closing(self._source.read(START)) as batches:
            for batch in itertools.islice(batches, self.limit):
                if self._source.varies:
                    kept.append(batch)
                yield batch
        self._kept = kept or None

    def _leaves(self, batch: Any) -> list[Any]:
        source = self._source
        if isinstance(batch, list):
            return batch
        if source.spec is None:
            source.spec = tf.nest.map_structure(with_rows, batch)
            source.batch_size = source.batch_size or _rows(tf.nest.flatten(batch))
        try:
            tf.nest.assert_same_structure(source.spec, batch)
        except (ValueError, TypeError):
            first, this = (tf.nest.map_structure(lambda leaf: leaf.dtype.name, each) for each in (source.spec, batch))
            raise ValueError(
                f"Batch {self.place.position} of {source.name} has the parts {this}, where the first had {first}. "
                "Give every batch the same parts."
            ) from None
        return tf.nest.flatten(batch)

    def _check_end(self) -> None:
        name = self._source.name
        if self.place.position == 0 and not self._may_be_empty:
            if self.place.passes == 0:
                raise ValueError(
                    f"{name} is empty. Check its files and filters, and drop_remainder on less than one batch."
                )
            raise ValueError(
                f"{name} is empty on pass {self.place.passes + 1}. A generator can be read only once, so make it "
                "inside data(), and give from_generator a function that makes a new one at each call."
            )
        if self.newest is not None and self.newest.ends_pass is False:
            raise ValueError(f"{name} has ended after {self.place.position} batches, though it claimed to have more.")


def _rows(leaves: list[Any]) -> int:
    for leaf in leaves:
        if shape := shape_of(leaf):
            return shape[0] or 0
    return 1
