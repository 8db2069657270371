"""Brings a prefetcher to the place of a checkpoint: as near as the source can go by itself, and then by reading."""

from typing import Any

import attrs
import tensorflow as tf
from tqdm import tqdm

from trainer.data.reader import Prefetcher
from trainer.data.source import Batch, Place
from trainer.data.stream import cut


@attrs.define(eq=False)
class Seeker:
    reader: Prefetcher
    name: str
    by_examples: bool
    """False where only the count of batches is known, as in an old checkpoint or in another worker's."""
    shows_progress: bool
    passed: Batch | None = None
    """The last batch that was read and dropped."""

    def jump(self, place: Place, state: Any) -> None:
        def job() -> None:
            start = self.reader.cursor.go_near(place, state)
            if start is None:
                return
            if start.position and not start.examples:  # An old snapshot has no count of examples.
                start = start._replace(examples=place.examples * start.position // max(place.position, 1))
            self.reader.cursor.jump(start)
            self.reader.ready.clear()

        self.reader.run(job)

    def read_to(self, place: Place) -> None:
        """Afterwards the next batch starts at `place`, unless that pass has ended before."""
        self.reader.run(lambda: self._read_to(place))

    def has_reached(self, place: Place) -> bool:
        return self.passed is not None and self._key(self.passed.end) == self._key(place)

    def _read_to(self, place: Place) -> None:
        reader = self.reader
        title = f"Finding the place in {self.name}"
        with tqdm(desc=title, unit=" examples", delay=2, leave=False, disable=not self.shows_progress or None) as bar:
            while not reader.is_closed:
                if not reader.ready:
                    if reader.cursor.place.passes > place.passes:
                        return
                    reader.read()
                    continue
                batch = reader.ready[0]
                if self._key(batch.place) >= self._key(place):
                    return
                if self._key(batch.end) > self._key(place):
                    _drop_first_rows(batch, place.examples - batch.place.examples)
                    return
                if batch.place.passes == place.passes:
                    bar.total = place.examples
                    bar.update(batch.end.examples - bar.n)
                else:
                    bar.update(batch.rows)
                self.passed = reader.ready.popleft()

    def _key(self, place: Place) -> tuple[int, int]:
        return place.passes, place.examples if self.by_examples else place.position


def _drop_first_rows(batch: Batch, count: int) -> None:
    with tf.device("CPU:0"):
        batch.leaves = cut(batch.leaves, count, batch.rows)
    batch.place = batch.place._replace(examples=batch.place.examples + count)
    batch.rows = batch.own_rows = batch.rows - count
