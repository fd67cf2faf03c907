"""The gradient of a few lookups in an embedding, for compiled steps on a CPU.

torch's kernel makes a call for each row. Inductor's adds from several threads at once, in an order
that varies. Here each lookup first gathers the sum for its row, so that all who write to a row
write the same bits.
"""

from functools import partial
from typing import Any

import torch
from torch import fx

from treadle.engine.kernels.graphs import add_call

aten = torch.ops.aten

# Each lookup reads the whole incoming gradient, which pays up to this many elements.
FEW = 2**13


def write_gradients(graph: fx.Graph) -> None:
    """Write out each embedding's gradient that comes from few lookups."""
    for node in graph.find_nodes(op="call_function", target=aten.embedding_dense_backward.default):
        arguments: Any = node.args
        gradient, _, rows, _, by_frequency = arguments
        size = gradient.meta["val"].numel()
        fixed = isinstance(size, int) and isinstance(rows, int)
        if fixed and 0 < size <= FEW and not by_frequency:
            with graph.inserting_before(node):
                node.replace_all_uses_with(_table(graph, *arguments[:4]))
            graph.erase_node(node)


def _table(graph: fx.Graph, gradient: fx.Node, index: fx.Node, rows: int, padding: int) -> fx.Node:
    call = partial(add_call, graph)
    example = gradient.meta["val"]
    width = example.shape[-1]
    # The lookup itself reports an index out of range, but need not run first.
    index = call(aten.clamp_min.default, call(aten.reshape.default, index, [-1]), 0)
    index = call(aten.clamp_max.default, index, rows - 1)
    column = call(aten.reshape.default, index, [-1, 1])
    counts = call(aten.eq.Tensor, call(aten.reshape.default, index, [-1, 1, 1]), column)
    if padding >= 0:
        counts = call(aten.logical_and.default, counts, call(aten.ne.Scalar, column, padding))
    zeros = partial(call, aten.full.default, dtype=example.dtype, device=example.device)
    gradient = call(aten.reshape.default, gradient, [-1, width])
    sums = call(aten.sum.dim_IntList, call(aten.where.self, counts, gradient, zeros([], 0)), [1])
    return call(aten.index_put.default, zeros([rows, width], 0), [index], sums)
