"""Other ways to write a few operations, from which Inductor makes faster CPU code.

Each gives the same values as the operation that it replaces, apart from rounding.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from treadle.compile.kernels.graphs import stored, surely

aten = torch.ops.aten

# Up to this size in one dimension, the BLAS spends more on each call than on arithmetic.
THIN = 4
PLAIN_SUM = 2**12


def share_scalars(graph: fx.Graph) -> None:
    """Work out once each scalar, such as `1 - beta`, that the update of every parameter uses."""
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
    """Work out once what Inductor would inline, and so repeat for every element that it meets.

    That is each scalar, such as Adam's `beta ** step`, and the inverse deviation of each
    normalisation.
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
    """Tell whether this is how `vmap` spreads a scalar for each member over a tensor."""
    if node.target not in (aten.view.default, aten.reshape.default):
        return False
    return all(surely(size == 1) for size in node.meta["val"].shape[1:])


def _rank(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    return value.ndim if isinstance(value, Tensor) else None


def sum_by_rows(matrix: Tensor, **options: Any) -> Any:
    """Add up a large matrix, as for a gradient's norm, a row at a time.

    In a sum longer than `PLAIN_SUM`, Inductor keeps the error small with a call for each vector.
    """
    if options or matrix.ndim != 2 or matrix.dtype != torch.float32:
        return NotImplemented
    rows, columns = matrix.shape
    suits = (
        rows * columns > 16 * PLAIN_SUM,
        columns >= 128,
        columns <= PLAIN_SUM,
        matrix.stride(1) == 1,
    )
    return matrix.sum(1).sum() if all(map(surely, suits)) else NotImplemented


def thin_bmm(left: Tensor, right: Tensor, *other: Any, **options: Any) -> Any:
    """Write batched products of thin matrices, as in narrow attention heads, as loops."""
    if other or options or left.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    _, rows, inner = left.shape
    columns = right.shape[2]
    if surely(inner <= THIN):
        left, right = stored(left), stored(right)
        terms = [left[:, :, k, None] * right[:, None, k, :] for k in range(inner)]
        return sum(terms[1:], terms[0]).contiguous()
    if surely(columns <= THIN):
        return _few_rows(right.mT, left.mT).mT.contiguous()
    if surely(rows <= THIN):
        return _few_rows(left, right).contiguous()
    return NotImplemented


def with_bias(mm: Callable[[Tensor, Tensor], Any]) -> Callable[..., Any]:
    """Make a stand-in for ATen's `addmm` from one for `mm`."""

    def addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Any:
        product = NotImplemented if factors else mm(left, right)
        return product if product is NotImplemented else product + bias

    return addmm


def _few_rows(left: Tensor, right: Tensor) -> Tensor:
    """Multiply, reading the large matrix `right` in the order in which it is stored."""
    rows = stored(left).unbind(1)
    # A sum for each row: the sums fuse into one loop, which reads `right` once.
    if surely(right.stride(2) == 1):
        return torch.stack([(row[:, :, None] * right).sum(1) for row in rows], 1)
    return torch.stack([(row[:, None, :] * right.mT).sum(2) for row in rows], 1)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.bmm.default: thin_bmm,
    aten.sum.default: sum_by_rows,
}


OPTIONS = {
    # Welford's one-pass variance is slower on a CPU than two passes, and no more accurate.
    "cpp.use_two_step_variance_threshold": 2**62,
    # Without AVX-512, a part of a vector is loaded through a copy; plain code is quicker.
    "cpp.enable_loop_tail_vec": torch.backends.cpu.get_cpu_capability() == "AVX512",
}
