"""FX passes that compute a value once, and not for every element that it is broadcast to."""

from typing import Any

import torch
from torch import Tensor, fx

from treadle.compile.internals.compiler import usual_size
from treadle.compile.kernels.fx_helpers import in_memory, surely

aten = torch.ops.aten
# Slow functions that Inductor takes for cheap ones. It knows of `exp`, `log` and `tanh`.
_SLOW = (aten.sin, aten.cos, aten.tan, aten.atan, aten.atan2, aten.erf, aten.lgamma, aten.sqrt)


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
                kept = in_memory(graph, node)
                for user in users:
                    user.replace_input_with(node, kept)


def hoist_slow_functions(graph: fx.Graph) -> None:
    """Store the slow functions that are broadcast, as the sines of rotary embeddings are."""
    spread: set[fx.Node] = set()
    for node in list(reversed(graph.nodes)):
        if not _rank(node):
            continue
        size = usual_size(node.meta["val"].numel())
        inlining = (user for user in node.users if _rank(user) and _inlines(user))
        if any(u in spread or usual_size(u.meta["val"].numel()) > 2 * size for u in inlining):
            if _is_slow(node):
                users = list(node.users)
                kept = in_memory(graph, node)
                for user in users:
                    user.replace_input_with(node, kept)
            else:
                spread.add(node)


def _inlines(node: Any) -> bool:
    if node.target is aten.as_strided.default:
        return False
    is_view = getattr(node.target, "is_view", False)
    return is_view or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _is_slow(node: Any) -> bool:
    operation = getattr(node.target, "overloadpacket", None)
    return operation in _SLOW or (operation is aten.pow and not isinstance(node.args[1], int))


def _is_column(node: fx.Node) -> bool:
    """Return whether this is how `vmap` spreads a scalar for each member over a tensor."""
    if node.target not in (aten.view.default, aten.reshape.default):
        return False
    return all(surely(size == 1) for size in node.meta["val"].shape[1:])


def _rank(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    return value.ndim if isinstance(value, Tensor) else None
