"""Hands items to a slow or failing service from a thread, so that training never waits for it."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

_TRIES = 3  # Fewer failures in a row get no warning: runs that start together race to create their experiment.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60


class Outbox:
    """A background queue with at-least-once delivery: items stay queued until a `send` of them succeeds."""

    def __init__(
        self, send: Callable[[list], object], items: Iterable, probe: Callable[[], object], patience: float
    ) -> None:
        """`probe` raises if the service is down. It is called once a `send` has taken `patience` seconds."""
        self._send, self._probe, self._patience = send, probe, patience
        self._items = list(items)
        self._changed = threading.Condition()
        self._closing = False
        self.lasting_failure: Exception | None = None
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def put(self, item: Any) -> None:
        with self._changed:
            self._items.append(item)
            self._changed.notify()

    def waiting(self) -> list:
        with self._changed:
            return list(self._items)

    def close(self, timeout: float) -> bool:
        """Waits up to `timeout` seconds for the queue to drain, and returns whether it did."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(timeout)
        return not self.waiting()

    def _work(self) -> None:
        failures, pause = 0, _FIRST_PAUSE
        while True:
            was_closing = self._closing
            items = self.waiting()
            try:
                self._send_watched(items)
            except Exception as error:
                failures += 1
                if failures >= _TRIES:
                    self.lasting_failure = error
                    if was_closing:
                        return
                self._wait_after_failure(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
                continue
            failures, pause, self.lasting_failure = 0, _FIRST_PAUSE, None
            with self._changed:
                del self._items[: len(items)]
                self._changed.wait_for(lambda: self._items or self._closing)
                if not self._items:
                    return

    def _send_watched(self, items: list) -> None:
        """Sends, and probes the service if that is slow: a client may retry silently for minutes."""

        def diagnose() -> None:
            try:
                self._probe()
            except Exception as error:
                if not timer.finished.is_set():
                    self.lasting_failure = error

        timer = threading.Timer(self._patience, diagnose)
        timer.daemon = True
        timer.start()
        try:
            self._send(items)
        finally:
            timer.cancel()

    def _wait_after_failure(self, seconds: float) -> None:
        """Closing cuts a long pause short."""
        time.sleep(_FIRST_PAUSE)
        with self._changed:
            self._changed.wait_for(lambda: self._closing, seconds - _FIRST_PAUSE)
