"""The private entry points of torch that make eager updates cheaper."""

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
