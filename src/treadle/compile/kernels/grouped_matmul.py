"""The grouped matmuls of a mixture of experts from transformers, where the BLAS is slow.

That library multiplies each expert's rows inside an operator of its own, where no pass sees them.
Here oneDNN takes a group's rows up to a multiple of `BUCKET`, so that it meets few shapes, and the
BLAS takes the rest.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from treadle.compile.internals.compiler import onednn_linear
from treadle.compile.internals.composites import laid_out_as
from treadle.compile.kernels import matmul
from treadle.compile.kernels.fx_helpers import stored

# Multiplications in a group from which oneDNN repays its start, and a second call for the rest.
LARGE = 2**23


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Return those of the operators that transformers has registered by now."""
    ours = {"grouped_mm_fallback": _forward, "grouped_mm_fallback_backward": _backward}
    known = [name for name in ours if hasattr(torch.ops.transformers, name)]
    found: dict[Any, Any] = {
        getattr(torch.ops.transformers, name).default: ours[name] for name in known
    }
    return found if matmul.blas_is_slow() else {}


def _forward(rows: Tensor, weights: Tensor, ends: Tensor) -> Any:
    if not rows.dtype == weights.dtype == torch.float32 or not rows.is_cpu:
        return NotImplemented
    return _products(rows, weights, ends)


def _backward(rows: Tensor, weights: Tensor, ends: Tensor, gradient: Tensor) -> Any:
    if (of_rows := _forward(gradient, weights.mT, ends)) is NotImplemented:
        return NotImplemented
    if weights.is_contiguous():
        of_weights = _sums(stored(rows.T), gradient, ends)
    else:
        of_weights = _sums(stored(gradient.T), rows, ends).mT
    return laid_out_as(rows, of_rows), laid_out_as(weights, of_weights)


@torch.library.custom_op("treadle::grouped_products", mutates_args=())
def _products(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply each group of rows by its weight. Rows after the last group give zeros."""
    result, end = rows.new_empty(len(rows), weights.shape[2]), 0
    for weight, (start, split, end) in zip(weights, _groups(ends, weights), strict=True):
        if split > start:
            result[start:split] = _product(rows[start:split], weight)
        torch.mm(rows[split:end], weight, out=result[split:end])
    result[end:] = 0
    return result


@torch.library.custom_op("treadle::grouped_sums", mutates_args=())
def _sums(columns: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    """Multiply each group of columns by the same group of rows."""
    result = rows.new_empty(len(ends), len(columns), rows.shape[1])
    for total, (start, split, end) in zip(result, _groups(ends, result), strict=True):
        rest = columns[:, split:end], rows[split:end]
        if split > start:
            torch.addmm(_product(columns[:, start:split], rows[start:split]), *rest, out=total)
        else:
            torch.mm(*rest, out=total)
    return result


_products.register_fake(lambda rows, weights, _: rows.new_empty(rows.shape[0], weights.shape[2]))
_sums.register_fake(
    lambda columns, rows, ends: rows.new_empty(ends.shape[0], columns.shape[0], rows.shape[1])
)


def _groups(ends: Tensor, weights: Tensor) -> Iterator[tuple[int, int, int]]:
    """Yield where each group starts, where oneDNN's part of it ends, and where it ends."""
    size = weights.shape[1] * weights.shape[2]
    for start, end in pairwise([0, *ends.tolist()]):
        most = (end - start) // matmul.BUCKET * matmul.BUCKET
        yield start, start + most if most * size >= LARGE else start, end


def _product(left: Tensor, right: Tensor) -> Tensor:
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    return onednn_linear()(left.contiguous(), weight, None, "none", [], "")
