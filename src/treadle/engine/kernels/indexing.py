"""Make an index out of range an error in compiled CPU code, as it is in eager code.

Inductor checks indices inside its threads, where a failure aborts the process, and it wraps a
negative index round even where torch refuses one, as for an embedding. So each index tensor is
checked beforehand, on the calling thread.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from treadle.engine.kernels.graphs import add_call, size_of
from treadle.internals import compiler

aten = torch.ops.aten

# Operations of the form (tensor, dim, index, ...), which take no negative index.
_BY_DIMENSION = (aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce)
# Operations of the form (tensor, indices, ...), which count a negative index from the end.
_BY_LIST = (aten.index, aten.index_put)


def check_indices(graph: fx.Graph, threaded: bool) -> None:
    """Put a check between each index that depends on data and the operations that use it."""
    from_data: set[fx.Node] = set()
    checked: dict[tuple[fx.Node, str, bool], fx.Node] = {}
    for node in list(graph.nodes):
        if node.op == "placeholder" or from_data.intersection(node.all_input_nodes):
            from_data.add(node)
        for index, dim, signed in _indices(node):
            if index in from_data:
                indexed: Any = node.args[0]
                key = (index, str(indexed.meta["val"].shape[dim]), signed)
                if key not in checked:
                    with graph.inserting_before(node):
                        checked[key] = _checked(graph, index, indexed, dim, signed, threaded)
                node.replace_input_with(index, checked[key])


def _indices(node: fx.Node) -> list[tuple[fx.Node, int, bool]]:
    """List a node's index tensors, each with its dimension and whether it may be negative."""
    operation = getattr(node.target, "overloadpacket", None)
    arguments: Any = node.args
    if operation is aten.embedding:
        found = [(arguments[1], 0, False)]
    elif operation in _BY_DIMENSION:
        found = [(arguments[2], arguments[1], False)]
    elif operation in _BY_LIST:
        found = [(index, dim, True) for dim, index in enumerate(arguments[1]) if index is not None]
    else:
        return []
    masks = any(index.meta["val"].dtype in (torch.bool, torch.uint8) for index, *_ in found)
    return [] if masks or not arguments[0].meta["val"].ndim else found


def _checked(
    graph: fx.Graph, index: fx.Node, indexed: fx.Node, dim: int, signed: bool, threaded: bool
) -> fx.Node:
    example = index.meta["val"]
    call = partial(add_call, graph)
    size = size_of(graph, indexed, dim)
    least = -size if isinstance(size, int) else call(operator.neg, size)
    below = call(aten.lt.Scalar, index, least if signed else 0)
    if not threaded:  # Inductor's own check serves, once it has no negative index to wrap.
        wide = call(torch.ops.prims.convert_element_type.default, index, torch.int64)
        past = call(aten.full.default, [], size, dtype=torch.int64, device=example.device)
        return call(aten.where.self, below, past, wide)
    outside = call(aten.logical_or.default, below, call(aten.ge.Scalar, index, size))
    # torch's own lookup in a table of one zero raises unless no index is outside. Adding its
    # result makes every use of the index wait for it.
    table = call(aten.full.default, [1], 0, dtype=example.dtype, device=example.device)
    zero = call(aten.index.Tensor, table, [call(aten.sum.default, outside)])
    compiler.keep_eager(zero)
    return call(aten.add.Tensor, index, zero)


def index_select(tensor: Tensor, dim: int, index: Tensor) -> Any:
    """Stand in for ATen's `index_select`, whose usual form counts a negative index from the end."""
    if not tensor.ndim:
        return NotImplemented
    index = torch.where(index < 0, tensor.shape[dim], index.long()).reshape(-1)
    return aten.index(tensor, [None] * (dim % tensor.ndim) + [index]).contiguous()


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {aten.index_select.default: index_select}
