"""The lock that keeps a second `fit` out of a run's directory."""

import contextlib
import os
import sys
from collections.abc import Iterator

from trainer.backend import files

_held: set[int] = set()


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Holds a `flock` on the folder, freed if the process dies. The open descriptor also prevents inode reuse."""
    if not files.is_local(path) or sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor, owner = os.open(path, os.O_RDONLY), os.getpid()
    _held.add(descriptor)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(f"Another fit is running in {path}. Wait for it, or use another run_dir.") from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        if os.getpid() == owner:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that was just forked may not have closed its copy yet.
            _held.remove(descriptor)
            os.close(descriptor)


def _close_in_child() -> None:
    """A forked child shares the lock, and would hold it after the run was killed."""
    while _held:
        os.close(_held.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_in_child)
