"""Keeps the C heap from shrinking between updates."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters
_MIB = 2**20


@contextmanager
def retained() -> Iterator[None]:
    """Reuse freed memory within the block, and give it back at the end.

    glibc returns an update's activations to the system as soon as they are freed, and the next update
    pays a page fault for every 4 KiB of them: a quarter of the time of an agent on pixels.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, 256 * _MIB)
    libc.mallopt(_TRIM_THRESHOLD, 2047 * _MIB)
    try:
        yield
    finally:
        # glibc cannot go back to adapting these two, so they get the values at which it would settle.
        libc.mallopt(_MMAP_THRESHOLD, 32 * _MIB)
        libc.mallopt(_TRIM_THRESHOLD, 64 * _MIB)
        libc.malloc_trim(0)
