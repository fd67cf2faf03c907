"""Max pooling whose windows tile the image, as comparisons that fuse with their neighbours."""

import itertools
from typing import Any

import torch
from torch import Tensor

from treadle.compile.kernels.convolutions import FEW_TAPS, Sizes, layout_from
from treadle.compile.kernels.fx_helpers import stored, surely


def _tiles(image: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> bool:
    """Return whether a pooling's few-celled windows cover the image exactly once."""
    return (
        image.ndim == 4
        and list(stride or kernel) == list(kernel)
        and kernel[0] * kernel[-1] <= FEW_TAPS
        and not any(padding)
        and set(dilation) == {1}
        and surely(image.shape[2] % kernel[0] == 0)
        and surely(image.shape[3] % kernel[-1] == 0)
    )


def _places(image: Tensor) -> Tensor:
    """Number the pixels as max pooling's indices do, in a type that vectorises."""
    height, width = image.shape[2:]
    return torch.arange(height * width, dtype=torch.int32).view(1, height, width, 1)


def _like(image: Tensor, channels_last: Tensor) -> Tensor:
    """Return a result in the layout that torch promises for `image`. That alone moves no data."""
    return channels_last.permute(0, 3, 1, 2).contiguous(memory_format=layout_from(image))


def _beats(value: Tensor, best: Tensor) -> Tensor:
    return (value > best) | (value != value)  # `isnan` does not vectorise.


def tiled_pool(
    image: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Any:
    """Max-pool by comparing the cells of each window, all channels at once."""
    if not _tiles(image, kernel, stride, padding, dilation):
        return NotImplemented
    high, wide = kernel[0], kernel[-1]
    pixels, width = image.permute(0, 2, 3, 1), image.shape[3]
    best = pixels[:, ::high, ::wide]
    offset = torch.zeros_like(best, dtype=torch.int32)
    # Inductor would store some of these steps, or a comparison that two of them shared, in a
    # layout of its own choice. Stored in ours they fuse, and only the last reaches memory.
    for y, x in list(itertools.product(range(high), range(wide)))[1:]:
        value = pixels[:, y::high, x::wide]
        offset = stored(torch.where(_beats(value, best), y * width + x, offset))
        best = stored(torch.where(_beats(value, best), value, best))
    indices = offset + _places(image)[:, ::high, ::wide]
    return _like(image, best), _like(image, indices).long()


def tiled_pool_backward(
    gradient: Tensor,
    image: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    indices: Tensor,
) -> Any:
    """Differentiate `tiled_pool` with a comparison, in place of a scatter."""
    if not _tiles(image, kernel, stride, padding, dilation):
        return NotImplemented
    batch, channels, rows, columns = gradient.shape
    high, wide = kernel[0], kernel[-1]

    def spread(pooled: Tensor) -> Tensor:
        tiles = pooled[:, :, None, :, None].expand(batch, rows, high, columns, wide, channels)
        return tiles.reshape(batch, *image.shape[2:], channels)

    chosen = spread(indices.permute(0, 2, 3, 1).int()) == _places(image)
    return _like(image, torch.where(chosen, spread(stored(gradient.permute(0, 2, 3, 1))), 0))
