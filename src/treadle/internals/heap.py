"""Have glibc return freed memory to the system."""

import ctypes
import sys


def trim_heap() -> None:
    """Release the pages that the allocator holds but does not use, where it can."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
