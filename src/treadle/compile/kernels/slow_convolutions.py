"""Other routes for the convolutions of images that oneDNN is slow at.

It fills its vectors with output channels, so a few of them waste most of each. It has no kernel
for the weight gradient of a wide or dilated depthwise convolution, and takes 35 µs to start, so
a pointwise or patch convolution is quicker as a matmul.
Each function returns `None` for a convolution that is best left to it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.compile.kernels import matmul
from treadle.compile.kernels.channels_last import Sizes, arranged, pixels
from treadle.compile.kernels.fx_helpers import stored, surely

# Kernels of up to this many cells are written out in full.
FEW_TAPS = 9
# Up to this many channels leave at least half of a vector empty.
FEW_CHANNELS = 8
# The widest depthwise kernel whose weight gradient oneDNN vectorises.
NARROW = 3
# Multiplications that any BLAS finishes before oneDNN's convolution has started.
BRIEF = 2**21


class Geometry(NamedTuple):
    """The arguments of `aten.convolution` that follow its tensors."""

    stride: Sizes = (1, 1)
    padding: Sizes = (0, 0)
    dilation: Sizes = (1, 1)
    transposed: bool = False
    output_padding: Sizes = (0, 0)
    groups: int = 1

    def spans(self, weight: Tensor) -> list[int]:
        """Return the distances from the kernel's first cell to its last."""
        return [gap * (size - 1) for gap, size in zip(self.dilation, weight.shape[2:], strict=True)]

    def reverse(self, image: Tensor, output: Tensor, weight: Tensor) -> "Geometry":
        """Return the convolution that takes the output's gradient to the image's."""
        sides = image.shape[2:], output.shape[2:], self.stride, self.padding, self.spans(weight)
        unread = [
            0 if self.transposed else size + 2 * padding - (steps - 1) * stride - span - 1
            for size, steps, stride, padding, span in zip(*sides, strict=True)
        ]
        return self._replace(transposed=not self.transposed, output_padding=unread)

    def mirror(self, weight: Tensor) -> "Geometry | None":
        """Return the plain convolution that is this one's transpose, given a flipped kernel."""
        padding = [span - pad for span, pad in zip(self.spans(weight), self.padding, strict=True)]
        if set(self.stride) != {1} or min(padding) < 0:
            return None
        return Geometry(padding=padding, dilation=self.dilation, groups=self.groups)


def forward(
    image: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    convolve: Callable[..., Tensor],
) -> Tensor | None:
    """Return a convolution's result. `convolve` does the convolutions that it is made of."""
    if not _applies(image, weight, geometry):
        return None
    result: Tensor | None
    if _is_one_pixel(image, weight, geometry):
        middle = weight[:, :, geometry.padding[0], geometry.padding[1]]
        result = (image.flatten(1) @ (middle if geometry.transposed else middle.T))[..., None, None]
    elif _is_product(image, weight, geometry) and not geometry.transposed:
        result = _map_patches(image, weight, geometry)
    elif _is_product(image, weight, geometry) and _are_apart(weight, geometry):
        result = _spread_patches(image, weight, geometry)
    elif geometry.transposed:
        result = _untransposed(image, weight, geometry, convolve)
    elif _is_grey(weight, geometry):
        return _grey(image, weight, bias, geometry)
    else:
        result = _side_by_side(image, weight, geometry, convolve)
    return result if result is None or bias is None else result + bias[:, None, None]


def weight_gradient(
    gradient: Tensor,
    image: Tensor,
    weight: Tensor,
    geometry: Geometry,
    differentiate: Callable[..., Any],
) -> Any:
    """Return the gradient of a convolution's weight, given that of its output."""
    if not _applies(image, weight, geometry):
        return None
    outputs, inputs, _, wide = weight.shape
    coarse, fine = (image, gradient) if geometry.transposed else (gradient, image)
    if _is_one_pixel(image, weight, geometry):
        middle = (coarse.flatten(1).T @ fine.flatten(1))[..., None, None]
        return F.pad(middle, _sides(geometry.padding))
    if _is_product(image, weight, geometry):
        patches = _patches(fine, weight, geometry)
        total = pixels(coarse).flatten(0, 2).T @ patches.flatten(3).flatten(0, 2)
        return total.unflatten(1, patches.shape[3:]).movedim(_channel_dim(weight), 1)
    if geometry.transposed:
        return None
    unusual = wide > NARROW or set(geometry.dilation) != {1}
    if _is_grey(weight, geometry) or (_is_depthwise(weight, geometry) and unusual):
        return _summed_windows(gradient, image, weight, geometry)
    mirror = geometry.mirror(weight)
    if mirror and geometry.groups == 1 and wide > 1 and outputs <= FEW_CHANNELS < inputs:
        # With the roles exchanged, the many channels fill the vectors.
        found = differentiate(image, gradient, weight.transpose(0, 1), mirror, [False, True, False])
        return found[1].transpose(0, 1).flip(2, 3)
    return None


