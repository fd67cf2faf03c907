"""Make an index out of range an error in compiled CPU code, as it is in eager code.

Inductor checks indices inside its threads, where a failure aborts the process. It wraps a negative
index round even where torch refuses one, as for an embedding. Its C++ wrapper ignores the errors of
torch's scatter kernels. So each index tensor is checked beforehand, on the calling thread.
So is each integer divisor, since a zero there kills the process too.
"""

import math
import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from treadle.compile.internals import compiler
from treadle.compile.kernels.fx_helpers import add_call, size_of
from treadle.internals.ordered_sums import along, is_mask

aten = torch.ops.aten

# Operations of the form (tensor, dim, index, ...), which take no negative index.
_BY_DIMENSION = (aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce)
# Operations of the form (tensor, indices, ...), which count a negative index from the end.
_BY_LIST = (aten.index, aten.index_put)
_DIVISIONS = (aten.div.Tensor_mode, aten.fmod.Tensor, aten.remainder.Tensor)
_RESHAPES = {
    each: each for each in (aten.expand.default, aten.unsqueeze.default, aten.reshape.default)
} | {aten.view.default: aten.reshape.default}
_PLAIN_WRITES = (aten.scatter.src, aten.scatter.value, aten.index_put.default)


def check_indices(graph: fx.Graph, threaded: bool) -> None:
    """Put a check between each index that can vary and the operations that use it."""
    varying: set[fx.Node] = set()
    checked: dict[tuple[fx.Node, str, bool, bool], fx.Node] = {}

    def check(node: fx.Node, index: Any, dim: int, signed: bool) -> Any:
        if index not in varying:
            return index
        indexed: Any = node.args[0]
        if index.target in _RESHAPES:  # One check serves all shapes, and a stride of 0 stays.
            source, *shape = index.args
            return add_call(
                graph, _RESHAPES[index.target], check(node, source, dim, signed), *shape
            )
        apart = threaded or _may_call_torch(node)
        key = (index, str(indexed.meta["val"].shape[dim]), signed, apart)
        if key not in checked:
            checked[key] = _checked(graph, index, indexed, dim, signed, apart)
        return checked[key]

    for node in list(graph.nodes):
        draws = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if node.op == "placeholder" or draws or varying.intersection(node.all_input_nodes):
            varying.add(node)
        operation = getattr(node.target, "overloadpacket", None)
        arguments: Any = node.args
        # By position, since one tensor may index two dimensions, or be the values too.
        with graph.inserting_before(node):
            if operation is aten.embedding:
                node.update_arg(1, check(node, arguments[1], 0, False))
            elif operation in _BY_DIMENSION and arguments[0].meta["val"].ndim:
                node.update_arg(2, check(node, arguments[2], arguments[1], False))
            elif operation in _BY_LIST and not _has_mask(arguments[1]):
                indices = [check(node, each, dim, True) for dim, each in enumerate(arguments[1])]
                node.update_arg(1, indices)
            elif operation is aten.index_put and not _is_fill(node):
                compiler.keep_eager(node)  # A call of this kind does report its errors.
            elif node.target in _DIVISIONS and arguments[1] in varying and _is_integral(node):
                zero = add_call(graph, aten.eq.Scalar, arguments[1], 0)
                node.update_arg(1, _unless(graph, arguments[1], zero))


def _has_mask(indices: list[fx.Node | None]) -> bool:
    return any(is_mask(index.meta["val"]) for index in indices if index is not None)


def _is_integral(division: Any) -> bool:
    by_tensor = isinstance(division.args[1].meta["val"], Tensor)
    return by_tensor and not division.meta["val"].is_floating_point()


def _is_fill(node: Any) -> bool:
    return len(node.args[1]) == 1 and not node.args[2].meta["val"].ndim


def _may_call_torch(node: fx.Node) -> bool:
    """Return whether Inductor may leave an operation to one of torch's scatter kernels."""
    if node.target in (aten.embedding.default, aten.gather.default, aten.index.Tensor):
        return False
    plain = node.target in _PLAIN_WRITES and node.meta["val"].dtype in (
        torch.float32,
        torch.float64,
    )
    return not plain or torch.are_deterministic_algorithms_enabled()


def _checked(
    graph: fx.Graph, index: fx.Node, indexed: fx.Node, dim: int, signed: bool, apart: bool
) -> fx.Node:
    example = index.meta["val"]
    call = partial(add_call, graph)
    size = size_of(graph, indexed, dim)
    least = -size if isinstance(size, int) else call(operator.neg, size)
    below = call(aten.lt.Scalar, index, least if signed else 0)
    if not apart:  # Inductor's own check serves, once it has no negative index to wrap.
        wide = call(torch.ops.prims.convert_element_type.default, index, torch.int64)
        past = call(aten.full.default, [], size, dtype=torch.int64, device=example.device)
        return call(aten.where.self, below, past, wide)
    outside = call(aten.logical_or.default, below, call(aten.ge.Scalar, index, size))
    return _unless(graph, index, outside)


def _unless(graph: fx.Graph, values: fx.Node, bad: fx.Node) -> fx.Node:
    """Return a copy of `values` that raises an error, before any use of it, if any is `bad`."""
    call, example = partial(add_call, graph), values.meta["val"]
    # torch's own lookup in a table of one zero raises unless the count is zero.
    table = call(aten.full.default, [1], 0, dtype=example.dtype, device=example.device)
    zero = call(aten.index.Tensor, table, [call(aten.sum.default, bad)])
    compiler.keep_eager(zero)
    return call(aten.add.Tensor, values, zero)


def index_select(tensor: Tensor, dim: int, index: Tensor) -> Any:
    """Decompose `aten.index_select`, whose usual form counts a negative index from the end."""
    if not tensor.ndim:
        return NotImplemented
    shape = list(tensor.shape)
    shape[dim] = math.prod(index.shape)
    return tensor.gather(dim, along(index, dim, shape))


def index_copy(tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    """Decompose `aten.index_copy`, whose usual form counts a negative index from the end."""
    if not (tensor.ndim and source.ndim):
        return NotImplemented
    index = torch.where(index < 0, tensor.shape[dim], index).reshape(-1)
    return aten.index_put(tensor, [None] * (dim % tensor.ndim) + [index], source).contiguous()
