"""Helpers that edit an FX graph, and steer the code that Inductor generates from it."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten


def add_call(graph: fx.Graph, operation: Any, *arguments: Any, **options: Any) -> fx.Node:
    """Add an operation, with the example result that Inductor expects of each node."""
    node = graph.call_function(operation, arguments, options)
    examples = (each.meta.get("val") for each in graph.nodes)
    with next(each for each in examples if isinstance(each, Tensor)).fake_mode:  # type: ignore[attr-defined]
        values = fx.map_arg(arguments, lambda argument: argument.meta["val"])
        node.meta["val"] = operation(*values, **options)
    return node


def size_of(graph: fx.Graph, tensor: fx.Node, dim: int) -> int | fx.Node:
    """Return one size of a tensor: a number or, if it is dynamic, an operation that reads it."""
    size = tensor.meta["val"].shape[dim]
    if isinstance(size, int):
        return size
    return add_call(graph, aten.sym_size.int, tensor, dim)


def surely(condition: Any) -> bool:
    """Return whether something holds of a size, whatever values a dynamic size takes."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def keeps_layout(tensor: Tensor) -> bool:
    """Return whether Inductor lays a tensor out as traced, which `as_strided` relies on.

    Where a stride depends on the data, it chooses any layout.
    """
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return not free_unbacked_symbols(tensor.stride())


def stored(tensor: Tensor) -> Tensor:
    """Have a contiguous copy written to memory, as Inductor does for any strided view."""
    copy = tensor.clone(memory_format=torch.contiguous_format)
    return copy.as_strided(copy.shape, copy.stride()) if keeps_layout(copy) else copy


def in_memory(graph: fx.Graph, tensor: fx.Node) -> fx.Node:
    """Add a view of a new tensor, for whose users Inductor writes that tensor to memory."""
    value = tensor.meta["val"]
    with graph.inserting_before(tensor.next):
        if not keeps_layout(value):
            return add_call(graph, aten.alias.default, tensor)
        sizes = [size_of(graph, tensor, dim) for dim in range(value.ndim)]
        strides = [
            gap if isinstance(gap, int) else add_call(graph, aten.sym_stride.int, tensor, dim)
            for dim, gap in enumerate(value.stride())
        ]
        view = graph.call_function(aten.as_strided.default, (tensor, sizes, strides))
    view.meta["val"] = value
    return view


def keep_offsets(graph: fx.Graph) -> None:
    """Undo `stored` where Inductor has dropped its copy, and left it a part of another tensor.

    torch 2.11 would read that tensor from its start.
    """
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        source = node.all_input_nodes[0]
        given, made = source.meta["val"], node.meta["val"]
        same = str((given.shape, given.stride())) == str((made.shape, made.stride()))
        if same and len(node.args) == 3 and not node.kwargs and _starts_later(source):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _starts_later(node: fx.Node) -> bool:
    """Look through views too, since their examples date from before any copy was dropped."""
    value = node.meta.get("val")
    if isinstance(value, Tensor) and not surely(value.storage_offset() == 0):
        return True
    is_view = node.target is operator.getitem or getattr(node.target, "is_view", False)
    return is_view and _starts_later(node.all_input_nodes[0])
