"""Interpolation on a CPU, a dimension at a time, whose gradient gathers as the forward pass does.

torch's decomposition leaves autograd to scatter each corner's gradient, cell by cell. Sampling
by a grid is left to torch's kernels, which beat the decomposition.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treadle.compile.internals.compiler import usual_size
from treadle.compile.internals.decomposing import traced_whole, with_kernel
from treadle.compile.kernels.channels_last import Sizes
from treadle.compile.kernels.fx_helpers import stored, surely

aten = torch.ops.aten

# The free parameter of Keys's cubic kernel, as torch sets it.
KEYS = -0.75
# At some larger factors, torch's rounding picks another neighbour.
EXACT_FACTORS = range(1, 17)


def _linear(distance: Tensor) -> Tensor:
    return 1 - distance


def _cubic(distance: Tensor) -> Tensor:
    near = ((KEYS + 2) * distance - (KEYS + 3)) * distance * distance + 1
    far = ((KEYS * distance - 5 * KEYS) * distance + 8 * KEYS) * distance - 4 * KEYS
    return torch.where(distance <= 1, near, far)


def _gather(cells: Tensor, dim: int, indices: Tensor, weights: Tensor) -> Tensor:
    """Return for each column of the tables a weighted sum of the slices that it names.

    Along a row of the tables, Inductor would vectorise the sum in place of the channels.
    """
    taken = aten._unsafe_index(stored(cells), [None] * dim + [indices])
    return (taken * weights[(..., *[None] * (cells.ndim - dim - 1))]).sum(dim)


class _Resample(torch.autograd.Function):
    """`_gather`, by indices that ascend, and that name no slice in more than `most` columns."""

    @staticmethod
    def forward(
        context: Any, cells: Tensor, dim: int, indices: Tensor, weights: Tensor, most: int
    ) -> Tensor:
        context.save_for_backward(indices, weights)
        context.settings = dim, cells.shape[dim], most
        return _gather(cells, dim, indices, weights)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        (indices, weights), (dim, size, most) = context.saved_tensors, context.settings
        sources, last = torch.arange(size), indices.shape[1] - 1
        columns = torch.searchsorted(indices[-1], sources) + torch.arange(most)[:, None]
        inside = stored(columns.clamp_max(last))
        reads = aten._unsafe_index(indices, [None, inside]) == sources
        shares = (aten._unsafe_index(weights, [None, inside]) * reads).sum(0) * (columns <= last)
        return _gather(gradient, dim, inside, stored(shares)), None, None, None, None


def interpolate(
    kernel: Callable[[Tensor], Tensor],
    taps: int,
    image: Tensor,
    sizes: Sizes | None,
    align_corners: bool,
    factors: Sequence[float] | None,
) -> Any:
    """Resize by a kernel that gives each of `taps` neighbours a weight for its distance."""
    if image.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    cells = image.movedim(1, -1)
    for dim in range(1, image.ndim - 1):
        old, factor = cells.shape[dim], factors[dim - 1] if factors else None
        new = sizes[dim - 1] if sizes else torch.sym_int(old * (factor or 1))
        if surely(old == new):
            if factor not in (None, 1):  # torch's kernels differ on whether this moves anything.
                return NotImplemented
            continue
        places = torch.arange(new, dtype=image.dtype)
        if align_corners:
            gaps, steps = old - 1, torch.sym_max(new - 1, 1)
            centres = places * (gaps / steps)
        else:
            gaps, steps = (1, factor) if factor else (old, new)
            centres = (places + 0.5) * (gaps / steps) - 0.5
        neighbours = centres.floor() + torch.arange(1 - taps // 2, 1 + taps // 2)[:, None]
        weights = stored(kernel((neighbours - centres).abs()))
        indices = stored(neighbours.long().clamp(0, old - 1))
        most = _at_least(taps * steps, gaps) + 1 if gaps else new
        cells = _Resample.apply(cells, dim, indices, weights, most)
    return cells.movedim(-1, 1).clone()


def _at_least(dividend: Any, divisor: Any) -> int:
    """Return a fixed number that is no less than a quotient. A guard holds dynamic sizes to it."""
    usual = dividend if isinstance(dividend, float) else usual_size(dividend)
    bound = math.ceil(usual / usual_size(divisor))
    while dividend > bound * divisor:
        bound += 1
    return bound


class _Stored(torch.autograd.Function):
    """`stored`, with a gradient that costs nothing."""

    @staticmethod
    def forward(context: Any, cells: Tensor) -> Tensor:
        return stored(cells)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


def repeat(image: Tensor, sizes: Sizes | None, factors: Sequence[float] | None) -> Any:
    """Enlarge by a whole factor with the nearest neighbour. The gradient is then a plain sum."""
    olds = image.shape[2:]
    if factors is None:
        assert sizes is not None
        factors = [usual_size(new) // usual_size(old) for new, old in zip(sizes, olds, strict=True)]
        if not all(new == old * each for new, old, each in zip(sizes, olds, factors, strict=True)):
            return NotImplemented
    if not all(isinstance(factor, int | float) and factor in EXACT_FACTORS for factor in factors):
        return NotImplemented
    cells = _Stored.apply(image.movedim(1, -1))
    for dim in range(len(olds), 0, -1):
        cells = cells.unsqueeze(dim + 1)
    cells = cells.expand(-1, *[size for factor in factors for size in (-1, int(factor))], -1)
    for dim in range(1, len(olds) + 1):
        cells = cells.flatten(dim, dim + 1)
    return cells.movedim(-1, 1).clone()


def grid_sample(image: Tensor, grid: Tensor, *settings: Any) -> Any:
    """Leave sampling to torch's kernel, which is quickest on planes."""
    operation = with_kernel(aten.grid_sampler_2d.default)
    return traced_whole(operation, stored(image), stored(grid), *settings)


def grid_sample_backward(gradient: Tensor, image: Tensor, grid: Tensor, *settings: Any) -> Any:
    """Differentiate `grid_sample`."""
    operands = map(stored, (gradient, image, grid))
    return traced_whole(aten.grid_sampler_2d_backward.default, *operands, *settings)


COMPOSITES: dict[Any, Callable[..., Any]] = {
    aten.upsample_nearest1d.vec: repeat,
    aten.upsample_nearest2d.vec: repeat,
    aten.upsample_nearest3d.vec: repeat,
    aten.upsample_linear1d.vec: partial(interpolate, _linear, 2),
    aten.upsample_bilinear2d.vec: partial(interpolate, _linear, 2),
    aten.upsample_trilinear3d.vec: partial(interpolate, _linear, 2),
    aten.upsample_bicubic2d.vec: partial(interpolate, _cubic, 4),
}
