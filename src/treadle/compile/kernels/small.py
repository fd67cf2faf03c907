"""Compile a graph so small that waking a thread, or making a tensor, takes as long as a kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from treadle.compile.kernels.rewrites import thin_bmm, with_bias
from treadle.nested import leaves

# The most elements in any tensor of a small graph.
MOST_ELEMENTS = 2**15


def is_small(graph: fx.Graph) -> bool:
    """Tell whether a graph from Dynamo has only tensors of fixed sizes that stay in one cache."""
    values = leaves([node.meta.get("example_value") for node in graph.nodes])
    return all(isinstance(size := each.numel(), int) and size <= MOST_ELEMENTS for each in values)


def thin_mm(left: Tensor, right: Tensor) -> Any:
    """Write a thin product, such as that of a layer with few outputs, as loops."""
    product = thin_bmm(left[None], right[None])
    return product if product is NotImplemented else product[0]


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.mm.default: thin_mm,
    torch.ops.aten.addmm.default: with_bias(thin_mm),
}
