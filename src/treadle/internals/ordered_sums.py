"""Sum by index in a fixed order, where torch's CPU threads would add with atomics."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treadle.internals.interception import nodes_of

Indices = Sequence[Tensor | None]
# From this many float32 elements on, torch's own `index_put` adds with atomics too.
_TORCH_GRAIN = 2**15
_IndexBackward: Any = torch._C._functions.IndexBackward0  # type: ignore[attr-defined]


class EagerOrder:
    """Fixes the order of the sums in the eager gradient of `tensor[index]`.

    Under activation checkpointing it keeps torch's order.
    Searching a graph takes a tenth of a small update, so it stops if the first has no such node.
    """

    def __init__(self) -> None:
        self._indexes: bool | None = None

    def impose(self, loss: Tensor) -> None:
        """Hook the graph behind `loss`, before its backward pass."""
        if self._indexes is not False and loss.is_cpu and torch.get_num_threads() > 1:
            found = [node for node in nodes_of(loss) if type(node) is _IndexBackward]
            self._indexes = self._indexes or bool(found)
            for node in filter(_needs_order, found):
                shape, indices = node._saved_self_sym_sizes, node._saved_indices
                node.register_hook(partial(_sum_again, shape, indices))


def _needs_order(node: Any) -> bool:
    """Under activation checkpointing, to read a node's indices would run the model."""
    (result,) = node._input_metadata
    atomic = result.dtype == torch.float32 and math.prod(result.shape) >= _TORCH_GRAIN
    return atomic and not any(saved.unpack_hook for saved in node._raw_saved_indices)


def _sum_again(shape: Sequence[int], indices: Indices, _: Any, incoming: Sequence[Any]) -> Any:
    if (values := incoming[0]) is None:
        return None
    total = put_sums(values.new_zeros(shape), indices, values, lambda _, total: total)
    return None if total is NotImplemented else (total,)


def index_add(tensor: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Any:
    """Decompose `aten.index_add`, whose usual form counts a negative index from the end."""
    if not (tensor.ndim and source.ndim):
        return NotImplemented
    # Where the index repeats by a stride of 0, torch sorts the rows and shares them among threads.
    places = along(index, dim, source.shape)
    return tensor.scatter_add(dim, places, source if alpha == 1 else source * alpha)


def along(index: Tensor, dim: int, shape: Sequence[int]) -> Tensor:
    """Repeat the indices of one dimension over the others, as `gather` and `scatter` take them."""
    sizes = [-1 if axis == dim % len(shape) else 1 for axis in range(len(shape))]
    return index.long().reshape(sizes).expand(shape)


def put_sums(tensor: Tensor, indices: Indices, values: Tensor, lay_out: Callable[..., Any]) -> Any:
    """Return an accumulating `index_put`, in the layout that `lay_out(tensor, sums)` gives it."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if not tensor.ndim or any(is_mask(index) for _, index in given):
        return NotImplemented
    if len(given) == 1:
        dim, index = given[0]
        before, size, after = tensor.shape[:dim], tensor.shape[dim], tensor.shape[dim + 1 :]
        rows = values.expand(*before, *index.shape, *after)
        rows = rows.reshape(*before, math.prod(index.shape), *after).to(tensor.dtype)
        return index_add(tensor, dim, torch.where(index < 0, index + size, index), rows)
    numbers = torch.arange(math.prod(tensor.shape), device=tensor.device).view(tensor.shape)
    places = torch.ops.aten.index(numbers, indices)
    values = values.expand(places.shape).flatten().to(tensor.dtype)
    total = tensor.flatten().scatter_add(0, places.flatten(), values).view(tensor.shape)
    return lay_out(tensor, total)


def is_mask(index: Tensor) -> bool:
    """Return whether an index selects by truth values, not by positions."""
    return index.dtype in (torch.bool, torch.uint8)
