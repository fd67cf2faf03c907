"""Decompositions that run convolutions on a CPU channels-last, or by a quicker route."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.compile.internals import compiler
from treadle.compile.internals.composites import laid_out_as
from treadle.compile.internals.decomposing import example_of, traced_whole
from treadle.compile.kernels import slow_convolutions
from treadle.compile.kernels.channels_last import Sizes, arranged, like
from treadle.compile.kernels.fx_helpers import stored, surely
from treadle.compile.kernels.matmul_loops import LANES
from treadle.compile.kernels.slow_convolutions import Geometry

aten = torch.ops.aten


def convolution(image: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    """Decompose `aten.convolution`."""
    example = example_of(aten.convolution.default, image, weight, bias, *rest)
    if _is_empty(image, weight):
        return NotImplemented
    geometry = _geometry(weight, *rest)
    result = _convolve(_as_image(image), _as_image(weight), bias, geometry)
    return _as_given(example, stored(result) if _is_head(image, example) else result)


def _convolve(image: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Any:
    result = slow_convolutions.forward(image, weight, bias, geometry, _convolve)
    if result is not None:
        return result
    store = _layout(image, weight, geometry)
    return traced_whole(aten.convolution.default, store(image), store(weight), bias, *geometry)


def convolution_backward(
    gradient: Tensor, image: Tensor, weight: Tensor, bias_sizes: Sizes | None, *rest: Any
) -> Any:
    """Decompose `aten.convolution_backward`."""
    operands = gradient, image, weight
    examples = example_of(aten.convolution_backward.default, *operands, bias_sizes, *rest)
    if _is_empty(image, weight):
        return NotImplemented
    *settings, wanted = rest
    gradient = stored(gradient) if _is_head(image, gradient) else gradient
    gradient, image, kernel = map(_as_image, (gradient, image, weight))
    results = _differentiate(gradient, image, kernel, _geometry(weight, *settings), wanted)
    return tuple(
        _as_given(example, result) if asked else None
        for example, result, asked in zip(examples, results, wanted, strict=True)
    )


def _differentiate(
    gradient: Tensor, image: Tensor, weight: Tensor, geometry: Geometry, wanted: Sequence[bool]
) -> list[Any]:
    found: list[Any] = [None, None, None]
    if wanted[0]:
        reverse = geometry.reverse(image, gradient, weight)
        found[0] = slow_convolutions.forward(gradient, weight, None, reverse, _convolve)
    if wanted[1]:
        found[1] = slow_convolutions.weight_gradient(
            gradient, image, weight, geometry, _differentiate
        )
    if wanted[2] and (found[1] is not None or not wanted[1]):
        found[2] = arranged(gradient).sum(list(range(2, image.ndim))).sum(0)
    left = [asked and each is None for asked, each in zip(wanted, found, strict=True)]
    if not any(left):
        return found
    operands = map(_layout(image, weight, geometry), (gradient, image, weight))
    rest = traced_whole(
        aten.convolution_backward.default, *operands, [gradient.shape[1]], *geometry, left
    )
    return [theirs if ours is None else ours for ours, theirs in zip(found, rest, strict=True)]


def _layout(image: Tensor, weight: Tensor, geometry: Geometry) -> Callable[[Tensor], Tensor]:
    """Return what stores the operands: channels-last, unless the weight outweighs the images.

    Such a weight takes longer to transpose, and oneDNN reorders it more slowly from that layout.
    """
    places = compiler.usual_size(image.shape[0] * math.prod(image.shape[2:]))
    places //= 1 if geometry.transposed else math.prod(geometry.stride)
    wide = geometry.groups == 1 and surely(math.prod(weight.shape[2:]) > 1)
    heavy = wide and places <= 2 * compiler.usual_size(weight.shape[0])
    return Tensor.contiguous if heavy else arranged


def _is_head(image: Tensor, output: Tensor) -> bool:
    """Return whether a layer narrows to too few channels to fill a vector, as before a loss.

    Its output is better stored in planes, as the targets are.
    """
    few = surely(output.shape[1] < LANES) and surely(output.shape[1] < image.shape[1])
    return few and output.is_contiguous()


def _is_empty(*tensors: Tensor) -> bool:
    return any(surely(tensor.numel() == 0) for tensor in tensors)


def _geometry(weight: Tensor, *settings: Any) -> Geometry:
    """Return the settings with a number for each dimension, and a sequence's as for one row."""

    def each(sizes: Sizes, of_row: int) -> list[int]:
        return (
            [of_row, *sizes] if weight.ndim == 3 else [*sizes] * ((weight.ndim - 2) // len(sizes))
        )

    stride, padding, dilation, transposed, extra, groups = settings
    sizes = each(stride, 1), each(padding, 0), each(dilation, 1)
    return Geometry(*sizes, transposed, each(extra, 0), groups)


def _as_image(tensor: Tensor) -> Tensor:
    """Make a sequence an image of one row: only images and volumes can be channels-last."""
    return tensor.unsqueeze(2) if tensor.ndim == 3 else tensor


def _as_given(example: Tensor, result: Tensor) -> Tensor:
    return laid_out_as(example, result.squeeze(2)) if example.ndim == 3 else like(example, result)
