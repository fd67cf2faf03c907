"""Hold frozen parameters in a snapshot or the best weights, without duplicating their memory.

They cannot be left out: one may be unfrozen, loaded or written to later, and a version counter
would only show that its best value is lost. So they get copy-on-write copies.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.copies import host_copy
from treadle.internals.copy_on_write import is_dense_on_cpu, is_unwritten, lazy_copy


def copy_frozen(model: nn.Module, previous: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return a host copy of each frozen parameter, by its key in the state dict.

    Where there can be no lazy copy, as on a GPU, the `previous` copy is reused if it is equal.
    """
    frozen = {name: p for name, p in _parameters(model).items() if not p.requires_grad}
    names = {parameter: name for name, parameter in frozen.items()}  # Tied ones are copied once.
    copies = {p: _copy(p.detach(), previous.get(name)) for p, name in names.items()}
    return {name: copies[parameter] for name, parameter in frozen.items()}


def unwritten(model: nn.Module, copies: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the model's parameters that still share their memory with their `copies`."""
    live = {name: parameter.detach() for name, parameter in _parameters(model).items()}
    return {k: t for k, t in live.items() if k in copies and is_unwritten(copies[k], t)}


def _parameters(model: nn.Module) -> dict[str, Tensor]:
    entries = model.state_dict(keep_vars=True).items()
    return {k: p for k, p in entries if isinstance(p, nn.Parameter) and not nn.parameter.is_lazy(p)}


def _copy(tensor: Tensor, previous: Tensor | None) -> Tensor:
    if (lazy := lazy_copy(tensor)) is not None:
        return lazy
    on_host = tensor.cpu()
    if previous is not None and _same_bits(on_host, previous):
        return previous
    return host_copy(tensor) if tensor.is_cpu else on_host


def _same_bits(first: Tensor, second: Tensor) -> bool:
    alike = first.dtype == second.dtype and first.shape == second.shape and first.numel() > 1
    if not (alike and is_dense_on_cpu(first) and is_dense_on_cpu(second)):
        return False
    return torch.equal(
        *(t.resolve_conj().contiguous().view(-1).view(torch.uint8) for t in (first, second))
    )
