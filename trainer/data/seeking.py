"""Seeks a prefetcher to a checkpoint's place: jumps as near as the source can, and reads the rest of the way."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import tensorflow as tf
from tqdm import tqdm

from trainer.data import hosts
from trainer.data.reader import Prefetcher
from trainer.data.source import START, Batch, Place, Source
from trainer.data.stream import OtherData, cut
from trainer.messages import warn

_AFTER_CUT = "after_cut"  # Wraps the source's state after a batch of which only the last rows were taken.


@attrs.define(eq=False)
class Seeker:
    source: Source
    reader: Prefetcher
    begin_pass: Callable[[int], None]
    batch_checksum: Callable[[Batch], int | None]
    """A batch's checksum, where batches can be compared."""
    shows_progress: bool
    is_strict: bool
    """Whether evidence that the data has changed raises `OtherData` instead of warning."""
    _by_examples: bool = attrs.field(init=False, default=True)
    _passed: Batch | None = attrs.field(init=False, default=None)  # The last batch that was read and dropped.

    def checked(self, state: dict[str, Any], now: dict[str, Any], has_index: bool) -> dict[str, Any]:
        """Checks a saved state against the data's current facts, `now`. Returns the part that is still valid."""
        name, shards = self.source.name, state.get("shards", 1)
        if shards != now["shards"]:
            raise (OtherData if self.is_strict else ValueError)(hosts.other_shards(name, shards, now["shards"]))
        if shards > 1 and state.get("shard") != now["shard"]:  # Only the count of batches is common to all shards.
            return {"passes": state["passes"], "position": state["position"]}
        opening = state.get("opening")
        if self.is_strict and opening and now["opening"] and set(opening).isdisjoint(now["opening"]):
            raise OtherData(f"{name} begins with other examples.")
        if state.get("batch_size") not in (None, now["batch_size"]):  # A new batch size invalidates the checksums.
            return {key: value for key, value in state.items() if key not in ("mark", "last")}
        lengths = {state.get("length"), now["length"]} - {None}
        if len(lengths) > 1 and (self.is_strict or not has_index):
            self._differs(f"{name} had {state['length']} batches, and now has {now['length']}.")
        return state

    def seek(self, state: dict[str, Any], batch_size: int | None, may_end_before: bool) -> Place:
        """Seeks, and returns the next batch's place. `may_end_before` allows a shard to end before the saved place."""
        old_size = state.get("batch_size") or batch_size
        self._by_examples = "examples" in state or old_size != batch_size

        def place_in(entry: dict[str, Any]) -> Place:
            examples = entry.get("examples", entry["position"] * (old_size or 0))
            return Place(entry["passes"], entry["position"], examples)

        place, saved, last = place_in(state), state.get("source"), state.get("last") or {}
        if place == START:
            return place
        if isinstance(saved, dict) and _AFTER_CUT in saved:  # A source cannot jump to the middle of a batch.
            saved, last = saved[_AFTER_CUT], {}
        marked, expected = place, state.get("mark")  # Format 1 has the checksum of the next batch.
        if saved and self.source.snapshot:
            saved = self.reader.snapshot = saved | {"failed": state.get("failed", False)}
        elif last.get("mark") is not None and self.source.should_check_last_batch(place_in(last), place):
            marked, expected = place_in(last), last["mark"]
        try:
            self._skip_to_pass(marked.passes)
            self.reader.run(lambda: self._jump(marked, saved))
            self.reader.run(lambda: self._read_to(marked))
        except (ValueError, KeyError, TypeError, AssertionError) as error:
            if self.is_strict and saved:
                raise OtherData(f"{self.source.name} cannot take the saved state.") from error
            raise
        batch = None if expected is None else self.reader.first(marked.passes)
        # Loading a saved state may have skipped past the marked batch; then there is nothing to compare.
        if batch and self._key(batch.place) <= self._key(marked) and self.batch_checksum(batch) not in (None, expected):
            self._differs(
                f"{self.source.name} has resumed at the right place, but the batch there is not the one that the "
                "stopped run had. The data has changed, or it has randomness that does not follow from the seed and "
                "the epoch. If it only reads something that a hook has changed since that batch, no harm is done."
            )
        self.reader.run(lambda: self._read_to(place))
        self.begin_pass(place.passes)
        return self._arrive(place, may_end_before)

    def _skip_to_pass(self, passes: int) -> None:
        if self.source.skip_pass and self.reader.cursor.limit is None:
            for skipped in self._bar(range(1, passes), unit=" passes"):
                self.begin_pass(skipped)
                self.reader.run(functools.partial(self.source.skip_pass, skipped))
        self.begin_pass(passes)

    def _bar(self, items: range | None = None, *, unit: str) -> tqdm:
        title = f"Finding the place in {self.source.name}"
        return tqdm(items, title, unit=unit, delay=2, leave=False, disable=not self.shows_progress or None)

    def _arrive(self, place: Place, may_end_before: bool) -> Place:
        name = self.source.name
        if (batch := self.reader.first(place.passes)) is not None:
            return batch.place
        if may_end_before:
            return place
        if self._passed is not None and self._key(self._passed.end) == self._key(place):
            self._differs(f"{name} now ends where the checkpoint left off, so its next pass is in the same epoch.")
            return Place(place.passes + 1, 0, 0)
        raise (OtherData if self.is_strict else ValueError)(
            f"{name} ends before batch {place.position + 1}, where the checkpoint left off: its length has changed. "
            "Put the data back, or branch into a new run_dir with start_from."
        )

    def _differs(self, message: str) -> None:
        if self.is_strict:
            raise OtherData(message)
        warn(message)

    def _key(self, place: Place) -> tuple[int, int]:
        """A sort key for places: by examples, or by batches for an old checkpoint or another shard's state."""
        return place.passes, place.examples if self._by_examples else place.position

    # On the reader's thread.

    def _jump(self, place: Place, state: Any) -> None:
        start = self.reader.cursor.seek(place, state)
        if start is None:
            return
        if start.position and not start.examples:  # An old snapshot has no count of examples.
            start = start._replace(examples=place.examples * start.position // max(place.position, 1))
        self.reader.cursor.jump(start)
        self.reader.ready.clear()

    def _read_to(self, place: Place) -> None:
        """Reads and drops batches until the next one starts at `place`, or that pass ends."""
        reader = self.reader
        with self._bar(unit=" examples") as bar:
            while not reader.is_closed:
                if not reader.ready:
                    if self._key(reader.cursor.place) >= self._key(place):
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
                self._passed = reader.ready.popleft()


def _drop_first_rows(batch: Batch, count: int) -> None:
    with tf.device("CPU:0"):
        batch.leaves = cut(batch.leaves, count, batch.rows)
    batch.place = batch.place._replace(examples=batch.place.examples + count)
    batch.rows = batch.own_rows = batch.rows - count
    batch.state = {_AFTER_CUT: batch.state}
