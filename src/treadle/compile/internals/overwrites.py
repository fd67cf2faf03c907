"""Put back the copies that Inductor drops, though a write in place destroys values that are needed.

A forward pass may overwrite an input, such as a queue or a memory bank, that AOTAutograd has saved
for the backward pass in place of its `clone`. And a write by index may read from its own target.
"""

import operator

import torch
from torch import fx

from treadle.nested import leaves

aten = torch.ops.aten


def keep_old_values(graph: fx.Graph) -> None:
    """Insert a copy wherever a graph's output, or the source of a write, would be overwritten."""
    for node in list(graph.nodes):
        if node.target is aten.copy_.default:
            given = node.all_input_nodes[0]
            if given.op == "placeholder" and (readers := _returning(given)):
                copy = _copy(given, before=min(given.users))
                for reader in readers:
                    reader.replace_input_with(given, copy)
        elif _writes_part(node):
            target, *others = leaves(node.args, fx.Node)
            if any(_base(each) is _base(target) for each in others):
                node.update_arg(0, _copy(target, before=node))


def _copy(tensor: fx.Node, before: fx.Node) -> fx.Node:
    with tensor.graph.inserting_before(before):
        copy = tensor.graph.call_function(aten.clone.default, (tensor,))
    copy.meta["val"] = tensor.meta["val"].clone()
    return copy


def _returning(node: fx.Node) -> list[fx.Node]:
    """Return the users through which a tensor's memory may reach the graph's output."""

    def passes_on(user: fx.Node) -> bool:
        shares = (_is_view(user) or _writes_part(user)) and user.all_input_nodes[0] is node
        return shares and bool(_returning(user))

    return [user for user in node.users if user.op == "output" or passes_on(user)]


def _base(node: fx.Node) -> fx.Node:
    return _base(node.all_input_nodes[0]) if _is_view(node) else node


def _is_view(node: fx.Node) -> bool:
    operation = node.all_input_nodes[0] if node.target is operator.getitem else node
    return getattr(operation.target, "is_view", False)


def _writes_part(node: fx.Node) -> bool:
    """Return whether Inductor may do this operation in the memory of its first argument."""
    name = str(node.target)
    return name.startswith("aten.") and ("index_put" in name or "scatter" in name)
