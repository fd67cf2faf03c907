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
    return isinstance(node, BackwardCFunction) and not is_compiled(node)


def is_compiled(node: Any) -> bool:
    """Return whether a node runs a compiled graph."""
    return type(node).__name__ == "CompiledFunctionBackward"


def running_node() -> Any:
    """Return the node whose backward pass or hook is running."""
    return torch._C._current_autograd_node()


def saved_by(node: Any) -> list[Any]:
    """Return a node's `SavedTensor`s, in a fixed order. Reading their `data` runs no hook."""
    found = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    return [saved for each in found for saved in (each if isinstance(each, tuple) else [each])]


def is_sparse(node: Any) -> bool:
    """Return whether a node makes a sparse gradient."""
    flag = _MAY_BE_SPARSE.get(type(node).__name__)
    return flag is not None and bool(getattr(node, flag))
