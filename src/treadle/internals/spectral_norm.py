"""Fit the singular vectors of torch's two kinds of spectral normalization to other weights."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

POWER_ITERATIONS = 50
Lookup = Callable[[Tensor], Tensor | None]


@torch.no_grad()
def singular_vectors(model: nn.Module, value_of: Lookup) -> dict[Tensor, Tensor]:
    """Return what the `u` and `v` buffers must hold if each weight is replaced by `value_of` it.

    Eval mode runs no power iteration, so with the old vectors the layer would amplify its input.
    A weight for which `value_of` returns `None` stays, and so do its vectors.
    """
    found: dict[Tensor, Tensor] = {}
    for matrix, own_u, own_v in _normalized(model, value_of):
        matrix = matrix.to(own_v.device, torch.promote_types(matrix.dtype, torch.float32))
        v = own_v.to(matrix.dtype)
        with torch.autocast(matrix.device.type, enabled=False):
            for _ in range(POWER_ITERATIONS):
                u = F.normalize(matrix @ v, dim=0)
                v = F.normalize(matrix.H @ u, dim=0)
        found |= {own_u: u.to(own_u), own_v: v.to(own_v)}
    return found


def _normalized(model: nn.Module, value_of: Lookup) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield each normalized weight's new value as a matrix, with the layer's `u` and `v`."""
    module: Any
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                own, u, v = (getattr(module, f"{hook.name}_{end}") for end in ("orig", "u", "v"))
                if (weight := value_of(own)) is not None:
                    yield hook.reshape_weight_to_matrix(weight), u, v
        if isinstance(module, ParametrizationList):
            steps: list[Any] = list(module)
            for at, step in enumerate(steps):
                if isinstance(step, _SpectralNorm) and hasattr(step, "_u"):  # A vector has none.
                    inputs: Any = [value_of(own) for own in module.parameters(recurse=False)]
                    if all(each is not None for each in inputs):
                        for earlier in steps[:at]:
                            inputs = [earlier(*inputs)]
                        yield step._reshape_weight_to_matrix(*inputs), step._u, step._v
