"""Whether the calling code is being traced into a graph."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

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


@contextmanager
def around_compiles(start: Callable[[Any], None], end: Callable[[Any], None]) -> Iterator[None]:
    """Call `start` and `end` around each compile within the block."""
    from torch._dynamo.callback import callback_handler

    callback_handler.register_start_callback(start)
    callback_handler.register_end_callback(end)
    try:
        yield
    finally:  # `torch.compiler.reset` may have cleared them.
        for listed, ours in (
            (callback_handler.start_callbacks, start),
            (callback_handler.end_callbacks, end),
        ):
            listed[:] = [each for each in listed if each is not ours]


def with_sizes(tensor: torch.Tensor, dims: Iterable[int], sizes: Iterable[int]) -> torch.Tensor:
    """Let a trace assume some sizes of a tensor, where eager code goes on to raise for any others.

    A size that depends on the data, as a batch's number of graphs does, cannot be compared while
    tracing. The compiled graph compares it, and raises.
    """
    if not torch.compiler.is_dynamo_compiling():
        return tensor
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    for dim, size in zip(dims, sizes, strict=False):
        if not guard_or_false(tensor.shape[dim] == size):
            # Given an equation, torch would substitute one side for the other, and drop the check.
            torch._check(tensor.shape[dim] >= size)
            torch._check(tensor.shape[dim] <= size)
            tensor = tensor.narrow(dim, 0, size)
    return tensor
