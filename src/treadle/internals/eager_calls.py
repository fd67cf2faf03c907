"""The private entry points of torch that make eager updates cheaper, and let them be queued."""

from functools import cache

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.overrides import has_torch_function_unary


def backward(loss: Tensor) -> None:
    """Do what `loss.backward()` does, without the argument checks that a plain scalar passes."""
    if has_torch_function_unary(loss) or loss.ndim or not loss.is_floating_point():
        loss.backward()
    else:
        seeds = (torch.ones_like(loss),)
        _engine_run_backward(
            (loss,), seeds, False, False, (), allow_unreachable=True, accumulate_grad=True
        )


def flatten(tensors: list[Tensor]) -> Tensor:
    """Return all elements in one vector. That of a single tensor may be a view."""
    return torch._C._nn.flatten_dense_tensors(tensors)


def unflatten(vector: Tensor, like: list[Tensor]) -> list[Tensor]:
    """Return views that invert `flatten(like)`."""
    return torch._C._nn.unflatten_dense_tensors(vector, like)


def flag_non_finite(values: Tensor, flag: Tensor) -> None:
    """Set a float32 scalar to 1 if any value is not finite, and else leave it, in one kernel."""
    torch._amp_foreach_non_finite_check_and_unscale_([values], flag, _one(flag.device))


def storage_id(tensor: Tensor) -> int:
    """Return a number that tensors share only if they share their memory."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)
