"""Products of many rows with a small weight, and their gradients, as loops for a CPU.

A library shares such a product among threads as it sees fit, so the rows travel from one core's
cache to another's, which takes longer than the arithmetic. In Inductor's loops each thread keeps
the rows that it had in the layer before. They multiply and add apart, which only AMD's cores do at
full speed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle.compile.kernels import products
from treadle.compile.kernels.graphs import stored
from treadle.compile.kernels.rewrites import with_bias

# A weight of fewer elements stays in the first cache, beside the rows that pass through.
SMALL_WEIGHT = 2**12
# Rows that share each load of the right side, in a product large enough to repay the longer code.
TOGETHER = 4
# The lengths of a stretch of rows over which a weight's gradient is first summed.
STRETCHES = range(256, 31, -1)


def slender_mm(left: Tensor, right: Tensor) -> Any:
    """Stand in for ATen's `mm`."""
    sizes = rows, inner, columns = (*left.shape, right.shape[1])
    fixed = all(isinstance(size, int) for size in sizes)
    if not (fixed and left.dtype == torch.float32 and products.blas_is_slow()):
        return NotImplemented
    least, middle, most = sorted(sizes)
    if least < products.LANES or least * middle >= SMALL_WEIGHT or most < products.LONG:
        return NotImplemented
    large = least * middle * most >= products.LARGE
    if rows == most and columns % products.LANES == 0:
        return _loops(stored(left)[None], stored(right)[None], large)[0]
    stretch = next((length for length in STRETCHES if inner % length == 0), None)
    if inner < most or middle % products.LANES or not stretch:
        return NotImplemented
    narrow, wide = (right, left.T) if rows > columns else (left.T, right)
    narrow, wide = (stored(side).unflatten(0, (-1, stretch)) for side in (narrow, wide))
    total = _loops(narrow.mT, wide, large).sum(0)
    return total.T.contiguous() if rows > columns else total


slender_addmm = with_bias(slender_mm)


def _loops(left: Tensor, right: Tensor, large: bool) -> Tensor:
    """Multiply batches of matrices. The sums of neighbouring rows fuse into one loop."""
    together = TOGETHER if large and left.shape[1] % TOGETHER == 0 else 1
    parts = left.unflatten(1, (-1, together)).unbind(2)
    sums = [(part[..., None] * right[:, None]).sum(2) for part in parts]
    return torch.stack(sums, 2).flatten(1, 2) if together > 1 else sums[0]


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.mm.default: slender_mm,
    torch.ops.aten.addmm.default: slender_addmm,
}
