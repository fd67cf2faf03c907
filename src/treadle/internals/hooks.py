"""Run a backward pass that none of the user's hooks sees."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def apart_from_hooks(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Suspend these tensors' gradient hooks, and any activation checkpoint around the block."""
    with ExitStack() as stack:
        for hooks in [tensor._backward_hooks for tensor in tensors if tensor._backward_hooks]:
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same))
        yield


def is_plain_forward_pass() -> bool:
    """Return false under activation checkpointing, `torch.func` or an `autograd.Function`."""
    return (
        torch._C._is_fwd_grad_enabled()
        and not torch._C._autograd._top_saved_tensors_default_hooks(True)
        and torch._C._current_graph_task_id() == -1
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


def function_modes() -> list[Any]:
    """Return the torch function modes that this thread is in."""
    return torch.overrides._get_current_function_mode_stack()


def _same(tensor: Tensor) -> Tensor:
    return tensor
