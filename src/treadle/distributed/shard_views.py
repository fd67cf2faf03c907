"""Make a write to part of a sharded tensor, as in `weight[0].zero_()`, reach its shards.

To index across shards, `DTensor` all-gathers a copy, and a write to that would be lost. So such a
view remembers how it was taken. A write to it is made on the whole tensor, of which each rank then
keeps its rows. Like the indexing itself, that takes all ranks.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.weak import WeakIdKeyDictionary

from treadle.distributed.dtensor import local, whole
from treadle.distributed.mesh import MESHES
from treadle.internals.sharding import is_view, shares_shard
from treadle.nested import leaves, map_leaves

_VIEWS = (
    "__getitem__", "select", "narrow", "chunk", "split", "tensor_split", "unbind", "diagonal",
    "view", "flatten", "unflatten", "reshape",
)  # fmt: skip
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_ASSIGNMENTS = ("__setitem__", *(f"__i{name}__" for name in _OPERATORS))
Take = Callable[[Tensor], Any]
# For each `ShardView`, the sharded tensor, and the function that takes the view of all of it.
_ORIGINS = WeakIdKeyDictionary()


class ShardView(DTensor):
    """An all-gathered copy that stands for a view. torch only ever sees it as a `DTensor`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        views = leaves([args, kwargs], cls)
        first = kwargs.get("out", args[0] if args else kwargs.get("tensor"))
        in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        for view in views:
            view.__class__ = DTensor
        try:
            if not any(first is view for view in views):
                return func(*args, **kwargs)
            source, take = _ORIGINS[first]
            if in_place or name in _ASSIGNMENTS or "out" in kwargs:
                return _write(first, source, take, func, args, kwargs)
            result = func(*args, **kwargs)
            aliases = any(shares_shard(each, first) for each in leaves(result, DTensor))
            if result is not first and (aliases or (name in _VIEWS and _are_views(result))):
                _link(result, source, lambda t: func(take(t), *args[1:], **kwargs))
            return result
        finally:
            for view in views:
                view.__class__ = cls


@torch.no_grad()
def _write(target: Any, source: Tensor, take: Take, func: Any, args: Any, kwargs: Any) -> Any:
    full = whole(source)
    args, kwargs = map_leaves(lambda t: take(full) if t is target else whole(t), (args, kwargs))
    func(*args, **kwargs)
    _fill(source, full)
    if target is not source:
        _fill(target, take(full))
    return target


def _fill(tensor: Any, full: Tensor) -> None:
    own = distribute_tensor(full, tensor.device_mesh, tensor.placements, src_data_rank=None)
    local(tensor).copy_(local(own))


def _link(result: Any, source: Tensor, take: Take) -> None:
    for at, view in enumerate(leaves(result, DTensor)):
        if not shares_shard(view, source):
            _ORIGINS[view] = source, lambda full, at=at: leaves(take(full))[at]
            view.__class__ = ShardView


def _are_views(result: Any) -> bool:
    """Indexing by a tensor, for one, makes a copy in any case."""
    return all(map(is_view, leaves(result)))


def _is_ours(tensor: Any) -> bool:
    """Return whether a tensor is sharded over a mesh of treadle's."""
    ours = [mesh for meshes in MESHES.values() for mesh in meshes.values()]
    sharded = type(tensor) is DTensor and tensor.placements[-1].is_shard()
    return sharded and tensor.device_mesh in ours


def _viewing(method: Any) -> Any:
    @wraps(method)
    def view(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(tensor, *args, **kwargs)
        if _is_ours(tensor) and _are_views(result):
            _link(result, tensor, lambda full: method(full, *args, **kwargs))
        return result

    return view


def _assign(tensor: Any, index: Any, value: Any) -> None:
    if not _is_ours(tensor) or (tensor.requires_grad and torch.is_grad_enabled()):
        Tensor.__setitem__(tensor, index, value)
    else:
        _write(tensor, tensor, lambda full: full, Tensor.__setitem__, (tensor, index, value), {})


def install() -> None:
    """Give `DTensor` these methods. They leave tensors on other meshes as they are."""
    for name in _VIEWS:
        setattr(DTensor, name, _viewing(getattr(Tensor, name)))
    DTensor.__setitem__ = _assign  # type: ignore[method-assign]
