"""Telling Linux what is about to happen to some memory. Elsewhere this does nothing."""

import ctypes
import functools
import mmap
import sys

#: The pages are let go: a file's are read again if need be, and others come back as zeros.
LET_GO = 4
#: The pages are about to be written. One call costs less than a fault for each.
POPULATE = 23


def advise(address: int, size: int, advice: int) -> None:
    """For the pages that lie wholly inside these bytes. A refusal changes nothing."""
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0 and sys.platform == "linux":
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
