"""Exit codes that tell a scheduler that a run did not finish."""

import functools
import os
import signal
import sys
import threading
from types import TracebackType

# 128 + SIGUSR1. Kubeflow's `restartPolicy: ExitCode` retries any code from 128; its early versions retry only a few.
LOST_WORKER = 138


def code_for(signal_number: int) -> int:
    """The exit code that a shell reports for a process killed by this signal."""
    return 128 + signal_number


def obey_signals_as_pid_1() -> None:
    """Makes SIGTERM and SIGHUP exit a container's PID 1. Linux drops signals for which PID 1 has no handler."""
    if os.getpid() != 1 or threading.current_thread() is not threading.main_thread():
        return
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _exit_now)


def restore_default_signals() -> None:
    """Undoes `obey_signals_as_pid_1` in a forked child."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is _exit_now:
            signal.signal(number, signal.SIG_DFL)


def _exit_now(number: int, frame: object) -> None:
    os._exit(code_for(number))  # With no clean-up, like the signal's default action.


@functools.cache
def set_code_for_uncaught(kind: type[Exception], code: int) -> None:
    """Python exits with 1 after any uncaught error. This gives errors of one kind another code."""
    show = sys.excepthook

    def show_and_exit(error_type: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        show(error_type, error, traceback)
        if isinstance(error, kind) and not (sys.flags.inspect or hasattr(sys, "ps1")):  # Not at Python's prompt.
            sys.exit(code)

    sys.excepthook = show_and_exit
