"""Defers SIGTERM, SIGHUP and Ctrl-C until the run has been saved, and then lets them end the process."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, Self

from trainer.backend import exits, slurm
from trainer.backend.workers import Team

_DEFERRED = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_PATIENCE = 2.0  # Seconds to keep waiting for input after a signal.
_CHIEF_SECONDS = 120  # How long the other workers of a Slurm job wait for the chief to save and requeue.
_replaced: list[dict[int, Any]] = []  # The script's own handlers, for each `fit` that is running, outermost first.


class Interrupted(Exception):
    """A signal has cut short a wait or a validation."""


class Signals:
    """Inside this context a signal only sets `received`. On exit it is re-raised under the original handler.

    `can_resume` says whether rerunning the same script would resume from this run's checkpoint.
    """

    def __init__(self, team: Team | None = None, can_resume: bool = False) -> None:
        self.received = 0
        self._team, self._can_resume = team or Team(), can_resume
        self._waiting_since: float | None = None
        self._starting, self._stack = contextlib.ExitStack(), contextlib.ExitStack()

    def while_starting(self) -> contextlib.ExitStack:
        """A context for the set-up, in which SIGTERM exits at once but still requeues a preempted Slurm job."""
        if slurm.is_in_job() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            self._starting.enter_context(_handling([signal.SIGTERM], self._end_start_up))
        return self._starting

    def _end_start_up(self, number: int, frame: object) -> None:
        self._requeue(has_trained=False)
        self._starting.close()
        signal.raise_signal(number)

    def __enter__(self) -> Self:
        self._starting.close()
        self._stack.enter_context(self._team.giving_up_after(lambda: self.received))
        numbers = [number for number in _DEFERRED if signal.getsignal(number) != signal.SIG_IGN]
        if slurm.is_in_job() and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
            numbers.append(signal.SIGUSR1)  # Batch scripts often ask for it as the warning of their time limit.
        self._stack.enter_context(_handling(numbers, self._hear))
        return self

    def _hear(self, number: int, frame: object) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number

    def while_waiting(self) -> None:
        """Called while waiting for input. After a signal it soon raises `Interrupted`, as the input may be stalled."""
        if not self.received:
            return
        self._waiting_since = self._waiting_since or time.monotonic()
        if time.monotonic() - self._waiting_since > _PATIENCE:
            raise Interrupted

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._stack:
            # Also after an error: Slurm signals every process, so the input's own processes may have died first.
            if self.received not in (0, signal.SIGINT) and slurm.is_in_job():
                self._requeue(has_trained=True)
        if self.received and (error is None or isinstance(error, Interrupted)):
            with contextlib.suppress(OSError, ValueError, AttributeError):  # It may be closed, broken or None.
                sys.stdout.flush()
            signal.raise_signal(self.received)
            # The script's handler returned, or this is PID 1. A normal return would make the run look finished.
            raise SystemExit(exits.code_for(self.received)) from None

    def _requeue(self, has_trained: bool) -> None:
        if not self._team.is_chief:
            # Exiting first would make `srun --kill-on-bad-exit` kill the chief.
            self._team.wait_for_chief_to_exit(_CHIEF_SECONDS)
        elif outcome := slurm.requeue_if_cut_short(self.received == signal.SIGUSR1, self._can_resume, has_trained):
            with contextlib.suppress(OSError, ValueError):
                print(outcome, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _handling(numbers: list[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # No other thread may set a handler.
        yield
        return
    _replaced.append({number: signal.getsignal(number) or signal.SIG_DFL for number in numbers})
    try:
        for number in numbers:
            signal.signal(number, handler)
        yield
    finally:
        _restore_handlers()


def _restore_handlers() -> None:
    for number, handler in (_replaced.pop() if _replaced else {}).items():
        signal.signal(number, handler)


# A forked child, as in a `multiprocessing.Pool`, gets the script's handlers back. Signals are blocked across the fork,
# as one that reached the child before that would be lost.
_forking = threading.local()


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [*_DEFERRED, signal.SIGUSR1])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    while _replaced:
        _restore_handlers()
    exits.restore_default_signals()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
