"""A thread that prefetches a source's batches, as far as it is allowed to.

Anything slow or liable to hang runs on this thread, so the training thread can always handle a signal and save.
"""

import collections
import threading
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trainer.backend import seeds
from trainer.data.cursor import Cursor
from trainer.data.source import Batch, Place, Source

_POLL = 0.2
_SHORT_WAIT = 2.0  # Seconds to wait for a snapshot or a close, in case the reader is stuck.


class Prefetcher:
    def __init__(self, source: Source, cursor: Cursor, while_waiting: Callable[[], None], passes: int) -> None:
        """Prefetch may run on into any of the first `passes` passes. A later pass is read only on request."""
        self.ready: collections.deque[Batch] = collections.deque()
        self.taken: list[Batch] = []
        """The batches taken since the last commit."""
        self.failure: BaseException | None = None
        self.snapshot: Any = None
        """The source's latest snapshot."""
        self.send: Callable[[list[Any]], list[Any]] = list
        """Puts a batch's leaves on their device."""
        self.cursor = cursor
        self._source = source
        self._while_waiting = while_waiting
        self._last_pass = passes - 1

        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name=f"read {source.name}", daemon=True)
        self._jobs: collections.deque[Callable[[], None]] = collections.deque()
        self._busy = False
        self._closed = False
        self._abandoned = False  # `while_waiting` has raised, so the run is ending.
        self._wanted = 0  # How many batches `ready` should hold.
        self._asked = 0  # How many of those need a known `ends_pass`, which may take reading one more.
        self._awaited = 1  # Wake the training thread only once this many batches are ready.
        self._seconds_a_batch = 0.0  # How long the last batch took to read.

    # On the training thread.

    def first(self, passes: int) -> Batch | None:
        """Peeks at the next batch of that pass, or None if the pass is over. It prefetches nothing further."""
        if not self.ready:
            self._allow(passes, wanted=1, asked=0)
            self._wait(lambda: bool(self.ready) or self.failure is not None or self._is_over(passes))
            self.settle()
        if self._is_over(passes):
            return None
        if not self.ready:
            assert self.failure is not None
            raise self.failure
        return self.ready[0]

    def available(self, passes: int, limit: int, ahead: int, linger: float | None) -> list[Batch]:
        """Up to `limit` next batches of that pass, and none if it is over. `ahead` more are prefetched.

        If the input is fast, it waits up to `linger` seconds for all `limit` batches. With None it has no timeout.
        """
        if self._is_over(passes):
            return []
        self._allow(passes, wanted=limit + ahead, asked=limit)
        if linger is None or self._seconds_a_batch < linger:
            self._awaited = limit
            self._wait(lambda: self._has(limit, passes), linger)
            self._awaited = 1
        self._wait(lambda: self._has(1, passes))
        batches: list[Batch] = []
        with self._changed:
            for batch in self.ready:
                if batch.ends_pass is None or len(batches) == limit or batch.place.passes > passes:
                    break
                batches.append(batch)
        if not batches and not self._is_over(passes):
            assert self.failure is not None
            raise self.failure
        return batches

    def take(self, batches: list[Batch]) -> None:
        """Consumes `batches`, which are the next ones in `ready`, or padding for a shard that has ended."""
        with self._changed:
            self.taken += batches
            if self.ready and self.ready[0] is batches[0]:
                for _ in batches:
                    self.ready.popleft()
                self._wanted -= len(batches)
                self._asked -= len(batches)

    def commit(self) -> None:
        with self._changed:
            self.taken = []

    def settle(self) -> None:
        """Waits until the reader has prefetched all it may and is idle, unless the source seems stuck."""

        def is_settled() -> bool:
            if self._abandoned or self._source.rng.seems_stuck:
                self._source.rng.deactivate()
                return True
            return not self._busy and not self._source.rng.is_active

        self._wait(is_settled)

    def run(self, job: Callable[[], None]) -> None:
        """Runs `job` on the reader's thread, and waits for it. Afterwards nothing is prefetched until asked for."""
        with self._changed:
            self._wanted = self._asked = 0
        self._submit(job)
        self._wait(lambda: not self._jobs)
        if self.failure is not None:
            raise self.failure

    def take_snapshot(self, place: Place) -> None:
        """Asks the source for a snapshot that resumes at `place`. On a timeout, the previous snapshot stays."""
        if self.failure is None and not self._jobs:
            self._submit(lambda: self._take_snapshot(place))
            with self._changed:
                self._changed.wait_for(lambda: not self._jobs, _SHORT_WAIT)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._thread.ident is None:
            self._thread.start()
        self._thread.join(_SHORT_WAIT)
        self._source.rng.deactivate()
        self.ready.clear()
        self.taken = []
        self.snapshot = None

    def _allow(self, passes: int, wanted: int, asked: int) -> None:
        with self._changed:
            self._last_pass = max(self._last_pass, passes)
            self._wanted = max(self._wanted, wanted)
            self._asked = max(self._asked, asked)
            self._wake()

    def _submit(self, job: Callable[[], None]) -> None:
        with self._changed:
            self._jobs.append(job)
            self._wake()

    def _wake(self) -> None:
        if not self._busy and (self._jobs or self._should_read()):
            self._busy = True
            self._source.rng.heartbeat()
            self._changed.notify_all()
            if self._thread.ident is None:
                self._thread.start()

    def _is_over(self, passes: int) -> bool:
        with self._changed:
            return (self.ready[0].place if self.ready else self.cursor.place).passes > passes

    def _has(self, count: int, passes: int) -> bool:
        """Whether waiting is over: `count` batches are ready, the pass has ended, or reading has failed."""
        if self.failure is not None or self.cursor.place.passes > passes:
            return True
        return len(self.ready) >= count and self.ready[count - 1].ends_pass is not None

    def _wait(self, is_over: Callable[[], bool], timeout: float | None = None) -> None:
        while True:
            with self._changed:
                if self._changed.wait_for(is_over, timeout or _POLL) or timeout:
                    return
            try:
                self._while_waiting()
            except BaseException:
                self._abandoned = True
                raise

    # On the reader's thread.

    @property
    def is_closed(self) -> bool:
        return self._closed

    def read(self) -> None:
        """Adds the next batch to `ready`, or finds that the pass has ended."""
        began = time.monotonic()
        batch = self.cursor.fetch()
        if batch is not None:
            self._seconds_a_batch = time.monotonic() - began
            batch.leaves = self.send(batch.leaves)
        with self._changed:
            self.cursor.count(batch)
            if batch is not None:
                self.ready.append(batch)
            if batch is None or len(self.ready) >= self._awaited:
                self._changed.notify_all()

    def _run(self) -> None:
        with seeds.running_input(), tf.device(self._source.device):
            while self._wait_for_work():
                with self._source.own_rngs():
                    self._work()
            with self._source.own_rngs():
                self.cursor.close()
                self._source.close()

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._busy = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._closed or self._jobs or self._should_read())
            self._busy = not self._closed
            return self._busy

    def _work(self) -> None:
        try:
            while not self._closed:
                if self._jobs:
                    self._jobs[0]()
                    with self._changed:
                        self._jobs.popleft()
                        self._changed.notify_all()
                elif self._should_read():
                    self.read()
                else:
                    break
        except BaseException as error:
            self._fail(error)

    def _should_read(self) -> bool:
        with self._changed:
            if self.failure is not None or self.cursor.place.passes > self._last_pass:
                return False
            if len(self.ready) < self._wanted:
                return True
            return self.cursor.end_is_in_doubt and len(self.ready) <= self._asked and self._asked > 0

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            if self._source.length is None:  # If it is known, the batch in doubt is the last, and fails with its pass.
                self.cursor.resolve_ends_pass(ends_pass=False)
            self.failure = error
            self._jobs.clear()
            self._changed.notify_all()

    def _take_snapshot(self, place: Place) -> None:
        snapshot = self._ask_for_snapshot(place)
        if snapshot is None and self._source.snapshot and self.cursor.place.passes <= self._last_pass:
            self.read()
            snapshot = self._ask_for_snapshot(place)
        self.snapshot = snapshot or self.snapshot

    def _ask_for_snapshot(self, place: Place) -> Any:
        with self._changed:
            prefetched = [batch for batch in (*self.taken, *self.ready) if batch.place >= place and batch.own_rows]
        return self._source.snapshot and self._source.snapshot(prefetched, self.cursor.place)
