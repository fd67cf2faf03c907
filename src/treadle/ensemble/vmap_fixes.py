"""Fix the layers that go wrong under `vmap`.

It joins the members' embedding tables into one. There `padding_idx` would hold for the first member
alone, and an index out of range would read the next member's table. And on CUDA, choosing cuDNN's
BatchNorm asks about a layout in memory, which a mapped tensor cannot tell.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class VmapFixes(TorchFunctionMode):
    """A context in which those layers work for each member.

    Attributes:
        needed: Whether any of them has been called in it.
    """

    needed = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.embedding or (func is F.batch_norm and args[0].is_cuda):
            self.needed = True
            func = _embedding if func is F.embedding else _batch_norm
        return func(*args, **(kwargs or {}))


def _batch_norm(
    input: Tensor, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    statistics = running_mean, running_var
    return torch.native_batch_norm(input, weight, bias, *statistics, training, momentum, eps)[0]


def _embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, *rest: Any, **options: Any
) -> Tensor:
    inside = input.clamp(0, len(weight) - 1)
    found = F.embedding(inside, weight, None, *rest, **options)
    if padding_idx is not None:
        found = torch.where(inside[..., None] == padding_idx % len(weight), found.detach(), found)
    # A NaN stops the update. The member then makes it by itself, and meets torch's own error.
    return torch.where((inside == input)[..., None], found, math.nan)
