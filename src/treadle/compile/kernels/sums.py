"""Sums on several CPU threads: by index in a fixed order, and of large matrices.

Sums by index are the gradients of embeddings, `parameter[index]`, upsampling and padding. Inductor
adds with atomics, in an order that varies from run to run. Each is written here as a `scatter_add`,
which Inductor leaves to torch's deterministic kernel.
"""

from typing import Any

import torch
from torch import Tensor

from treadle.compile.internals.composites import laid_out_as
from treadle.compile.kernels.fx_helpers import surely
from treadle.internals.ordered_sums import Indices, put_sums

PLAIN_SUM = 2**12


def index_put(tensor: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Any:
    """Decompose `aten.index_put`, where it accumulates."""
    return put_sums(tensor, indices, values, laid_out_as) if accumulate else NotImplemented


def masked_index_put(tensor: Tensor, mask: Tensor, indices: Indices, values: Tensor) -> Any:
    """Decompose the form of `index_put` that ignores the indices and values outside a mask."""
    inside = [
        None if index is None else index.clamp(-size, size - 1)
        for index, size in zip(indices, tensor.shape, strict=False)
    ]
    return index_put(tensor, inside, torch.where(mask, values, 0), accumulate=True)


def sum_by_rows(matrix: Tensor, **options: Any) -> Any:
    """Add up a large matrix, as for a gradient's norm, a row at a time.

    In a sum longer than `PLAIN_SUM`, Inductor keeps the error small with a call for each vector.
    """
    if options or matrix.ndim != 2 or matrix.dtype != torch.float32:
        return NotImplemented
    rows, columns = matrix.shape
    suits = (
        rows * columns > 16 * PLAIN_SUM,
        columns >= 128,
        columns <= PLAIN_SUM,
        matrix.stride(1) == 1,
    )
    return matrix.sum(1).sum() if all(map(surely, suits)) else NotImplemented
