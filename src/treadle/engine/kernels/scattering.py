"""The gradient of many lookups in an embedding, for compiled steps on an x86 CPU.

torch's kernel makes a call for each row. Its `scatter_add` sorts the rows and shares them among
the threads, and still adds in the order of the lookups.
"""

from functools import partial
from typing import Any

import torch
from torch import fx

from treadle.engine.kernels.graphs import add_call, size_of

aten = torch.ops.aten

# torch sorts rows of at least this many elements.
LEAST_WIDTH = 16


def scatter_gradients(graph: fx.Graph) -> None:
    """Write each embedding's gradient that is left as a `scatter_add`."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return
    for node in graph.find_nodes(op="call_function", target=aten.embedding_dense_backward.default):
        arguments: Any = node.args
        table, by_frequency = node.meta["val"], arguments[4]
        fixed = all(isinstance(size, int) for size in table.shape)
        plain = table.dtype == torch.float32 and not by_frequency
        if fixed and plain and table.shape[1] >= LEAST_WIDTH:
            with graph.inserting_before(node):
                node.replace_all_uses_with(_table(graph, *arguments[:4]))
            graph.erase_node(node)


def _table(graph: fx.Graph, gradient: fx.Node, index: fx.Node, rows: int, padding: int) -> fx.Node:
    call = partial(add_call, graph)
    example = gradient.meta["val"]
    width = example.shape[-1]
    zeros = partial(call, aten.full.default, dtype=example.dtype, device=example.device)
    column = call(aten.reshape.default, index, [-1, 1])
    column = call(torch.ops.prims.convert_element_type.default, column, torch.int64)
    # The lookup itself reports an index out of range, but need not run first.
    column = call(aten.clamp_max.default, call(aten.clamp_min.default, column, 0), rows - 1)
    gradient = call(aten.reshape.default, gradient, [-1, width])
    if padding >= 0:
        gradient = call(
            aten.where.self, call(aten.ne.Scalar, column, padding), gradient, zeros([], 0)
        )
    # The sorted way needs each index stored once, and repeated along its row by a stride of 0.
    places = call(aten.as_strided.default, column, [size_of(graph, column, 0), width], [1, 0])
    return call(aten.scatter_add.default, zeros([rows, width], 0), 0, places, gradient)
