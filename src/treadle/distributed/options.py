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

    All ranks start from rank 0's weights and seed, and only rank 0 prints and writes. If you call
    `init_process_group` yourself, those ranks are used. Without NCCL, as on Windows, GPU tensors go
    through gloo. `nn.SyncBatchNorm` acts like `sync_batch_norm`, on any device, and both make the
    step eager. Otherwise each shard has at least two rows, and running statistics are the weighted
    mean of the shards'.

    **Gradients** of up to 25 MiB are all-reduced once, after the backward pass. Larger ones go
    through `DistributedDataParallel`, in buckets of 25 MiB that overlap the backward pass, and at
    which a compiled model is split.

    - There is no overlap with reentrant checkpoints, sparse gradients, synchronized BatchNorm, or
      unused parameters together with a custom `autograd.Function`. float16 parameters are summed in
      float32, after the backward pass. Sparse and complex gradients are all-gathered through the
      host, which is slow.
    - Under accumulation only the last micro-batch communicates, and the sum of the others takes one
      more copy of the gradients.
    - Ranks may use different parameters, and may freeze or unfreeze layers during a fit. A
      parameter that no rank used has no gradient.
    - The host waits for a GPU after each update, and after each micro-batch only for a compiled
      model of one bucket or to check a loss's count.

    **Features** work as in one process, with these exceptions. `Activations`, `probe_step` and
    `summary` see each rank's shard. A task with `finish_evaluation`, `recompute_batch_norm` and
    `layer_outputs` run the whole set on each rank. Frozen features are not reused. Lazy layers are
    refused until they have seen a batch. So is a `forward` that changes parameters according to the
    data, as `Embedding(max_norm=...)` does, since the ranks would drift apart; do that in a
    transform's `after_update`.

    **A rank that fails** prints its error, takes up to 10 s to abort the process group, and raises.
    Ranks that wait inside NCCL or FSDP may be released only when its process exits, or by
    `timeout`.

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

    Weights outside the blocks, or tied across them, stay all-gathered for the whole forward and
    backward pass. Code that reads a block's weights from outside it needs other `blocks`. All ranks
    must use the same weights. With `param_dtype`, floating inputs are cast to it and outputs back,
    and BatchNorm stays in float32; `precision` works with or without it.

    - A built optimizer gets the sharded parameters, and keeps its groups, settings and state. A
      parameter that your code took from the model earlier was replaced, so using it is an error:
      keep its module instead.
    - Scalar parameters and a loss's own are replicated, and their group uses no fused or `foreach`
      kernel.
    - Averages, `KeepBest`, snapshots and `at=` copy only each rank's shards. Clipping or
      accumulation takes another copy of the gradient shards.
    - Each block is compiled, for batches of one shape. The optimizer and evaluation are eager.
    - These are refused: phases, a task's `prepare`, LBFGS, Adafactor, Muon, Rprop, SparseAdam,
      `Activations`, `probe_step`, `summary(data)`, gradient hooks on parameters, layers added after
      sharding, `weight.data = ...`, and a backward pass from your own call of the model.
    - So is a forward pass that changes a weight, which is looked for in passes 1, 2, 4, 8 and so
      on; and `evaluate`, `predict` or `save` in a `main_process_only` callback, so pass
      `weights=False` to `td.WandbLogger`.

    Every host must be able to write to a local run folder, and HSDP's replicas divide the writing.
    Training waits while a rank copies its shards to host memory, and a thread writes them. On CPUs,
    more than 64 MB go straight to the operating system's cache instead. Sharding over 128 MB on
    CPUs sets glibc's `M_MMAP_THRESHOLD` to 256 KB for the rest of the process, so that freed
    buffers are returned, at the cost of page faults.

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
