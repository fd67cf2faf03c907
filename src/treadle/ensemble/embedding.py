"""Mend embeddings under `vmap`, which joins the members' tables into one.

There `padding_idx` would hold for the first member alone, and an index out of range would read the
next member's table.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class OwnTables(TorchFunctionMode):
    """A context in which each member's embedding keeps to its own table.

    Attributes:
        needed: Whether any embedding has been looked up in it.
    """

    needed = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not F.embedding:
            return func(*args, **(kwargs or {}))
        self.needed = True
        return _embedding(*args, **(kwargs or {}))


def _embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, *rest: Any, **options: Any
) -> Tensor:
    inside = input.clamp(0, len(weight) - 1)
    found = F.embedding(inside, weight, None, *rest, **options)
    if padding_idx is not None:
        found = torch.where(inside[..., None] == padding_idx % len(weight), found.detach(), found)
    # A NaN stops the update. The member then makes it by itself, and meets torch's own error.
    return torch.where((inside == input)[..., None], found, math.nan)
