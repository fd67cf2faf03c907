"""Take the gradient of a weight that a loop applies many times, as to a `GRUCell`, in one matmul.

Autograd adds up one product for each use, so that each reads and writes the whole gradient.
"""

from functools import partial
from typing import Any

import torch
from torch import fx

from treadle.compile.internals.compiler import usual_size
from treadle.compile.kernels.fx_helpers import add_call

aten = torch.ops.aten
# A product as its left side, its right side, and whether its result is transposed.
Term = tuple[fx.Node, fx.Node, bool]


def merge_products(graph: fx.Graph) -> None:
    """Rewrite `a.T @ b + c.T @ d + ...` as `cat([a, c, ...]).T @ cat([b, d, ...])`."""
    call = partial(add_call, graph)
    for node in reversed(graph.nodes):
        if node.target not in (aten.add.Tensor, aten.addmm.default) or not node.users:
            continue
        inside: list[fx.Node] = []
        terms = _terms(node, False, inside)
        if terms is None or len(terms) < 3 or not node.meta["val"].is_contiguous():
            continue
        with graph.inserting_before(node):
            turn = partial(call, aten.permute.default)
            pairs = [(b, turn(a, [1, 0])) if t else (turn(a, [1, 0]), b) for a, b, t in terms]
            left, right = (call(aten.cat.default, list(side)) for side in zip(*pairs, strict=True))
            node.replace_all_uses_with(call(aten.mm.default, turn(left, [1, 0]), right))
        for each in inside:
            graph.erase_node(each)


def _terms(node: Any, turned: bool, inside: list[fx.Node]) -> list[Term] | None:
    """List the products that a node adds up, if that is all it does and nothing else reads them."""
    if not isinstance(node, fx.Node) or node.kwargs or (inside and len(node.users) > 1):
        return None
    if node in inside or node.target not in _LINEAR or node.meta["val"].ndim != 2:
        return None
    inside.append(node)
    parts: list[Any] = list(node.args)
    terms = []
    if node.target is aten.permute.default:
        turned ^= parts.pop() == [1, 0]
    elif node.target is not aten.add.Tensor:
        *parts, left, right = parts
        (rows, inner), columns = map(usual_size, _shape(left)), usual_size(_shape(right)[1])
        if inner * (rows + columns) > 2 * rows * columns:  # Joining would move more numbers.
            return None
        terms.append((left, right, turned))
    for part in parts:
        found = _terms(part, turned, inside)
        if found is None or not _alike(part, node):
            return None
        terms += found
    return terms


_LINEAR = (aten.add.Tensor, aten.addmm.default, aten.mm.default, aten.permute.default)


def _shape(node: Any) -> Any:
    return node.meta["val"].shape


def _alike(part: Any, whole: fx.Node) -> bool:
    """Return whether adding a part neither broadcasts it nor changes its type."""
    one, other = part.meta["val"], whole.meta["val"]
    return one.dtype == other.dtype and str(one.numel()) == str(other.numel())
