"""Decompositions that keep one-channel and 1-D convolutions in channels-last memory on a CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.compile.internals import compiler
from treadle.compile.kernels.fx_helpers import stored, surely

aten = torch.ops.aten
Sizes = Sequence[int]

# Kernels of up to this many cells are written out in full.
FEW_TAPS = 9


def layout_from(*sources: Tensor) -> torch.memory_format:
    """Return the layout of an image that torch computes from these."""
    last = any(compiler.suggest_layout(source) == torch.channels_last for source in sources)
    return torch.channels_last if last else torch.contiguous_format


def _taps(image: Tensor, weight: Tensor, stride: Sizes, padding: Sizes, dilation: Sizes) -> Any:
    """Return the shifted copies of a grey image that a small kernel's weights each multiply."""
    if image.ndim != 4 or image.dtype not in (torch.float32, torch.float64):
        return None
    high, wide = weight.shape[2:]
    if not surely(image.shape[1] == 1) or high * wide > FEW_TAPS or {*stride, *dilation} != {1}:
        return None
    sides = [padding[-1], padding[-1], padding[0], padding[0]]
    padded = stored(aten.constant_pad_nd(image[:, 0], sides))
    height, width = padded.shape[1] - high + 1, padded.shape[2] - wide + 1
    return [
        padded[:, y : y + height, x : x + width, None] for y in range(high) for x in range(wide)
    ]


def grey_convolution(
    image: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    *_: Any,
) -> Any:
    """Convolve a one-channel image into channels-last memory, as the layers after it want.

    oneDNN cannot tell the layouts of such an image apart, and answers in the slow one.
    """
    taps = None if transposed else _taps(image, weight, stride, padding, dilation)
    if taps is None:
        return NotImplemented
    terms = [tap * row for tap, row in zip(taps, stored(weight.flatten(1).T), strict=True)]
    total = sum(terms[1:], terms[0] if bias is None else terms[0] + bias)
    return stored(total).permute(0, 3, 1, 2).contiguous(memory_format=layout_from(image, weight))


def grey_convolution_backward(
    gradient: Tensor,
    image: Tensor,
    weight: Tensor,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> Any:
    """Differentiate `grey_convolution` where it is the first layer, with no gradient to pass on."""
    taps = None if transposed or wanted[0] else _taps(image, weight, stride, padding, dilation)
    if taps is None:
        return NotImplemented
    gradient = gradient.permute(0, 2, 3, 1)
    # Each sample has its own sums first, so that the threads can share the samples.
    sums = torch.stack([(gradient * tap).sum((1, 2)) for tap in taps], 1).sum(0)
    bias = gradient.sum((1, 2)).sum(0) if wanted[2] else None
    return None, sums.T.reshape(weight.shape).contiguous() if wanted[1] else None, bias


def _as_rows(stride: Sizes, padding: Sizes, dilation: Sizes, transposed: bool, extra: Sizes) -> Any:
    """Return the geometry that does to an image of one row what this one does to a sequence."""
    return [1, *stride], [0, *padding], [1, *dilation], transposed, [0, *extra]


def _row_kernel(weight: Tensor) -> Tensor:
    """Make a weight channels-last, so that torch knows the layout: one row alone does not tell."""
    return stored(weight.mT).unsqueeze(1).permute(0, 3, 1, 2)


def convolution(inputs: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    """Convolve a sequence as an image of one row: only images can be channels-last."""
    if inputs.ndim != 3:
        return grey_convolution(inputs, weight, bias, *rest)
    *geometry, groups = rest
    rows = inputs.unsqueeze(2), _row_kernel(weight)
    return aten.convolution(*rows, bias, *_as_rows(*geometry), groups).squeeze(2).contiguous()


def convolution_backward(gradient: Tensor, inputs: Tensor, weight: Tensor, *rest: Any) -> Any:
    """Differentiate `convolution`."""
    if inputs.ndim != 3:
        return grey_convolution_backward(gradient, inputs, weight, *rest)
    bias_sizes, *geometry, groups, wanted = rest
    rows = gradient.unsqueeze(2), inputs.unsqueeze(2), _row_kernel(weight)
    *found, of_bias = aten.convolution_backward(
        *rows, bias_sizes, *_as_rows(*geometry), groups, wanted
    )
    return *(None if each is None else each.squeeze(2).contiguous() for each in found), of_bias
