"""Circular padding, and the gradients of reflection and replication, in any layout.

torch mispredicts the layout that its kernel for replication gives a channels-last image.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.compile.kernels.channels_last import Sizes, arranged, like

aten = torch.ops.aten


def fold(reflects: bool, gradient: Tensor, image: Tensor, padding: Sizes) -> Any:
    """Add the gradient of each border to that of the cells which it copies."""
    gradient = F.pad(gradient, [max(-width, 0) for width in padding])
    if image.ndim == len(padding) // 2 + 2:
        gradient = arranged(gradient)
    for dim, widths in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        (first, last), size = (max(width, 0) for width in widths), image.shape[-dim]
        before, gradient, after = gradient.split([first, size, last], -dim)
        for border, width, side in ((before, first, 1), (after, last, -1)):
            if width:
                border = border.flip(-dim) if reflects else border.sum(-dim, keepdim=True)
                margins = [int(reflects), size - border.shape[-dim] - int(reflects)][::side]
                gradient = gradient + F.pad(border, [0, 0] * (dim - 1) + margins)
    return like(image, gradient)


def wrap(image: Tensor, padding: Sizes) -> Any:
    """Pad circularly by concatenation. torch copies into an empty tensor, a border at a time."""
    if not all(isinstance(width, int) and width >= 0 for width in padding):
        return NotImplemented
    for dim, (first, last) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        before = image.narrow(-dim, image.shape[-dim] - first, first)
        image = torch.cat([before, image, image.narrow(-dim, 0, last)], -dim)
    return image


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    getattr(aten, f"{mode}_pad{dims}d_backward").default: partial(fold, mode == "reflection")
    for mode in ("reflection", "replication")
    for dims in (1, 2, 3)
}
