"""Find the nodes of an autograd graph that differentiate `tensor[index]`."""

from typing import Any

from torch import Tensor


def index_nodes(loss: Tensor) -> list[tuple[Any, tuple[int, ...], tuple[Tensor | None, ...]]]:
    """Return each such node behind `loss`, with the tensor's shape and the indices.

    A node under activation checkpointing is left out: reading its indices would run the model.
    """
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = {None, *nodes}
    for node in nodes:
        for source, _ in node.next_functions:
            if source not in seen:
                seen.add(source)
                nodes.append(source)
    return [
        (node, node._saved_self_sym_sizes, node._saved_indices)
        for node in nodes
        if node.name() == "IndexBackward0"
        and not any(saved.unpack_hook for saved in node._raw_saved_indices)
    ]
