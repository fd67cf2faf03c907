"""Max pooling, and `max` over a dimension, as comparisons that fuse with their neighbours."""

import itertools
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from treadle.compile.internals import compiler
from treadle.compile.internals.decomposing import traced_whole
from treadle.compile.kernels.channels_last import Sizes, arranged, like, pixels
from treadle.compile.kernels.fx_helpers import stored, surely
from treadle.compile.kernels.slow_convolutions import FEW_TAPS

aten = torch.ops.aten


def _each(dims: int, kernel: Sizes, stride: Sizes, *others: Sizes) -> list[list[int]]:
    """Return a pooling's settings with a number for each dimension."""
    return [[*sizes] * (dims // len(sizes)) for sizes in (kernel, stride or kernel, *others)]


def _places(image: Tensor) -> Tensor:
    """Number the pixels as max pooling's indices do, in a type that vectorises."""
    sizes = image.shape[2:]
    return torch.arange(math.prod(sizes), dtype=torch.int32).view(1, *sizes, 1)


def _fed(image: Tensor) -> Tensor:
    """Store an operand of torch's kernel. For channels-last volumes it misplaces ties of -inf."""
    return arranged(image) if image.ndim == 4 else image.contiguous()


def _beats(value: Tensor, best: Tensor) -> Tensor:
    return (value > best) | (value != value)  # `isnan` does not vectorise.


def _tiles(kernel: Sizes, settings: list[list[int]], ceil_mode: bool) -> bool:
    """Return whether a pooling's windows have few cells, and lie side by side."""
    stride, padding, dilation = settings
    plain = not (any(padding) or ceil_mode) and set(dilation) == {1}
    return plain and kernel == stride and math.prod(kernel) <= FEW_TAPS


def max_pool(
    dims: int,
    image: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Any:
    """Return each window's maximum and its index."""
    if image.ndim != dims + 2:
        return NotImplemented
    kernel, *settings = _each(dims, kernel, stride, padding, dilation)
    if not _tiles(kernel, settings, ceil_mode):
        operation = aten.max_pool2d_with_indices if dims == 2 else aten.max_pool3d_with_indices
        found = traced_whole(operation.default, _fed(image), kernel, *settings, ceil_mode)
        return tuple(like(image, each) for each in found)
    sizes = image.shape[2:]

    def at(cells: Tensor, cell: Sizes) -> Tensor:
        ranges = zip(cell, sizes, kernel, strict=True)
        return cells[:, *[slice(start, size // step * step, step) for start, size, step in ranges]]

    first, *others = itertools.product(*map(range, kernel))
    best = at(image.movedim(1, -1), first)
    offset = torch.zeros_like(best, dtype=torch.int32)
    # Inductor would store some of these steps, or a comparison that two of them shared, in a
    # layout of its own choice. Stored in ours they fuse, and only the last reaches memory.
    for cell in others:
        value = at(image.movedim(1, -1), cell)
        distance = sum(step * math.prod(sizes[dim + 1 :]) for dim, step in enumerate(cell))
        offset = stored(torch.where(_beats(value, best), distance, offset))
        best = stored(torch.where(_beats(value, best), value, best))
    indices = offset + at(_places(image), first)
    return like(image, best.movedim(-1, 1)), like(image, indices.movedim(-1, 1)).long()


def max_pool_backward(
    dims: int,
    gradient: Tensor,
    image: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    indices: Tensor,
) -> Any:
    """Differentiate `max_pool`: for tiles with a comparison, in place of a scatter."""
    if image.ndim != dims + 2:
        return NotImplemented
    kernel, *settings = _each(dims, kernel, stride, padding, dilation)
    if not _tiles(kernel, settings, ceil_mode):
        name = f"max_pool{dims}d_with_indices_backward"
        operands = _fed(gradient), _fed(image), kernel, *settings, ceil_mode
        return like(image, traced_whole(getattr(aten, name).default, *operands, _fed(indices)))

    def spread(pooled: Tensor) -> Tensor:
        """Return the value of each pixel's window, or of the last window if it is in none."""
        for dim, (size, step) in enumerate(zip(image.shape[2:], kernel, strict=True), 1):
            if surely(size % step == 0):
                shape = [*pooled.shape[: dim + 1], step, *pooled.shape[dim + 1 :]]
                pooled = pooled.unsqueeze(dim + 1).expand(shape).flatten(dim, dim + 1)
            else:
                windows = (torch.arange(size) // step).clamp_max(pooled.shape[dim] - 1)
                pooled = aten._unsafe_index(pooled, [None] * dim + [windows])
        return pooled

    chosen = spread(indices.movedim(1, -1).int()) == _places(image)
    return like(image, torch.where(chosen, spread(pixels(gradient)), 0).movedim(-1, 1))


def selection_backward(
    gradient: Tensor, dim: int, indices: Tensor, sizes: Sizes, keepdim: bool
) -> Any:
    """Differentiate `max(dim)` and its kin with a comparison, in place of a scatter into zeros."""
    if not sizes or not surely(sizes[dim] < 2**31):
        return NotImplemented
    if not keepdim:
        gradient, indices = gradient.unsqueeze(dim), indices.unsqueeze(dim)
    if not surely(indices.shape[dim] == 1):  # It serves `topk` and `sort` too.
        return NotImplemented
    places = torch.arange(sizes[dim], dtype=torch.int32, device=indices.device)
    places = places.view(-1, *[1] * (len(sizes) - 1 - dim % len(sizes)))
    return torch.where(places == stored(indices.int()), stored(gradient), 0)


DECOMPOSITIONS = {
    aten.max_pool2d_with_indices.default: partial(max_pool, 2),
    aten.max_pool3d_with_indices.default: partial(max_pool, 3),
    aten.max_pool2d_with_indices_backward.default: partial(max_pool_backward, 2),
    aten.max_pool3d_with_indices_backward.default: partial(max_pool_backward, 3),
}


def keep_torchs_kernels(graph: fx.Graph) -> None:
    """Have Inductor call torch for the poolings that the decompositions have left whole."""
    for node in graph.nodes:
        if node.target in DECOMPOSITIONS:
            compiler.keep_eager(node)
