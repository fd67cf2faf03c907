"""An FX pass that drops a choice between a tensor and itself.

`only_if` makes one for each tensor that a transform might have changed, and has not.
"""

import torch
from torch import fx


def drop_idle_choices(graph: fx.Graph) -> None:
    """Replace `where(scalar, x, x)` by `x`, where it is only copied to an input."""
    aten = torch.ops.aten
    for node in graph.find_nodes(op="call_function", target=aten.where.self):
        condition, first, second = node.args
        copied = all(user.target is aten.copy_.default for user in node.users)
        if first is second and copied and not condition.meta["val"].ndim:
            node.replace_all_uses_with(first)
            graph.erase_node(node)
