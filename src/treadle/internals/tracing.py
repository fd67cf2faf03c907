"""Whether the calling code is being traced into a graph."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class _Thread(threading.local):
    tracing = False


_THREAD = _Thread()


def is_tracing() -> bool:
    """Return whether this very call is being traced, and so must not branch on a tensor's value.

    `torch.compiler.is_compiling()` cannot tell: it is true in all threads while any one compiles.
    """
    return torch.compiler.is_dynamo_compiling() or _THREAD.tracing


@contextmanager
def as_if_tracing() -> Iterator[None]:
    """Send this thread's eager code down its paths for tracing."""
    before, _THREAD.tracing = _THREAD.tracing, True
    try:
        yield
    finally:
        _THREAD.tracing = before
