"""Dropout masks from a hash, for compiled steps on a CPU.

torch draws a mask one element at a time from one generator, which can take longer than the rest
of the step. A hash of a fresh key and the element's index is plain integer arithmetic: the
compiler vectorises it and fuses it into its neighbours.
"""

from typing import Any

import torch
from torch import Tensor

from treadle.engine.kernels.graphs import stored

_SPAN = 2**32


def keep_mask(shape: torch.Size, drop: float) -> Tensor:
    """Draw a mask whose elements are each `False` with probability `drop`.

    >>> round(keep_mask(torch.Size([1000, 1000]), 0.3).float().mean().item(), 2)
    0.7
    """
    # Unless the key is stored, Inductor draws it anew for each vector of elements.
    key = stored(torch.randint(-_SPAN // 2, _SPAN // 2, (2,), dtype=torch.int64).to(torch.int32))
    count = 1
    for size in shape:  # `numel` would fix sizes that vary.
        count *= size
    bits = torch.arange(count, dtype=torch.int32).view(shape)
    # Half of the key enters after some mixing. Otherwise every mask would be one fixed pattern,
    # read in another order.
    bits = _fold((bits ^ key[0]) * 0x21F0AAAD) + key[1]
    bits = _fold(bits * 0x735A2D97) * 0x2C1B3C6D
    return bits >= min(round(drop * _SPAN), _SPAN - 1) - _SPAN // 2


def _fold(bits: Tensor) -> Tensor:
    """Carry the high bits, which multiplying mixes well, down to the low ones."""
    return bits ^ ((bits >> 15) & 0x1FFFF)


def native_dropout(inputs: Tensor, drop: float, train: bool | None) -> Any:
    """Stand in for ATen's `native_dropout`: give the output and the mask."""
    if train is False or drop == 0:
        return inputs.clone(), torch.ones_like(inputs, dtype=torch.bool)
    if drop == 1:
        return torch.zeros_like(inputs), torch.zeros_like(inputs, dtype=torch.bool)
    keep = keep_mask(inputs.shape, drop)
    return inputs * (keep.to(inputs.dtype) * (1 / (1 - drop))), keep
