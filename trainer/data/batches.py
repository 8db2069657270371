"""A source as a stream. A `Prefetcher` reads its batches ahead, and a `Packer` makes pages of them.

Each batch carries its own place, so the stream's place never depends on how far ahead the prefetcher has read.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

import tensorflow as tf

from trainer.backend.hardware import Hardware
from trainer.data import hosts
from trainer.data.cursor import Cursor
from trainer.data.pages import Packer
from trainer.data.reader import Prefetcher
from trainer.data.seeking import Seeker
from trainer.data.source import START, Batch, Description, Place, Source
from trainer.data.stream import Page, checksum, cut
from trainer.messages import warn

_LINGER = 0.005  # Seconds to wait for a full page. Slower input is trained on as it arrives.

Reading = Literal["all", "own rows", "own shard", "pod shard"]
"""What a worker reads: whole batches, its rows of each, or a shard. A pod's one process reads each host's shard."""


class Batches:
    def __init__(
        self,
        source: Source,
        hardware: Hardware,
        *,
        training: bool,
        reading: Reading,
        limit: int | None,
        while_waiting: Callable[[], None],
        passes_without_hooks: int,
    ) -> None:
        self.dataframe_columns: list[list[str]] = []
        self.uses_batch_size = source.uses_batch_size
        self.waited_seconds = 0.0
        self.state_is_local = reading == "own shard"
        self._source, self._hardware = source, hardware
        self._training, self._reading, self._limit = training, reading, limit
        self._hosts = hosts.Hosts(hardware, source.name) if reading in ("own rows", "own shard") else None
        self._is_shard = reading in ("own shard", "pod shard")
        cursor = Cursor(source, limit, may_be_empty=self._is_shard)
        passes = passes_without_hooks if source.max_prefetch is None else 0
        self._reader = Prefetcher(source, cursor, while_waiting, passes)
        self._place = START  # The place of the next batch to be taken.
        self._begun = -1  # The last pass for which `source.begin_pass` was called.
        self._committed: Batch | None = None  # The last batch before the last commit.
        self._resumed: dict[str, Any] = {}  # The restored state, used until a batch is taken.
        self._row_checksums: list[int] = []  # Checksums of the first rows, if they had to be read to learn the spec.
        self._capacity = 0
        try:
            self._learn_shapes()
        except BaseException:
            self.close()
            raise

    def _learn_shapes(self) -> None:
        source = self._source
        if source.spec is None:
            self._begin(0)
            if (first := self._reader.first(0)) is None:
                raise ValueError(f"A shard of {source.name} is empty, so its shapes are unknown. Give each a batch.")
            if self._batch_checksum(first) is not None:
                self._row_checksums = [checksum(cut(first.leaves, row, row + 1)) for row in range(min(first.rows, 8))]
        self.spec = source.spec
        self.length, self.batch_size, self.endless = source.length, source.batch_size, source.endless
        if self._hosts and self.state_is_local:
            self.length, self.batch_size, self.endless = self._hosts.whole_of(source)
        if self._limit is not None and (self.endless or self.length is not None):
            self.length, self.endless = min(self._limit, self.length or self._limit), False
        self._packer = Packer(source, self._hardware, self._training, is_part=self._reading != "all")
        self._reader.send = self._packer.sent_ahead

    @property
    def batches_left(self) -> int | None:
        return None if self.length is None else max(self.length - self._place.position, 1)

    def first(self) -> Batch:
        """Returns the next batch without consuming it."""
        self._begin(self._place.passes)
        batch = self._reader.first(self._place.passes) or self._padding(1)[0]
        self._give_warnings()
        if batch.own_rows:
            self._packer.learn_usual_shapes(batch)
        self._check_rows(batch)
        self._capacity = self._packer.capacity(batch.leaves)
        return batch

    def peek(self) -> Any:
        return tf.nest.pack_sequence_as(self.spec, self.first().leaves)

    def preview(self) -> Page:
        return self._packer.blank(self.first())

    def take(self, limit: int) -> Page:
        try:
            batches = self.offer(limit)
        except Exception as error:
            if self._hosts and error is self._reader.failure:
                self._hosts.tell_of(error)
            raise
        return self.accept(batches, self._hosts.agree(batches) if self._hosts else None)

    def offer(self, limit: int) -> list[Batch]:
        """The candidate batches for the next page, not yet consumed. Empty for a shard that has ended."""
        with self._waiting():
            if not self._capacity:
                self.first()
            self._begin(self._place.passes)
            ahead = self._capacity if self._source.max_prefetch is None else self._source.max_prefetch
            must_match = self._hardware.workers > 1 and not self._hosts  # These workers cannot negotiate page sizes.
            linger = None if must_match else _LINGER
            batches = self._reader.available(self._place.passes, min(limit, self._capacity), ahead, linger)
        self._give_warnings()
        if batches and batches[0].place.position == 0:
            self._check_rows(batches[0])
        return self._packer.alike(batches)

    def accept(self, batches: list[Batch], agreed: hosts.Agreed | None) -> Page:
        """Consumes the batches from `offer`, or as many as the hosts agreed on, and packs them into a page."""
        if agreed:
            batches = batches[: len(agreed.counts)] or self._padding(len(agreed.counts))
        ends_pass = agreed.ends_pass if agreed else bool(batches[-1].ends_pass)
        page = self._packer.pack(batches, ends_pass, agreed if self._hosts else None)
        self._capacity = self._packer.capacity(batches[0].leaves)
        self._reader.take(batches)
        self._place = Place(self._place.passes + 1, 0, 0) if page.ends_pass else batches[-1].end
        if not self._training:
            self.commit()
            if page.ends_pass:
                self._reader.settle()
                self.finish_pass()
        return page

    def commit(self) -> None:
        self._committed = self._last_taken()
        self._reader.commit()

    def finish_pass(self) -> None:
        if self._limit is None:
            with self._waiting():
                self._source.end_pass(self._place.passes - 1)

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        if self._source.max_prefetch is not None:
            self._reader.settle()
        with self._source.paused():
            yield

    def caveats(self) -> list[str]:
        self.first()
        return self._source.describe().caveats

    def describe(self) -> Description:
        return self._source.describe()

    def batch_checksum(self) -> int | None:
        if self._source.noisy or self._hosts:
            return self._fingerprint
        if (last := self._last_taken()) is not None:
            return self._batch_checksum(last)
        return self._batch_checksum(self.first()) if self._capacity else None

    def get_state(self, unread: int = 0) -> dict[str, Any]:
        shapes = None if self._reading == "own rows" else self._packer.shapes
        if not self._training:
            return {"passes": self._place.passes, "position": 0, "shapes": shapes, "batch_size": self.batch_size}
        if not 0 <= unread <= len(self._reader.taken):
            raise ValueError(f"Only {len(self._reader.taken)} batches were taken since the last commit, not {unread}.")
        place = self._reader.taken[-unread].place if unread else self._place
        state: dict[str, Any] = {**place._asdict(), **self._facts(), "shapes": shapes}
        last = self._last_taken(unread)
        if last is None:
            state |= {key: self._resumed[key] for key in ("last", "source") if key in self._resumed}
        else:
            state |= {"last": {**last.place._asdict(), "mark": self._batch_checksum(last)}, "source": last.state}
        if self._source.snapshot and self._limit is None:
            self._reader.take_snapshot(place)
            self._give_warnings()
            state["source"] = self._reader.snapshot or state.get("source")
        if self._packer.recurring:
            state["recurring"] = self._packer.recurring.get_state()
        return state

    def set_state(self, state: dict[str, Any], progress: bool = False, strict: bool = False) -> None:
        seeker = Seeker(self._source, self._reader, self._begin, self._batch_checksum, progress, strict)
        if self._training:
            state = seeker.checked(state, self._facts(), has_index=self.uses_batch_size)
        self._packer.set_state(state, state.get("batch_size") or self.batch_size, self.batch_size)
        self._resumed = state
        self._place = seeker.seek(state, self.batch_size, may_end_before=self._is_shard)
        if self._place != START:
            self.first()

    def close(self) -> None:
        self._reader.close()
        self._committed, self._resumed = None, {}

    def _facts(self) -> dict[str, Any]:
        """The facts about the data that a resume compares with the checkpoint's."""
        return {
            "batch_size": self.batch_size,
            "length": self.length,
            "shards": self._hardware.workers if self.state_is_local else 1,
            "shard": self._hardware.team.rank if self.state_is_local else 0,
            "opening": self._row_checksums,
        }

    @functools.cached_property
    def _fingerprint(self) -> int | None:
        return self._source.describe().fingerprint()

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.waited_seconds += time.monotonic() - began

    def _begin(self, passes: int) -> None:
        if self._limit is not None:
            passes = 0
        if passes > self._begun:
            self._source.begin_pass(passes)
            self._begun = passes

    def _padding(self, count: int) -> list[Batch]:
        """Filler batches for a shard that has ended before the others. Their rows are not counted."""
        like, last = self._reader.cursor.newest, self._last_taken()
        leaves = like.leaves if like else hosts.zeros(self.spec)
        state = last.state if last else self._resumed.get("source")
        places = [self._place._replace(position=self._place.position + index) for index in range(count)]
        return [Batch(place, leaves, False, state=state) for place in places]

    def _last_taken(self, unread: int = 0) -> Batch | None:
        count = len(self._reader.taken) - unread
        return self._reader.taken[count - 1] if count else self._committed

    def _batch_checksum(self, batch: Batch) -> int | None:
        is_comparable = batch.own_rows and self._reading != "own rows" and not self._source.noisy
        return checksum(batch.leaves) if is_comparable else None

    def _give_warnings(self) -> None:
        while self._source.warnings:
            warn(self._source.warnings.popleft())

    def _check_rows(self, batch: Batch) -> None:
        lengths = {leaf.shape[0] for leaf in batch.leaves if leaf.shape.rank}
        if self._hardware.replicas > 1 and len(lengths) > 1:
            raise ValueError(
                f"A batch of {self._source.name} has parts of {sorted(lengths)} rows, so it cannot be split over "
                "replicas. Give each part one row per example."
            )
