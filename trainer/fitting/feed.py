"""Wraps the training stream, and keeps each batch until its step is done, so that a step can be rerun."""

from typing import Any

import attrs
import tensorflow as tf

from trainer.data import OpenBatch, Page, Stream


class Feed:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._open: list[Page] = []  # The batches of a step that has begun, and is neither applied nor skipped.
        self._waiting: list[Page] = []  # Batches taken from the stream that have yet to run.
        self._failed = False  # Whether the next step was already tried and rolled back.

    @property
    def open_count(self) -> int:
        return sum(page.count for page in self._open)

    def open_batches(self) -> list[OpenBatch]:
        batches = []
        for page in self._open:
            for index in range(page.count):
                tensors = page.form.batch(page.tensors, tf.constant(page.start + index))
                batches.append(OpenBatch(tensors, page.row_numbers(index)))
        return batches

    def next_page(self, limit: int) -> Page:
        """Returns up to `limit` batches without consuming them. `move_on` consumes them."""
        if not self._waiting:
            if not self._open:
                self.stream.commit()
            self._waiting.append(self.stream.take(limit))
        return _part(self._waiting[0], 0, limit)

    def move_on(self, ran: int, used_up: int) -> None:
        """Consumes `ran` batches of the next page. The first `used_up` of them belong to applied steps."""
        page, self._failed = self._waiting.pop(0), False
        if ran < page.count:
            self._waiting.insert(0, _part(page, ran, page.count))
        if used_up:
            self._open = []
        if used_up < ran:
            self._open.append(_part(page, used_up, ran))

    def drop_open_step(self) -> None:
        self._open = []

    def take_back_open_step(self) -> None:
        self._failed = self._failed or bool(self._open)
        self._waiting = self._open + self._waiting
        self._open = []

    def get_state(self) -> dict[str, Any]:
        state = self.stream.get_state(unread=sum(page.count for page in self._waiting))
        return state | {"failed": True} if self._failed else state


def _part(page: Page, start: int, stop: int) -> Page:
    stop = min(stop, page.count)
    order = None if page.order is None else page.order[start:stop]
    ends_pass = page.ends_pass and stop == page.count
    return attrs.evolve(page, start=page.start + start, count=stop - start, ends_pass=ends_pass, order=order)
