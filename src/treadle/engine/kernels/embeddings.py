"""The gradient of an embedding, for compiled steps on a CPU.

torch's kernel makes a call for each row. Inductor's adds from several threads at once, in an order
that varies. Both ways here add in a fixed order.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from treadle.engine.kernels.graphs import add_call, size_of

aten = torch.ops.aten

# Gathering reads the whole incoming gradient for each lookup, which pays up to this many elements.
FEW = 2**13
# On x86, torch's `scatter_add` sorts rows of at least this many elements.
LEAST_WIDTH = 16

Way = Callable[[fx.Graph, fx.Node, fx.Node, fx.Node], fx.Node]


def write_gradients(graph: fx.Graph) -> None:
    """Write out each embedding's gradient that one of the two ways suits."""
    for node in graph.find_nodes(op="call_function", target=aten.embedding_dense_backward.default):
        arguments: Any = node.args
        gradient, index, rows, padding, by_frequency = arguments
        if not by_frequency and (way := _choose(gradient.meta["val"], rows)):
            with graph.inserting_before(node):
                node.replace_all_uses_with(_table(graph, way, gradient, index, rows, padding))
            graph.erase_node(node)


def _choose(gradient: torch.Tensor, rows: Any) -> Way | None:
    size, width = gradient.numel(), gradient.shape[-1]
    if not (isinstance(rows, int) and isinstance(width, int)):
        return None
    if isinstance(size, int) and 0 < size <= FEW:
        return _gather
    sorts = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return _scatter if sorts and gradient.dtype == torch.float32 and width >= LEAST_WIDTH else None


def _table(
    graph: fx.Graph, way: Way, gradient: fx.Node, index: fx.Node, rows: int, padding: int
) -> fx.Node:
    call, example = partial(add_call, graph), gradient.meta["val"]
    column = call(aten.reshape.default, index, [-1, 1])
    column = call(torch.ops.prims.convert_element_type.default, column, torch.int64)
    # The lookup itself reports an index out of range, but need not run first.
    column = call(aten.clamp_max.default, call(aten.clamp_min.default, column, 0), rows - 1)
    gradient = call(aten.reshape.default, gradient, [-1, example.shape[-1]])
    if padding >= 0:
        gradient = _only(graph, call(aten.ne.Scalar, column, padding), gradient)
    return way(graph, _zeros(graph, [rows, example.shape[-1]], gradient), column, gradient)


def _gather(graph: fx.Graph, table: fx.Node, column: fx.Node, gradient: fx.Node) -> fx.Node:
    """Each lookup sums for its row, so that all who write to a row write the same bits."""
    call = partial(add_call, graph)
    same = call(aten.eq.Tensor, call(aten.reshape.default, column, [-1, 1, 1]), column)
    sums = call(aten.sum.dim_IntList, _only(graph, same, gradient), [1])
    return call(aten.index_put.default, table, [call(aten.reshape.default, column, [-1])], sums)


def _scatter(graph: fx.Graph, table: fx.Node, column: fx.Node, gradient: fx.Node) -> fx.Node:
    """torch shares the sorted rows among threads, if each index is repeated by a stride of 0."""
    shape = [size_of(graph, column, 0), gradient.meta["val"].shape[1]]
    places = add_call(graph, aten.as_strided.default, column, shape, [1, 0])
    return add_call(graph, aten.scatter_add.default, table, 0, places, gradient)


def _only(graph: fx.Graph, mask: fx.Node, values: fx.Node) -> fx.Node:
    return add_call(graph, aten.where.self, mask, values, _zeros(graph, [], values))


def _zeros(graph: fx.Graph, shape: list[int], like: fx.Node) -> fx.Node:
    example = like.meta["val"]
    return add_call(graph, aten.full.default, shape, 0, dtype=example.dtype, device=example.device)
