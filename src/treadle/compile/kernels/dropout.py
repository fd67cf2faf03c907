"""Dropout and Bernoulli masks from a hash, for compiled steps on a CPU.

torch draws a mask one element at a time from one generator, which can take longer than the rest
of the step. A hash of a fresh key and the element's index is plain integer arithmetic: the
compiler vectorises it and fuses it into its neighbours. Verification gives eager mode these masks.

This covers any Bernoulli draw with one probability. Each 64-bit key comes from torch's generator,
so the masks follow the seed and survive a resume. All other draws are torch's own.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from treadle.internals.replacing import Replacing

aten = torch.ops.aten
_WORD, _LEVELS = 2**32 - 1, 2**31 - 1


def keep_mask(
    shape: Sequence[int], keep: float, arrange: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """Draw a mask whose elements are each `True` with probability `keep`.

    With `arrange`, a function that makes a view, return that view of the same mask.

    >>> round(keep_mask((1000, 1000), 0.7).float().mean().item(), 2)
    0.7
    """
    key = torch.randint(_WORD + 1, (2,), device="cpu")
    count = 1
    for size in shape:  # `numel` would fix sizes that vary.
        count *= size
    bits = torch.arange(count, device="cpu").view(shape)
    bits = bits if arrange is None else arrange(bits)
    # Each product is of 32 bits by 31, so it fits in int64: signed overflow is undefined in C++.
    # Half of the key enters late. Otherwise every mask would be one pattern, in another order.
    bits = ((bits ^ key[0]) & _WORD) * 0x21F0AAAD
    bits = ((bits ^ (bits >> 29) ^ key[1]) & _WORD) * 0x735A2D97
    bits = ((bits ^ (bits >> 31)) & _LEVELS).int()
    return bits <= round(keep * (_LEVELS + 1)) - 1


def native_dropout(inputs: Tensor, drop: float, train: bool | None) -> Any:
    """Decompose `aten.native_dropout`: return the output and the mask."""
    if not inputs.is_cpu:
        return NotImplemented
    if train is False or drop == 0:
        return inputs.clone(), torch.ones_like(inputs, dtype=torch.bool)
    if drop == 1:
        return torch.zeros_like(inputs), torch.zeros_like(inputs, dtype=torch.bool)
    keep = keep_mask(inputs.shape, 1 - drop)
    return inputs * (keep.to(inputs.dtype) * (1 / (1 - drop))), keep


def bernoulli(like: Tensor, keep: float = 0.5, *, generator: Any = None) -> Any:
    """Decompose `aten.bernoulli` with one probability."""
    if generator is not None or not like.is_cpu or not 0 <= keep <= 1:
        return NotImplemented
    return aten.copy.default(like, keep_mask(like.shape, keep))  # A new tensor, laid out alike.


def _bernoulli_in_place(mask: Tensor, *arguments: Any, **options: Any) -> Any:
    drawn = bernoulli(mask, *arguments, **options)
    return drawn if drawn is NotImplemented else mask.copy_(drawn)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.native_dropout.default: native_dropout,
    aten.bernoulli.p: bernoulli,
}


def hashed_masks() -> AbstractContextManager[Any]:
    """Return a context in which this thread's eager code draws the masks of a compiled step."""
    return Replacing({**DECOMPOSITIONS, aten.bernoulli_.float: _bernoulli_in_place})
