"""Keep the old values of an input that a forward pass overwrites, if the backward pass needs them.

AOTAutograd drops a `clone` of such an input, or recomputes from the input, and so saves the input
itself. Gradients would then come from the new contents of a queue or a memory bank.
"""

import operator

import torch
from torch import fx

aten = torch.ops.aten


def save_old_values(graph: fx.Graph) -> None:
    """Where a graph may return the memory of an input that it writes to, return a copy's."""
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        given = write.all_input_nodes[0]
        if given.op == "placeholder" and (readers := _returning(given)):
            with graph.inserting_before(min(given.users)):
                copy = graph.call_function(aten.clone.default, (given,))
            copy.meta["val"] = given.meta["val"].clone()
            for reader in readers:
                reader.replace_input_with(given, copy)


def _returning(node: fx.Node) -> list[fx.Node]:
    """Return the users through which a tensor's memory may reach the graph's output."""
    return [u for u in node.users if u.op == "output" or (_may_share(u, node) and _returning(u))]


def _may_share(user: fx.Node, node: fx.Node) -> bool:
    """Inductor makes a write to part of a tensor in place."""
    in_place = "index_put" in str(user.target) or "scatter" in str(user.target)
    is_view = user.target is operator.getitem or getattr(user.target, "is_view", False)
    return (in_place or is_view) and user.all_input_nodes[0] is node
