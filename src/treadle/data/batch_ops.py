"""Index, concatenate and detach nested batches and model outputs along their samples."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from treadle.data.counting import ZippedCount
from treadle.nested import leaves, named_items, sequence_like, with_items

_CONSTANTS = (type(None), bool, int, float, str)


class BatchAxisError(Exception):
    """Part of a batch or output has no identifiable batch dimension. The message says which."""


def size_in_bytes(value: Any) -> int:
    """Return the memory that the tensors in `value` take."""
    return sum(tensor.numel() * tensor.element_size() for tensor in leaves(value))


def detached(value: Any) -> Any:
    """Detach the tensors in `value`, replacing objects of unknown types with `None`."""
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, tuple | list):
        return sequence_like(value, [detached(item) for item in value])
    if (named := named_items(value)) is not None:
        return with_items(value, {key: detached(item) for key, item in named.items()})
    return value if isinstance(value, _CONSTANTS) else None


def differentiable(tensor: Tensor) -> Tensor:
    """Return a detached leaf tensor that requires grad if its dtype allows."""
    return tensor.detach().requires_grad_(tensor.is_floating_point() or tensor.is_complex())


def take(value: Any, rows: Sequence[int], count: int, outermost: bool = True) -> Any:
    """Return copies of the samples at `rows`, out of the `count` in `value`. Scalars are kept.

    For a `ZippedCount`, the rows are its units.

    >>> take((torch.eye(3), ["a", "b", "c"], torch.tensor(0.5)), [2], 3)
    (tensor([[0., 0., 1.]]), ['c'], tensor(0.5000))
    """
    if isinstance(count, ZippedCount):
        return _take_units(value, rows, count)
    if isinstance(value, Tensor) and value.numel() == 1 and count not in value.shape:
        return value.clone()
    if isinstance(value, Tensor) and count in value.shape and value.layout == torch.strided:
        index = torch.tensor(rows, device=value.device)
        return value.index_select(value.shape.index(count), index)
    if isinstance(value, np.ndarray) and value.shape[:1] == (count,):
        return value[list(rows)]
    if isinstance(value, tuple | list) and not isinstance(value, PackedSequence):
        if lists_samples(value, count, outermost):
            return type(value)(value[row] for row in rows)
        return sequence_like(value, [take(item, rows, count, False) for item in value])
    # A dataclass may have attributes beside its fields.
    plain = isinstance(value, Mapping) or not hasattr(value, "__dict__")
    if plain and (named := named_items(value)) is not None:
        return with_items(value, {k: take(item, rows, count, False) for k, item in named.items()})
    if isinstance(value, _CONSTANTS):
        return value
    if hasattr(value, "from_data_list"):  # PyTorch Geometric's batch of graphs.
        return type(value).from_data_list(value.index_select(list(rows)))
    if not isinstance(value, Tensor) and getattr(value, "__dict__", None):
        clone = copy.copy(value)
        vars(clone).update(take(vars(value), rows, count, False))
        return clone
    raise BatchAxisError(f"a {type(value).__name__} does not hold {count} samples")


def _take_units(value: Any, units: Sequence[int], count: ZippedCount) -> Any:
    items = value.values() if isinstance(value, dict) else value
    parts = [
        take(item, [unit * size + at for unit in units for at in range(size)], samples)
        for item, size, samples in zip(items, count.proportions, count.counts, strict=True)
    ]
    if isinstance(value, dict):
        return dict(zip(value, parts, strict=True))
    return sequence_like(value, parts)


def join(parts: Sequence[Any], counts: Sequence[int], outermost: bool = True) -> Any:
    """Concatenate the outputs of batches of `counts` samples, or raise `BatchAxisError`.

    >>> join([(torch.zeros(1, 2), 7), (torch.ones(2, 2), 7)], [1, 2])[0].shape
    torch.Size([3, 2])
    """
    first = parts[0]
    if any(type(part) is not type(first) for part in parts):
        raise BatchAxisError("the batches have outputs of different types")
    if isinstance(first, Tensor):
        return _join_tensors(parts, counts)
    if isinstance(first, tuple | list) and all(
        lists_samples(*pair, outermost) for pair in zip(parts, counts, strict=True)
    ):
        return type(first)(item for part in parts for item in part)
    if isinstance(first, _CONSTANTS) and all(part == first for part in parts):
        return first
    return map_fields(lambda column: join(column, counts, False), parts)


def map_fields(function: Callable[[Sequence[Any]], Any], parts: Sequence[Any]) -> Any:
    """Call `function` on each field's values across `parts`, and return a container like them."""
    first = parts[0]
    if isinstance(first, tuple | list):
        if all(len(part) == len(first) for part in parts):
            return sequence_like(first, [function(column) for column in zip(*parts, strict=True)])
    elif (named := named_items(first)) is not None:
        every = [named_items(part) or {} for part in parts]
        if all(each.keys() == named.keys() for each in every):
            return with_items(first, {k: function([each[k] for each in every]) for k in named})
    raise BatchAxisError(f"the batches' {type(first).__name__}s differ")


def _join_tensors(parts: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
    for axis in range(min(part.ndim for part in parts)):
        others = {part.shape[:axis] + part.shape[axis + 1 :] for part in parts}
        if len(others) == 1 and [part.shape[axis] for part in parts] == list(counts):
            return torch.cat(list(parts), axis)
    if all(part.equal(parts[0]) for part in parts):  # Such as a learnt temperature.
        return parts[0]
    shapes = [tuple(part.shape) for part in parts]
    raise BatchAxisError(f"batches of {list(counts)!s:.60} samples have the shapes {shapes!s:.120}")


def lists_samples(items: Sequence[Any], count: int, outermost: bool) -> bool:
    """Return whether a sequence has an item for each sample, and not for each input or output."""
    if len(items) != count or hasattr(items, "_fields") or (outermost and type(items) is tuple):
        return False
    tensors = leaves(items)
    return not tensors or any(tensor.shape[:1] != (count,) for tensor in tensors)