def _applies(image: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    settings = (*weight.shape, *geometry.stride, *geometry.padding, *geometry.dilation)
    fixed = all(isinstance(size, int) for size in settings)
    return fixed and image.ndim == 4 and image.dtype in (torch.float32, torch.float64)


def _is_one_pixel(image: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """Return whether only the middle of the kernel meets the image, as in a linear layer."""
    centred = [2 * pad + 1 for pad in geometry.padding] == list(weight.shape[2:])
    plain = geometry.groups == 1 and set(geometry.dilation) == {1}
    ones = (*image.shape[2:], *(extra + 1 for extra in geometry.output_padding))
    return centred and plain and all(surely(size == 1) for size in ones)


def _are_apart(weight: Tensor, geometry: Geometry) -> bool:
    sides = zip(weight.shape[2:], geometry.stride, strict=True)
    return all(size <= step for size, step in sides) and not any(geometry.padding)


def _is_product(image: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """Return whether a copy of the windows is small, and its matmul the quicker route."""
    narrow = math.prod(weight.shape[1:]) <= len(weight) and not _is_grey(weight, geometry)
    plain = {*geometry.dilation, geometry.groups} == {1}
    fixed = all(isinstance(size, int) for size in image.shape)
    if not (plain and fixed and (narrow or _are_apart(weight, geometry))):
        return False
    places = image.numel() // image.shape[1]
    places //= 1 if geometry.transposed else math.prod(geometry.stride)
    ours = image.dtype == torch.float32 and matmul.blas_is_slow()
    return ours or places * weight.numel() <= BRIEF


def _is_grey(weight: Tensor, geometry: Geometry) -> bool:
    plain = {*geometry.stride, *geometry.dilation, geometry.groups, weight.shape[1]} == {1}
    return plain and weight.shape[2] * weight.shape[3] <= FEW_TAPS


def _is_depthwise(weight: Tensor, geometry: Geometry) -> bool:
    return weight.shape[:2] == (geometry.groups, 1)


def _sides(padding: Sizes) -> list[int]:
    return [padding[1], padding[1], padding[0], padding[0]]


def _windows(image: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """Return a view of what each output reads: (batch, y, x, kernel's y, kernel's x, channel)."""
    windows = pixels(F.pad(image, _sides(geometry.padding)))
    for dim, span, stride in zip((1, 2), geometry.spans(weight), geometry.stride, strict=True):
        windows = windows.unfold(dim, span + 1, stride)
    return windows[..., :: geometry.dilation[0], :: geometry.dilation[1]].movedim(3, -1)


def _channel_dim(weight: Tensor) -> int:
    """Return where a patch has its channels: last, unless they are an input's few planes."""
    return -3 if weight.shape[1] <= weight.shape[3] else -1


def _patches(image: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """Store what each output reads: (batch, y, x), and then a window's dimensions."""
    if any(geometry.padding):
        image = F.pad(image, _sides(geometry.padding))
        image = arranged(image) if _channel_dim(weight) == -1 else stored(image)
    for dim, size, step in zip((2, 3), weight.shape[2:], geometry.stride, strict=True):
        image = image.unfold(dim, size, step)
    return stored(image.movedim(1, _channel_dim(weight)))


def _map_patches(image: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """Convolve by applying a linear layer to each window."""
    patches = _patches(image, weight, geometry)
    result = patches.flatten(3).flatten(0, 2) @ weight.movedim(1, _channel_dim(weight)).flatten(1).T
    return result.unflatten(0, patches.shape[:3]).movedim(-1, 1)


def _spread_patches(image: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """Do the transpose of `_map_patches`, for windows that do not overlap."""
    (high, wide), (down, across) = weight.shape[2:], geometry.stride
    cells = pixels(image).flatten(0, 2) @ weight.movedim(1, -1).flatten(1)
    cells = cells.view(len(image), *image.shape[2:], high, wide, -1).transpose(2, 3)
    cells = F.pad(cells, [0, 0, 0, across - wide, 0, 0, 0, down - high]).flatten(3, 4).flatten(1, 2)
    bottom, right = geometry.output_padding
    return F.pad(cells, [0, 0, 0, right + wide - across, 0, bottom + high - down]).movedim(-1, 1)


def _grey(image: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """Convolve a one-channel image as a sum of shifted copies, which fuses with what follows."""
    taps = [tap for row in _windows(image, weight, geometry).unbind(3) for tap in row.unbind(3)]
    terms = [tap * row for tap, row in zip(taps, stored(weight.flatten(1).T), strict=True)]
    return stored(sum(terms[1:], terms[0] if bias is None else terms[0] + bias)).movedim(-1, 1)


def _summed_windows(gradient: Tensor, image: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """Return the gradient of a weight whose filters each read one channel."""
    windows, (high, wide) = _windows(image, weight, geometry), weight.shape[2:]
    # Sums over the same pixels fuse into one loop, in which they share each cell of the gradient.
    if high * wide <= FEW_TAPS:
        parts = [tap for row in windows.split(1, 3) for tap in row.split(1, 4)]
    else:
        parts = list(windows.split(1 if wide <= FEW_TAPS else wide, 4))
    # Each sample has its own sums first, so that the threads can share the samples.
    gradient = pixels(gradient)[:, :, :, None, None]
    sums = [(gradient * part).sum((1, 2)) for part in parts]
    return torch.cat(sums, 2).sum(0).movedim(-1, 0).reshape(weight.shape)


def _side_by_side(
    image: Tensor, weight: Tensor, geometry: Geometry, convolve: Callable[..., Tensor]
) -> Tensor | None:
    """Compute a few channels of neighbouring pixels as many channels of one, by a wider kernel."""
    outputs, inputs, _, wide = weight.shape
    together = 4 if 2 * outputs <= FEW_CHANNELS else 2
    plain = {*geometry.stride, *geometry.dilation, geometry.groups} == {1}
    width = image.shape[3] + 2 * geometry.padding[1] - wide + 1
    suits = plain and wide > 1 and outputs <= FEW_CHANNELS < inputs
    if not (suits and surely(width % together == 0)):
        return None
    shifted = torch.cat([F.pad(weight, [shift, together - 1 - shift]) for shift in range(together)])
    result = convolve(image, shifted, None, geometry._replace(stride=[1, together]))
    return result.movedim(1, -1).unflatten(3, (together, outputs)).flatten(2, 3).movedim(-1, 1)


def _untransposed(
    image: Tensor, weight: Tensor, geometry: Geometry, convolve: Callable[..., Tensor]
) -> Tensor | None:
    """Do a transposed convolution as a plain one, whose channels are the cells of each stride."""
    inputs, outputs, *kernel = weight.shape
    few = geometry.groups == 1 and outputs <= FEW_CHANNELS < inputs
    mirror = geometry.mirror(weight)
    if mirror and all(surely(extra == 0) for extra in geometry.output_padding):
        if not (few or _is_depthwise(weight, geometry)):
            return None
        return convolve(image, (weight.transpose(0, 1) if few else weight).flip(2, 3), None, mirror)
    if not few or set(geometry.dilation) != {1}:
        return None
    (down, across), (top, left) = geometry.stride, geometry.padding
    cells = F.pad(weight, [0, -kernel[1] % across, 0, -kernel[0] % down])
    cells = cells.unflatten(3, (-1, across)).unflatten(2, (-1, down)).flip(2, 4)
    cells = cells.permute(3, 5, 1, 0, 2, 4).flatten(0, 2)
    result = convolve(image, cells, None, Geometry(padding=[size - 1 for size in cells.shape[2:]]))
    result = result.movedim(1, -1).unflatten(3, (down, across * outputs)).transpose(2, 3)
    result = stored(result).unflatten(4, (across, outputs)).flatten(3, 4).flatten(1, 2)
    bottom, right = (
        extra - pad - -size % stride
        for extra, pad, size, stride in zip(
            geometry.output_padding, geometry.padding, kernel, geometry.stride, strict=True
        )
    )
    return F.pad(result.movedim(-1, 1), [-left, right, -top, bottom])
