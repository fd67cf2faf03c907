"""Edit a traced graph."""

from typing import Any

from torch import Tensor, fx


def add_call(graph: fx.Graph, operation: Any, *arguments: Any, **options: Any) -> fx.Node:
    """Add an operation, with the example result that Inductor expects of each node."""
    node = graph.call_function(operation, arguments, options)
    examples = (each.meta.get("val") for each in graph.nodes)
    with next(each for each in examples if isinstance(each, Tensor)).fake_mode:  # type: ignore[attr-defined]
        values = fx.map_arg(arguments, lambda argument: argument.meta["val"])
        node.meta["val"] = operation(*values, **options)
    return node
