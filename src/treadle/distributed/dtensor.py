"""Handle FSDP's `DTensor`s, whose first axis is sharded over the ranks, like plain tensors."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle.copies import identity
from treadle.nested import map_leaves


def is_sharded(value: Any) -> bool:
    """Return whether `value` is a `DTensor`, without the second that importing that class takes."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Tensor:
    """Return the part of `tensor` that this rank holds."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Any) -> Tensor:
    """Return all of `tensor`. If it is sharded, all ranks call this together."""
    if not is_sharded(tensor):
        return tensor
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()


def first_shard(model: nn.Module) -> Tensor | None:
    """Return a sharded parameter, which shows how to shard others; `None` for a plain model."""
    return next(filter(is_sharded, model.parameters()), None)


def shard(tensor: Tensor, like: Any) -> Tensor:
    """Return `tensor` sharded over the ranks of `like`. Only this rank's rows are read."""
    from torch.distributed.tensor import DTensor

    mesh = like.device_mesh
    rows = math.ceil(len(tensor) / mesh.size(mesh.ndim - 1))
    start = rows * mesh.get_local_rank(mesh.ndim - 1)
    own = tensor.detach()[start : start + rows].clone(memory_format=torch.contiguous_format)
    stride = torch.empty(tensor.shape, device="meta").stride()
    return DTensor.from_local(own, mesh, like.placements, shape=tensor.shape, stride=stride)


def sharded_like(value: Any, target: Any) -> Any:
    """Return `value` sharded if it is a whole tensor for a sharded `target`; else as it is."""
    fits = is_sharded(target) and getattr(value, "shape", None) == target.shape
    return shard(value, target) if fits and not is_sharded(value) else value


def gathered(state: Any, keep: bool) -> Any:
    """Make each sharded tensor whole on the host, one at a time. All ranks call it together.

    Without `keep`, this rank only sends its shards, and gets empty tensors.
    """
    made: dict[object, Tensor] = {}

    def gather(tensor: Tensor) -> Tensor:
        if not is_sharded(tensor):
            return tensor
        full = whole(tensor)
        # Tied weights, and the training weights that are also the evaluation ones, are kept once.
        view = identity(local(tensor.detach())), tensor.shape
        return made.setdefault(view, full.cpu()) if keep else torch.empty(0, device="cpu")

    return map_leaves(gather, state)


def sharded_norm(tensors: Sequence[Any]) -> Tensor:
    """Return the 2-norm of all elements of sharded tensors, the same on every rank."""
    norms = [torch.linalg.vector_norm(tensor.to_local()) for tensor in tensors]
    squares = torch.stack(norms).double().square().sum()
    mesh = tensors[0].device_mesh
    dist.all_reduce(squares, group=mesh.get_group(mesh.ndim - 1))
    return squares.sqrt().to(norms[0].dtype)
