"""Other ways to write a few operations, from which Inductor makes faster CPU code.

Each gives the same values as the operation that it replaces, apart from rounding.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten
Sizes = Sequence[int]

# Up to this size in one dimension, the BLAS spends more on each call than on arithmetic.
THIN = 4
FEW_TAPS = 9


def hoist_scalars(graph: fx.Graph) -> None:
    """Work each scalar out once. Inlined, Adam's `beta ** step` runs for every weight."""
    for node in list(graph.nodes):
        if _rank(node) == 0 and torch.Tag.pointwise in getattr(node.target, "tags", ()):
            users = [user for user in node.users if _rank(user)]
            if users:
                with graph.inserting_after(node):
                    stored = graph.call_function(aten.as_strided.default, (node, (), ()))
                stored.meta["val"] = node.meta["val"]
                for user in users:
                    user.replace_input_with(node, stored)


def _rank(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    return value.ndim if isinstance(value, Tensor) else None


def _surely(condition: Any) -> bool:
    """Tell whether something holds of a size, whatever values a varying size takes."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def _stored(tensor: Tensor) -> Tensor:
    """Have a contiguous copy written to memory, as Inductor does for any strided view."""
    copy = tensor.clone(memory_format=torch.contiguous_format)
    return copy.as_strided(copy.shape, copy.stride())


def thin_bmm(left: Tensor, right: Tensor, *other: Any, **options: Any) -> Any:
    """Write batched products of thin matrices, as in narrow attention heads, as loops."""
    if other or options or left.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    _, rows, inner = left.shape
    columns = right.shape[2]
    if _surely(inner <= THIN):
        left, right = _stored(left), _stored(right)
        terms = [left[:, :, k, None] * right[:, None, k, :] for k in range(inner)]
        return sum(terms[1:], terms[0]).contiguous()
    if _surely(columns <= THIN):
        return _few_rows(right.mT, left.mT).mT.contiguous()
    if _surely(rows <= THIN):
        return _few_rows(left, right).contiguous()
    return NotImplemented


def _few_rows(left: Tensor, right: Tensor) -> Tensor:
    """Multiply, reading the large matrix `right` in the order in which it is stored."""
    rows = _stored(left).unbind(1)
    # A sum for each row: the sums fuse into one loop, which reads `right` once.
    if _surely(right.stride(2) == 1):
        return torch.stack([(row[:, :, None] * right).sum(1) for row in rows], 1)
    return torch.stack([(row[:, None, :] * right.mT).sum(2) for row in rows], 1)


def _taps(image: Tensor, weight: Tensor, stride: Sizes, padding: Sizes, dilation: Sizes) -> Any:
    """Give the shifted copies of a grey image that a small kernel's weights each multiply."""
    if image.ndim != 4 or image.dtype not in (torch.float32, torch.float64):
        return None
    high, wide = weight.shape[2:]
    if not _surely(image.shape[1] == 1) or high * wide > FEW_TAPS or {*stride, *dilation} != {1}:
        return None
    sides = [padding[-1], padding[-1], padding[0], padding[0]]
    padded = _stored(aten.constant_pad_nd(image[:, 0], sides))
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

    The library cannot tell the layouts of such an image apart, and answers in the slow one.
    """
    taps = None if transposed else _taps(image, weight, stride, padding, dilation)
    if taps is None:
        return NotImplemented
    terms = [tap * row for tap, row in zip(taps, _stored(weight.flatten(1).T), strict=True)]
    total = sum(terms[1:], terms[0] if bias is None else terms[0] + bias)
    return _stored(total).permute(0, 3, 1, 2).contiguous()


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


def tiled_pool_backward(
    gradient: Tensor,
    inputs: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    indices: Tensor,
) -> Any:
    """Differentiate max pooling whose windows tile the input with a comparison, not a scatter."""
    if inputs.ndim != 4 or list(stride or kernel) != list(kernel):
        return NotImplemented
    if any(padding) or set(dilation) != {1}:
        return NotImplemented
    high, wide = kernel[0], kernel[-1]
    batch, channels, height, width = inputs.shape
    rows, columns = gradient.shape[2:]
    if not (_surely(rows * high == height) and _surely(columns * wide == width)):
        return NotImplemented

    def spread(pooled: Tensor) -> Tensor:
        stored = _stored(pooled.permute(0, 2, 3, 1))[:, :, None, :, None]
        tiles = stored.expand(batch, rows, high, columns, wide, channels)
        return tiles.reshape(batch, height, width, channels)

    place = torch.arange(height * width, dtype=torch.int32).view(height, width, 1)
    result = torch.where(spread(indices.int()) == place, spread(gradient), 0).permute(0, 3, 1, 2)
    last = _surely(inputs.stride(1) == 1)
    return result.contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.bmm.default: thin_bmm,
    aten.convolution.default: grey_convolution,
    aten.convolution_backward.default: grey_convolution_backward,
    aten.max_pool2d_with_indices_backward.default: tiled_pool_backward,
}

OPTIONS = {
    # Welford's one-pass variance is slower on a CPU than two passes, and no more accurate.
    "cpp.use_two_step_variance_threshold": 2**62,
    # Without AVX-512, a part of a vector is loaded through a copy; plain code is quicker.
    "cpp.enable_loop_tail_vec": torch.backends.cpu.get_cpu_capability() == "AVX512",
}
