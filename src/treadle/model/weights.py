"""List a model's tensors, and check cheaply whether their values have been replaced."""

import torch
from torch import Tensor, nn

SAMPLE_SIZE = 64


def floating_type(model: nn.Module) -> torch.dtype:
    """Return the dtype of the model's first floating parameter."""
    floating = (p.dtype for p in model.parameters() if p.is_floating_point())
    return next(floating, torch.get_default_dtype())


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers by name."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def samples_of(model: nn.Module, recurse: bool = True) -> dict[str, Tensor]:
    """Copy a few elements of each parameter: enough to tell that it was replaced."""
    return {
        name: parameter.detach().flatten()[:: 1 + parameter.numel() // SAMPLE_SIZE].clone()
        for name, parameter in model.named_parameters(recurse=recurse)
        if not nn.parameter.is_lazy(parameter) and type(parameter.data) is Tensor
        if parameter.layout == torch.strided
    }


def same_samples(before: dict[str, Tensor], now: dict[str, Tensor]) -> bool:
    """Return whether each of the earlier samples is still there."""
    return all(name in now and now[name].equal(old.to(now[name])) for name, old in before.items())
