"""Tensors of which each process holds a slice, beside ordinary ones."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.nested import map_leaves


def is_sharded(value: Any) -> bool:
    """Return whether `value` is a `DTensor`, without the second that importing that class takes."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Tensor:
    """Return the memory of `tensor` that this process holds."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def sharded_like(value: Any, model: Any) -> Any:
    """Return this process's slice of a whole tensor if `model` is sharded, and else `value`."""
    if not is_sharded(model) or is_sharded(value) or getattr(value, "shape", None) != model.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, model.device_mesh, model.placements, src_data_rank=None)


def joined(state: Any, keep: bool) -> Any:
    """Make each sharded tensor whole on the host, one at a time. All processes must call it.

    Without `keep`, this process only helps, and gets empty tensors.
    """
    made: dict[object, Tensor] = {}

    def join(tensor: Any) -> Tensor:
        if not is_sharded(tensor):
            return tensor
        whole = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
        # Tied weights, and the model's beside those that it serves, are kept once.
        place = tensor.to_local().data_ptr(), tensor.shape
        return made.setdefault(place, whole.cpu()) if keep else torch.empty(0, device="cpu")

    return map_leaves(join, state)


def sharded_norm(tensors: Sequence[Any]) -> Tensor:
    """Return the 2-norm of all elements of sharded tensors, the same in every process."""
    norms = [torch.linalg.vector_norm(tensor.to_local()) for tensor in tensors]
    squares = torch.stack(norms).double().square().sum()
    dist.all_reduce(squares, group=tensors[0].device_mesh.get_group())
    return squares.sqrt().to(norms[0].dtype)
