"""Other ways to write a few operations, from which Inductor makes faster CPU code.

Each gives the same values as the operation that it replaces, apart from rounding.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from treadle.engine.graphs import stored, surely
from treadle.internals import compiler

aten = torch.ops.aten
Sizes = Sequence[int]

# Up to this size in one dimension, the BLAS spends more on each call than on arithmetic.
THIN = 4
# Kernels of up to this many cells are written out in full.
FEW_TAPS = 9


def keep_whole(graph: fx.Graph) -> None:
    """Leave to torch's own kernels the operations that were not decomposed."""
    for node in graph.nodes:
        if node.target in KEPT_WHOLE:
            compiler.keep_eager(node)


def share_scalars(graph: fx.Graph) -> None:
    """Work out once each scalar, such as `1 - beta`, that the update of every parameter uses."""
    first: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        pure = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if pure and _rank(node) == 0 and not node.is_impure() and not _is_result(node):
            twin = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if twin is not node:
                node.replace_all_uses_with(twin)
                graph.erase_node(node)


def _is_result(node: fx.Node) -> bool:
    """Two results must not become one tensor."""
    return any(torch.Tag.pointwise not in getattr(user.target, "tags", ()) for user in node.users)


def hoist_invariants(graph: fx.Graph) -> None:
    """Work out once what Inductor would inline, and so repeat for every element that it meets.

    That is each scalar, such as Adam's `beta ** step`, and the inverse deviation of each
    normalisation.
    """
    for node in list(graph.nodes):
        if torch.Tag.pointwise not in getattr(node.target, "tags", ()):
            continue
        mapped = [user for user in node.users if _rank(node) == 1 and _is_column(user)]
        if mapped or _rank(node) == 0 or node.target is aten.rsqrt.default:
            value = node.meta["val"]
            users = mapped or [user for user in node.users if _rank(user)]
            if users and all(isinstance(size, int) for size in value.shape):
                layout = (node, tuple(value.shape), value.stride())
                with graph.inserting_after(node):
                    kept = graph.call_function(aten.as_strided.default, layout)
                kept.meta["val"] = value
                for user in users:
                    user.replace_input_with(node, kept)


def _is_column(node: fx.Node) -> bool:
    """Tell whether this is how `vmap` spreads a scalar for each member over a tensor."""
    if node.target not in (aten.view.default, aten.reshape.default):
        return False
    return all(surely(size == 1) for size in node.meta["val"].shape[1:])


def _rank(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    return value.ndim if isinstance(value, Tensor) else None


def _layout(*sources: Tensor) -> torch.memory_format:
    """Give the layout of an image that torch works out from these."""
    last = any(compiler.suggest_layout(source) == torch.channels_last for source in sources)
    return torch.channels_last if last else torch.contiguous_format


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


def _few_rows(left: Tensor, right: Tensor) -> Tensor:
    """Multiply, reading the large matrix `right` in the order in which it is stored."""
    rows = stored(left).unbind(1)
    # A sum for each row: the sums fuse into one loop, which reads `right` once.
    if surely(right.stride(2) == 1):
        return torch.stack([(row[:, :, None] * right).sum(1) for row in rows], 1)
    return torch.stack([(row[:, None, :] * right.mT).sum(2) for row in rows], 1)


def _taps(image: Tensor, weight: Tensor, stride: Sizes, padding: Sizes, dilation: Sizes) -> Any:
    """Give the shifted copies of a grey image that a small kernel's weights each multiply."""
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

    The library cannot tell the layouts of such an image apart, and answers in the slow one.
    """
    taps = None if transposed else _taps(image, weight, stride, padding, dilation)
    if taps is None:
        return NotImplemented
    terms = [tap * row for tap, row in zip(taps, stored(weight.flatten(1).T), strict=True)]
    total = sum(terms[1:], terms[0] if bias is None else terms[0] + bias)
    return stored(total).permute(0, 3, 1, 2).contiguous(memory_format=_layout(image, weight))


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


def _tiles(image: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> bool:
    """Tell whether a pooling's few-celled windows cover the image exactly once."""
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
    """Give a result the layout that torch promises for `image`. That alone moves no data."""
    return channels_last.permute(0, 3, 1, 2).contiguous(memory_format=_layout(image))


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
    pixels, places = image.permute(0, 2, 3, 1), _places(image)
    cells = [
        (pixels[:, y::high, x::wide], places[:, y::high, x::wide])
        for y in range(high)
        for x in range(wide)
    ]
    best, where = cells[0]
    for value, place in cells[1:]:
        better = (value > best) | value.isnan()
        best, where = torch.where(better, value, best), torch.where(better, place, where)
    return _like(image, stored(best)), _like(image, stored(where.expand_as(best))).long()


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

    def spread(pooled: Tensor) -> Tensor:
        cells = stored(pooled.permute(0, 2, 3, 1))[:, :, None, :, None]
        tiles = cells.expand(batch, rows, kernel[0], columns, kernel[-1], channels)
        return tiles.reshape(batch, *image.shape[2:], channels)

    return _like(image, torch.where(spread(indices.int()) == _places(image), spread(gradient), 0))


# Inductor's form of these adds from several threads at once, in an order that varies.
KEPT_WHOLE = (aten.embedding_dense_backward.default,)
DECOMPOSITIONS: dict[Any, Callable[..., Any] | None] = {
    **dict.fromkeys(KEPT_WHOLE),
    aten.bmm.default: thin_bmm,
    aten.convolution.default: grey_convolution,
    aten.convolution_backward.default: grey_convolution_backward,
    aten.max_pool2d_with_indices.default: tiled_pool,
    aten.max_pool2d_with_indices_backward.default: tiled_pool_backward,
}


OPTIONS = {
    # Welford's one-pass variance is slower on a CPU than two passes, and no more accurate.
    "cpp.use_two_step_variance_threshold": 2**62,
    # Without AVX-512, a part of a vector is loaded through a copy; plain code is quicker.
    "cpp.enable_loop_tail_vec": torch.backends.cpu.get_cpu_capability() == "AVX512",
}
