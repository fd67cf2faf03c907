"""Compile a graph so small that waking a thread, or making a tensor, takes as long as a kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from treadle.engine.kernels.rewrites import thin_bmm, with_bias
from treadle.nested import leaves

# The most elements in any tensor of a small graph.
MOST_ELEMENTS = 2**15
OPTIONS = {"cpp.threads": 1, "memory_planning": True, "aot_inductor.allow_stack_allocation": True}


def is_small(graph: fx.Graph) -> bool:
    """Tell whether a graph from Dynamo has only tensors of fixed sizes that stay in one cache."""
    values = leaves([node.meta.get("example_value") for node in graph.nodes])
    return all(isinstance(size := each.numel(), int) and size <= MOST_ELEMENTS for each in values)


def compile_lean(compile_graph: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """Compile it with as little as can be around its kernels."""
    from treadle.internals.direct import compile_direct
    from treadle.internals.stack import buffers_on_stack

    with buffers_on_stack():
        return compile_direct(compile_graph)


def thin_mm(left: Tensor, right: Tensor) -> Any:
    """Write a thin product, such as that of a layer with few outputs, as loops."""
    product = thin_bmm(left[None], right[None])
    return product if product is NotImplemented else product[0]


DECOMPOSITIONS: dict[Any, Callable[..., Any] | None] = {
    torch.ops.aten.mm.default: thin_mm,
    torch.ops.aten.addmm.default: with_bias(thin_mm),
}
