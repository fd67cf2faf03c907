"""Decide when glibc returns freed memory to the system."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
# The most that glibc raises its thresholds to by itself.
_LARGEST = {_M_TRIM_THRESHOLD: 2**26, _M_MMAP_THRESHOLD: 2**25}
_chosen: dict[int, int] = {}


def trim_heap() -> None:
    """Release the pages that the allocator holds but does not use, where it can."""
    if _glibc() is not None:
        _glibc().malloc_trim(0)


def set_mmap_threshold(least_bytes: int) -> None:
    """From now on, give each block of this size its own pages, which go back as it is freed."""
    _chosen[_M_MMAP_THRESHOLD] = least_bytes
    _set(_chosen)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Have each step reuse the pages of the last, unless the allocator has been tuned.

    glibc gives back a free top of its heap of over 64 MB, so a step that frees its activations
    takes a page fault for every 4 kB of them the next time.
    """
    tuned = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if tuned or _chosen or "_threshold" in os.environ.get("GLIBC_TUNABLES", ""):
        yield
        return
    _set(_LARGEST | {_M_TRIM_THRESHOLD: -1})  # Setting either one stops both from adapting.
    try:
        yield
    finally:
        _set(_LARGEST | _chosen)


def _set(options: dict[int, int]) -> None:
    for option in options.items() if _glibc() is not None else ():
        _glibc().mallopt(*option)


@cache
def _glibc() -> Any:
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    return library if hasattr(library, "gnu_get_libc_version") else None
