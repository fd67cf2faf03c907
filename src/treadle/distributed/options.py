"""`DDP` and `FSDP`: the options for training on many ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from treadle.errors import SettingError
from treadle.selection import Choices, matching


@dataclass(frozen=True, kw_only=True)
class Options:
    """What `DDP` and `FSDP` have in common."""

    sync_batch_norm: bool = False
    recompute: Choices = ()
    timeout: float = 1800.0
    init: Callable[[nn.Module], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.sync_batch_norm, bool):
            raise SettingError(f"sync_batch_norm={self.sync_batch_norm!r} must be True or False.")
        if type(self.timeout) not in (int, float) or not 0 < self.timeout < math.inf:
            raise SettingError(f"timeout={self.timeout!r} must be a number of seconds above 0.")
        if self.init is not None and not callable(self.init):
            raise SettingError(f"init={self.init!r:.60} must be a function of a module.")


@dataclass(frozen=True, kw_only=True)
class DDP(Options):
    """Distributed data parallelism: every rank holds the whole model, and a shard of each batch.

    Args:
        sync_batch_norm: Whether BatchNorm takes its statistics over all ranks' samples.
        recompute: The modules to train with activation checkpointing, chosen by name, pattern or
            class as for `Activations`. It applies to a single process too.
        timeout: Seconds to wait for a rank that neither answers nor dies.
        init: For a model that was built on the meta device: a function that initialises one
            module, as for `model.apply`. It runs after the modules' own `reset_parameters`, and
            applies to a single process too.

    >>> DDP(recompute="blocks.*")
    DDP(sync_batch_norm=False, recompute='blocks.*', timeout=1800.0, init=None)
    """


@dataclass(frozen=True, kw_only=True)
class FSDP(Options):
    """Fully sharded data parallelism: each rank holds part of the weights and optimizer state.

    Build a large model under `torch.device("meta")`, so that no rank ever holds all of it. A single
    process trains as usual, and uses only `recompute` and `init`.

    Args:
        sync_batch_norm, recompute, timeout, init: As for `DDP`.
        blocks: The modules that are all-gathered one at a time, chosen like `recompute`. By
            default, the members of each outermost `nn.ModuleList` or `nn.Sequential`.
        reshard: `False` keeps each block all-gathered until its backward pass, and whole gradients
            until an update's last micro-batch. That takes more memory and less communication.
        shard_size: For HSDP: shard within each group of this many consecutive ranks, such as those
            of one host, and replicate across the groups. By default, shard over all ranks.
        param_dtype: `torch.bfloat16` all-gathers the weights and runs the model in that type. The
            shards, the optimizer and the loss keep the model's own.
        reduce_dtype: The type in which gradients are reduced. By default it is their own or, with
            `param_dtype`, float32.

    >>> import torch, treadle as td
    >>> with torch.device("meta"):
    ...     model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    >>> parallel = FSDP(shard_size=8, param_dtype=torch.bfloat16)
    >>> td.Trainer(model, nn.MSELoss(), parallel=parallel).model[0].weight.is_meta
    False
    """

    blocks: Choices | None = None
    reshard: bool = True
    shard_size: int | None = None
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        size = self.shard_size
        if size is not None and (type(size) is not int or size < 2):
            raise SettingError(f"shard_size={size!r} must be a whole number of ranks, 2 or more.")
        for name in ("param_dtype", "reduce_dtype"):
            if (dtype := getattr(self, name)) not in (None, torch.bfloat16, torch.float32):
                raise SettingError(
                    f"{name}={dtype!r} must be torch.bfloat16 or torch.float32. For float16, which "
                    "needs loss scaling, pass precision='fp16' to the trainer instead."
                )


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
    """Return whether a module has a `forward`, unlike a mere container."""
    # The class of a TorchScript module raises when asked for it.
    return getattr(type(module), "forward", None) is not nn.Module.forward
