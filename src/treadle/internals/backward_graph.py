"""What the nodes of an autograd graph will do in the backward pass."""

from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

_MAY_BE_SPARSE = {
    "EmbeddingBackward0": "_saved_sparse",
    "EmbeddingBagBackward0": "_saved_sparse",
    "GatherBackward0": "_saved_sparse_grad",
}


def is_custom(node: Any) -> bool:
    """Return whether a node runs a custom `autograd.Function`, other than a compiled graph."""
    return isinstance(node, BackwardCFunction) and type(node).__name__ != "CompiledFunctionBackward"


def compiled_node(tensor: torch.Tensor, start: int) -> Any:
    """Return the node that made a tensor or its base, if it is newer than an `autograd_clock`."""
    node = (tensor if tensor._base is None else tensor._base).grad_fn
    return node if node is not None and node._sequence_nr() >= start else None


def running_node() -> Any:
    """Return the node whose backward pass or hook is running."""
    return torch._C._current_autograd_node()


def is_sparse(node: Any) -> bool:
    """Return whether a node makes a sparse gradient."""
    flag = _MAY_BE_SPARSE.get(type(node).__name__)
    return flag is not None and bool(getattr(node, flag))
