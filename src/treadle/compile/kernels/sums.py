"""Sums on a CPU: by index in a fixed order, and of large tensors.

Sums by index are the gradients of embeddings, `parameter[index]`, upsampling and padding. Inductor
adds with atomics, in an order that varies from run to run. With few threads, `threading_rules`
keeps each on one. With many, each is written here as a `scatter_add`, which Inductor leaves to
torch's deterministic kernel.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.compile.internals.compiler import unchecked_index, usual_size
from treadle.compile.internals.composites import laid_out_as
from treadle.compile.kernels.fx_helpers import stored, surely
from treadle.internals.ordered_sums import Indices, index_add, put_sums

PLAIN_SUM = 2**12
# The elements of a tensor that is worth summing in parts, and the fewest of a part.
LARGE, SHORTEST_PART = 2**16, 128
# The float32 numbers in a cache line.
LINE = 16
# Up to so many threads, one alone adds by index sooner than all do in torch's kernel.
FEW_THREADS = 4
# The numbers of rows that a column sum may take at a time, the best first.
BLOCKS = (*range(16, 65), *range(15, 7, -1))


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


def narrow_scatter(
    tensor: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: Any
) -> Any:
    """Decompose `aten.scatter_reduce` into narrow rows, as one of a flat tensor.

    torch would give each thread some columns, so that all of them write to every cache line.
    """
    alike = tensor.ndim == index.ndim == source.ndim > 1 and dim % tensor.ndim == 0
    rows = (each.shape[1:] for each in (index, source))
    width = math.prod(tensor.shape[1:])
    if not (alike and isinstance(width, int) and 1 < width < LINE):
        return NotImplemented
    if not (
        all(row == tensor.shape[1:] for row in rows) and surely(index.shape[0] == source.shape[0])
    ):
        return NotImplemented
    columns = torch.arange(width, device=index.device).view(tensor.shape[1:])
    places = (index.long().clamp(-1, tensor.shape[0]) * width + columns).flatten()
    flat = tensor.flatten().scatter_reduce(0, places, source.flatten(), reduce, **options)
    return laid_out_as(tensor, flat.view(tensor.shape))


def embedding_backward(
    gradient: Tensor, indices: Tensor, count: int, padding: int, by_frequency: bool
) -> Any:
    """Decompose `aten.embedding_dense_backward`, whose usual form masks every term and index."""
    if by_frequency or gradient.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    terms = gradient.reshape(math.prod(indices.shape), gradient.shape[-1])
    total = index_add(terms.new_zeros(count, terms.shape[1]), 0, indices.flatten(), terms)
    rows = torch.arange(count, device=total.device)[:, None]
    return total if padding < 0 else torch.where(rows == padding, 0, total)


def sum_columns(
    tensor: Tensor, dims: Sequence[int] | None, keepdim: bool = False, **options: Any
) -> Any:
    """Add up many rows, as for the gradient of a bias or of LayerNorm's weight, a block at a time.

    Inductor would give each thread some columns, and walk down all the rows for each vector of
    them. This way memory is read in order, and each thread reads the rows that it wrote.
    """
    if options or not dims or tensor.dtype != torch.float32 or len(dims) >= tensor.ndim:
        return NotImplemented
    summed, kept = tensor.shape[: len(dims)], tensor.shape[len(dims) :]
    rows, columns = math.prod(summed), math.prod(kept)
    leading = sorted(dim % tensor.ndim for dim in dims) == list(range(len(dims)))
    large = usual_size(rows) >= BLOCKS[0] ** 2 and usual_size(rows * columns) >= LARGE
    if not (leading and large and usual_size(columns) > 1 and _is_by_rows(tensor)):
        return NotImplemented
    matrix = tensor.reshape(rows, *kept)
    if block := next((each for each in BLOCKS if surely(rows % each == 0)), None):
        total = matrix.unflatten(0, (-1, block)).sum(1).sum(0)
    elif isinstance(rows, int):
        most, rest = matrix.split(rows - rows % BLOCKS[0])
        total = most.sum(0) + rest.sum(0)
    elif len(dims) > 1:
        total = tensor.sum(list(range(1, len(dims)))).sum(0)
    elif surely(rows > 0):
        parts = rows // SHORTEST_PART + 2  # A size of one would have a guard.
        places = torch.arange(parts * SHORTEST_PART, device=tensor.device).view(-1, SHORTEST_PART)
        terms = unchecked_index(matrix, places.clamp_max(rows - 1))
        total = torch.where((places < rows)[(..., *[None] * len(kept))], terms, 0).sum(1).sum(0)
    else:
        return NotImplemented
    return total[(None,) * len(dims)] if keepdim else total


def column_moments(
    tensor: Tensor,
    dims: Sequence[int] | None = None,
    *,
    correction: Any = None,
    keepdim: bool = False,
) -> Any:
    """Decompose `aten.var_mean` of many rows, as in `BatchNorm1d`, into two sums of columns."""
    if correction != 0 or (total := sum_columns(tensor, dims, keepdim)) is NotImplemented:
        return NotImplemented
    leading = list(dims or ())
    count = math.prod(tensor.shape[: len(leading)])
    mean = stored(total / count)
    return (tensor - mean).square().sum(leading, keepdim) / count, mean


def _is_by_rows(tensor: Tensor) -> bool:
    gaps = [
        usual_size(gap)
        for size, gap in zip(tensor.shape, tensor.stride(), strict=True)
        if usual_size(size) > 1
    ]
    return gaps == sorted(gaps, reverse=True) and gaps[-1] == 1


def sum_by_rows(tensor: Tensor, **options: Any) -> Any:
    """Add up a large tensor, as for a gradient's norm, a few rows at a time.

    In a sum longer than `PLAIN_SUM`, Inductor keeps the error small with a call for each vector.
    """
    fixed = all(isinstance(size, int) for size in tensor.shape)
    if options or tensor.dtype != torch.float32 or not fixed or tensor.numel() <= LARGE:
        return NotImplemented
    width = math.prod(tensor.shape[1:])
    counts = (count for count in range(PLAIN_SUM // width, 0, -1) if len(tensor) % count == 0)
    together = next(counts, 0)
    if together * width < SHORTEST_PART or not _is_by_rows(tensor):
        return NotImplemented
    return tensor.unflatten(0, (-1, together)).sum(list(range(1, tensor.ndim + 1))).sum()
