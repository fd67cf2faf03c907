"""Sums by index in a fixed order, on several CPU threads.

They are the gradients of embeddings, `parameter[index]`, upsampling and padding. Inductor adds with
atomics, in an order that varies from run to run. Each is written here as a `scatter_add`, which
Inductor leaves to torch's deterministic kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle.compile.internals.composites import laid_out_as
from treadle.internals.ordered_sums import Indices, put_sums

aten = torch.ops.aten


def index_put(tensor: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Any:
    """Stand in for ATen's `index_put`, where it accumulates."""
    return put_sums(tensor, indices, values, laid_out_as) if accumulate else NotImplemented


def masked_index_put(tensor: Tensor, mask: Tensor, indices: Indices, values: Tensor) -> Any:
    """Stand in for the form of `index_put` that ignores the indices and values outside a mask."""
    inside = [
        None if index is None else index.clamp(-size, size - 1)
        for index, size in zip(indices, tensor.shape, strict=False)
    ]
    return index_put(tensor, inside, torch.where(mask, values, 0), accumulate=True)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.index_put.default: index_put,
    aten._unsafe_index_put.default: index_put,
    aten._unsafe_masked_index_put_accumulate.default: masked_index_put,
}
