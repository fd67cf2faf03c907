"""Override modules' `forward` for one block. Their classes and keys stay as they are."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from treadle.internals.tracing import is_tracing

Forwards = Mapping[nn.Module, Callable[..., Any]]


@contextmanager
def replaced(forwards: Forwards, method: str = "forward") -> Iterator[None]:
    """Have each module run the function given for it, in place of one of its own methods."""
    before = {module: vars(module).get(method) for module in forwards}
    for module, forward in forwards.items():
        vars(module)[method] = forward
    try:
        yield
    finally:
        for module, own in before.items():
            del vars(module)[method]
            if own is not None:
                vars(module)[method] = own


def recomputing(modules: list[nn.Module]) -> Forwards:
    """Return each module's `forward` with activation checkpointing."""
    return {module: partial(_recompute, module, module.forward) for module in modules}


def _recompute(module: nn.Module, forward: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **named)
    options: dict[str, Any] = {"use_reentrant": False}
    if not is_tracing():  # A graph makes each change to a buffer once.
        options["context_fn"] = lambda: (nullcontext(), _buffers_kept(module))
    return checkpoint(forward, *inputs, **options, **named)


@contextmanager
def _buffers_kept(module: nn.Module) -> Iterator[None]:
    """BatchNorm would otherwise count each batch twice."""
    saved = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        yield
    finally:
        for buffer, old in saved:
            if not torch.equal(buffer, old):
                buffer.data.copy_(old)
