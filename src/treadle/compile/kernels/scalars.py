"""FX passes that compute each scalar of an optimizer step once, and not for every element."""

import torch
from torch import Tensor, fx

from treadle.compile.kernels.fx_helpers import surely

aten = torch.ops.aten


def share_scalars(graph: fx.Graph) -> None:
    """Compute once each scalar, such as `1 - beta`, that the update of every parameter uses."""
    first: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        pure = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if pure and _rank(node) == 0 and not node.is_impure() and not _is_result(node):
            twin = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if twin is not node:
                node.replace_all_uses_with(twin)
                graph.erase_node(node)


def _is_result(node: fx.Node) -> bool:
    """Two results must not become one tensor."""
    return any(torch.Tag.pointwise not in getattr(user.target, "tags", ()) for user in node.users)


def hoist_invariants(graph: fx.Graph) -> None:
    """Compute once what Inductor would inline, and so repeat for every element that it meets.

    That is each scalar, such as Adam's `beta ** step`, and the inverse standard deviation of
    each normalisation layer.
    """
    for node in list(graph.nodes):
        if torch.Tag.pointwise not in getattr(node.target, "tags", ()):
            continue
        mapped = [user for user in node.users if _rank(node) == 1 and _is_column(user)]
        if mapped or _rank(node) == 0 or node.target is aten.rsqrt.default:
            value = node.meta["val"]
            users = mapped or [user for user in node.users if _rank(user)]
            if users and all(isinstance(size, int) for size in value.shape):
                layout = (node, tuple(value.shape), value.stride())
                with graph.inserting_after(node):
                    kept = graph.call_function(aten.as_strided.default, layout)
                kept.meta["val"] = value
                for user in users:
                    user.replace_input_with(node, kept)


def _is_column(node: fx.Node) -> bool:
    """Return whether this is how `vmap` spreads a scalar for each member over a tensor."""
    if node.target not in (aten.view.default, aten.reshape.default):
        return False
    return all(surely(size == 1) for size in node.meta["val"].shape[1:])


def _rank(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    return value.ndim if isinstance(value, Tensor) else None
