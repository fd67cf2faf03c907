"""Make an index out of range an error in compiled CPU code, as it is in eager code.

Inductor checks indices inside its threads, where a failure aborts the process, and it wraps a
negative index round even where torch refuses one, as for an embedding. So each index tensor is
checked beforehand, on the calling thread.
"""

from typing import Any

import torch
from torch import fx

from treadle import internals

aten = torch.ops.aten

# Operations of the form (tensor, dim, index, ...), which take no negative index.
_BY_DIMENSION = (aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce)
# Operations of the form (tensor, indices, ...), which count a negative index from the end.
_BY_LIST = (aten.index, aten.index_put)


def check_indices(graph: fx.Graph) -> None:
    """Put a check between each index that depends on data and the operations that use it."""
    from_data: set[fx.Node] = set()
    checked: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        if node.op == "placeholder" or from_data.intersection(node.all_input_nodes):
            from_data.add(node)
        for index, size, signed in _indices(node):
            if index in from_data and isinstance(size, int):
                if index not in checked:
                    with graph.inserting_before(node):
                        checked[index] = _checked(graph, index, size, signed)
                node.replace_input_with(index, checked[index])


def _indices(node: fx.Node) -> list[tuple[fx.Node, Any, bool]]:
    """List a node's index tensors, each with the size it indexes and whether it may be negative."""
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
    shape = arguments[0].meta["val"].shape
    if not shape or any(
        index.meta["val"].dtype in (torch.bool, torch.uint8) for index, *_ in found
    ):
        return []
    return [(index, shape[dim], signed) for index, dim, signed in found]


def _checked(graph: fx.Graph, index: fx.Node, size: int, signed: bool) -> fx.Node:
    def call(operation: Any, *arguments: Any, **options: Any) -> fx.Node:
        node = graph.call_function(operation, arguments, options)
        with index.meta["val"].fake_mode:
            values = fx.map_arg(arguments, lambda argument: argument.meta["val"])
            node.meta["val"] = operation(*values, **options)
        return node

    low, high = call(aten.lt.Scalar, index, -size * signed), call(aten.ge.Scalar, index, size)
    wrong = call(aten.sum.default, call(aten.logical_or.default, low, high))
    # Torch's own lookup in a table of one zero raises unless nothing is wrong. Adding its result
    # makes every use of the index wait for it.
    table = call(
        aten.full.default, [1], 0, dtype=index.meta["val"].dtype, device=torch.device("cpu")
    )
    zero = call(aten.index.Tensor, table, [wrong])
    internals.keep_eager(zero)
    return call(aten.add.Tensor, index, zero)
