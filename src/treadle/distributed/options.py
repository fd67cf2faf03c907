"""The ways to spread training over processes."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from treadle.errors import SettingError
from treadle.selection import Choices, matching


@dataclass(frozen=True, kw_only=True)
class Options:
    """What `DDP` and `FSDP` have in common."""

    sync_batch_norm: bool = False
    recompute: Choices = ()
    timeout: float = 1800.0

    def __post_init__(self) -> None:
        if not isinstance(self.sync_batch_norm, bool):
            raise SettingError(f"sync_batch_norm={self.sync_batch_norm!r} must be True or False.")
        if type(self.timeout) not in (int, float) or not 0 < self.timeout < math.inf:
            raise SettingError(f"timeout={self.timeout!r} must be a number of seconds above 0.")


@dataclass(frozen=True, kw_only=True)
class DDP(Options):
    """Every process holds the whole model, and works on its share of each batch.

    Args:
        sync_batch_norm: Whether BatchNorm goes by the whole batch, and not by each share.
        recompute: Modules whose activations are worked out again in the backward pass, and not
            kept, chosen as for `Activations`. It serves one process too.
        timeout: Seconds to wait for a process that neither answers nor dies.

    >>> DDP(recompute="blocks.*")
    DDP(sync_batch_norm=False, recompute='blocks.*', timeout=1800.0)
    """


@dataclass(frozen=True, kw_only=True)
class FSDP(Options):
    """Every process holds a slice of each weight, of its gradient and of its optimizer state.

    It takes the arguments of `DDP`, and these.

    Args:
        blocks: The modules that are made whole one at a time, chosen in the same way. By
            default, the members of each outermost `nn.ModuleList` or `nn.Sequential`.
        reshard: `False` keeps each block whole from its forward pass to its backward pass, which
            takes more memory and saves a transfer.
    """

    blocks: Choices | None = None
    reshard: bool = True


ParallelSetting = Literal["auto", "ddp", "fsdp", False] | DDP | FSDP


def options_for(setting: Any) -> Options:
    """Return the options that the trainer's `parallel` stands for."""
    if isinstance(setting, DDP | FSDP):
        return setting
    if setting is False or (isinstance(setting, str) and setting in ("auto", "ddp", "fsdp")):
        return FSDP() if setting == "fsdp" else DDP()
    raise SettingError(
        f"parallel={setting!r:.60} is unknown. Pass 'auto', 'ddp', 'fsdp', td.DDP(...), "
        "td.FSDP(...), or False for a trainer that works alone."
    )


def choose(model: nn.Module, choices: Choices, argument: str) -> list[nn.Module]:
    """Return the outermost submodules that match.

    >>> choose(nn.Sequential(nn.Sequential(nn.ReLU()), nn.Tanh()), ["0.*", nn.Tanh], "recompute")
    [ReLU(), Tanh()]
    """
    named = {name: module for name, module in model.named_modules() if name and is_called(module)}
    found = matching(named, choices, f"that the model calls, as {argument} needs")
    return [found[name] for name in found if not any(name.startswith(f"{o}.") for o in found)]


def is_called(module: nn.Module) -> bool:
    """Tell a module with a `forward` from a mere container."""
    # The class of a TorchScript module raises when asked for it.
    return getattr(type(module), "forward", None) is not nn.Module.forward
