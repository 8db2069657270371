"""Keeps the memory that one step frees for the next.

On a CPU, TensorFlow takes each tensor from `malloc`. glibc gives large blocks back to the kernel at once, and each
step then faults them in again, which can take a third of its time.
"""

import ctypes
import functools
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From malloc.h.
_KEPT_FREE = 256 << 20
_LARGEST_KEPT_BLOCK = 32 << 20  # glibc allows no more.


@functools.cache
def keep_freed_memory() -> None:
    """Raises glibc's mmap and trim thresholds for the whole process, unless the user has tuned `malloc`."""
    is_tuned = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if platform.libc_ver()[0] != "glibc" or is_tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
    mallopt(_TRIM_THRESHOLD, _KEPT_FREE)
