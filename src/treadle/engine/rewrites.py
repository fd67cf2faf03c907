"""Changes to a traced graph that make Inductor's CPU code faster, and leave its meaning alone."""

import torch
from torch import Tensor, fx

# Names these rewrites in the compiler's cache. Change it with any change to this file.
CACHE_TAG = "treadle-rewrites-2"


def rewrite(graph: fx.Graph) -> None:
    """Apply every rewrite to a graph of ATen operations."""
    _hoist_scalars(graph)


def _hoist_scalars(graph: fx.Graph) -> None:
    """Work each scalar out once. Inlined, Adam's `beta ** step` runs for every weight."""
    for node in list(graph.nodes):
        if _rank(node) == 0 and torch.Tag.pointwise in getattr(node.target, "tags", ()):
            users = [user for user in node.users if _rank(user)]
            if users:
                # Inductor writes a tensor to memory before it takes a strided view of it.
                with graph.inserting_after(node):
                    stored = graph.call_function(torch.ops.aten.as_strided.default, (node, (), ()))
                stored.meta["val"] = node.meta["val"]
                for user in users:
                    user.replace_input_with(node, stored)


def _rank(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    return value.ndim if isinstance(value, Tensor) else None
