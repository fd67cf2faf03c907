"""Edit a traced graph, and steer the code that Inductor makes of it."""

from typing import Any

import torch
from torch import Tensor, fx


def add_call(graph: fx.Graph, operation: Any, *arguments: Any, **options: Any) -> fx.Node:
    """Add an operation, with the example result that Inductor expects of each node."""
    node = graph.call_function(operation, arguments, options)
    examples = (each.meta.get("val") for each in graph.nodes)
    with next(each for each in examples if isinstance(each, Tensor)).fake_mode:  # type: ignore[attr-defined]
        values = fx.map_arg(arguments, lambda argument: argument.meta["val"])
        node.meta["val"] = operation(*values, **options)
    return node


def size_of(graph: fx.Graph, tensor: fx.Node, dim: int) -> int | fx.Node:
    """Give one size of a tensor: a number or, if it varies, an operation that reads it."""
    size = tensor.meta["val"].shape[dim]
    if isinstance(size, int):
        return size
    return add_call(graph, torch.ops.aten.sym_size.int, tensor, dim)


def surely(condition: Any) -> bool:
    """Tell whether something holds of a size, whatever values a varying size takes."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def stored(tensor: Tensor) -> Tensor:
    """Have a contiguous copy written to memory, as Inductor does for any strided view."""
    if not surely(tensor.storage_offset() == 0) and tensor.is_contiguous():
        return tensor  # Inductor would drop the copy, and an older one then the offset too.
    copy = tensor.clone(memory_format=torch.contiguous_format)
    return copy.as_strided(copy.shape, copy.stride())
