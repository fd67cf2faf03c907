"""Matrix multiplications of extreme shapes, as loops that Inductor fuses on a CPU.

A *thin* one has a dimension of at most `THIN`. A *tall* one applies a small weight to many rows.
The BLAS splits a tall one among threads as it sees fit, so the rows travel from one core's cache to
another's, which takes longer than the arithmetic. In Inductor's loops each thread keeps the rows
that it had in the layer before. They use no fused multiply-add, so only AMD's cores gain.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle.compile.kernels import matmul
from treadle.compile.kernels.fx_helpers import stored, surely

# Up to this size in one dimension, the BLAS spends more on each call than on arithmetic.
THIN = 4
# The floats in a vector, and the rows from which a product is tall.
LANES, LONG = 16, 2**10
# A weight of fewer elements stays in the L1 cache, beside the rows that pass through.
SMALL_WEIGHT = 2**12
# Rows that share each load of the right side, in a product large enough to repay the longer code.
TOGETHER = 4
# The lengths of a stretch of rows over which a weight's gradient is first summed.
STRETCHES = range(256, 31, -1)


def thin_bmm(left: Tensor, right: Tensor, *other: Any, **options: Any) -> Any:
    """Write batched products of thin matrices, as in narrow attention heads, as loops."""
    if other or options or left.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    _, rows, inner = left.shape
    columns = right.shape[2]
    if surely(inner <= THIN):
        left, right = stored(left), stored(right)
        terms = [left[:, :, k, None] * right[:, None, k, :] for k in range(inner)]
        return sum(terms[1:], terms[0]).contiguous()
    if surely(columns <= THIN):
        return _few_rows(right.mT, left.mT).mT.contiguous()
    if surely(rows <= THIN):
        return _few_rows(left, right).contiguous()
    return NotImplemented


def with_bias(mm: Callable[[Tensor, Tensor], Any]) -> Callable[..., Any]:
    """Return a decomposition of `aten.addmm`, given one of `aten.mm`."""

    def addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Any:
        product = NotImplemented if factors else mm(left, right)
        return product if product is NotImplemented else product + bias

    return addmm


def _few_rows(left: Tensor, right: Tensor) -> Tensor:
    """Multiply, reading the large matrix `right` in the order in which it is stored."""
    rows = stored(left).unbind(1)
    # A sum for each row: the sums fuse into one loop, which reads `right` once.
    if surely(right.stride(2) == 1):
        return torch.stack([(row[:, :, None] * right).sum(1) for row in rows], 1)
    return torch.stack([(row[:, None, :] * right.mT).sum(2) for row in rows], 1)


def thin_mm(left: Tensor, right: Tensor) -> Any:
    """Write a thin product, such as that of a layer with few outputs, as loops."""
    product = thin_bmm(left[None], right[None])
    return product if product is NotImplemented else product[0]


def tall_mm(left: Tensor, right: Tensor) -> Any:
    """Decompose a tall `aten.mm`, or the one that is its weight gradient."""
    sizes = rows, inner, columns = (*left.shape, right.shape[1])
    fixed = all(isinstance(size, int) for size in sizes)
    if not (fixed and left.dtype == torch.float32 and matmul.blas_is_slow()):
        return NotImplemented
    least, middle, most = sorted(sizes)
    if least < LANES or least * middle >= SMALL_WEIGHT or most < LONG:
        return NotImplemented
    large = least * middle * most >= matmul.LARGE
    if rows == most and columns % LANES == 0:
        return _loops(stored(left)[None], stored(right)[None], large)[0]
    stretch = next((length for length in STRETCHES if inner % length == 0), None)
    if inner < most or middle % LANES or not stretch:
        return NotImplemented
    narrow, wide = (right, left.T) if rows > columns else (left.T, right)
    narrow, wide = (stored(side).unflatten(0, (-1, stretch)) for side in (narrow, wide))
    total = _loops(narrow.mT, wide, large).sum(0)
    return total.T.contiguous() if rows > columns else total


def _loops(left: Tensor, right: Tensor, large: bool) -> Tensor:
    """Multiply batches of matrices. The sums of neighbouring rows fuse into one loop."""
    together = TOGETHER if large and left.shape[1] % TOGETHER == 0 else 1
    parts = left.unflatten(1, (-1, together)).unbind(2)
    sums = [(part[..., None] * right[:, None]).sum(2) for part in parts]
    return torch.stack(sums, 2).flatten(1, 2) if together > 1 else sums[0]
