"""Choose the strategy that a trainer's `parallel` stands for."""

from typing import Any

import torch
from torch import nn

from treadle.distributed.ddp import DDPStrategy
from treadle.distributed.dtensor import is_sharded
from treadle.distributed.fsdp import FSDPStrategy
from treadle.distributed.options import FSDP, Options, choose
from treadle.engine.strategy import Strategy
from treadle.errors import SettingError
from treadle.process_group import Group
from treadle.protocols import Task


def make_strategy(
    model: nn.Module, options: Options, group: Group, device: torch.device, task: Task,
    optimizer: Any,
) -> Strategy:  # fmt: skip
    """Put rank 0's model on `device` on every rank, whole or sharded."""
    if any(map(is_sharded, model.parameters())):
        raise SettingError(
            "The model is sharded already. Go on with the trainer that sharded it (see "
            "trainer.configure), or build the model anew and load its weights."
        )
    if group.world_size == 1:
        return Strategy(model.to(device), choose(model, options.recompute, "recompute"))
    if not isinstance(options, FSDP):
        replicated = DDPStrategy(model.to(device), options, group, device)
        replicated.broadcast_weights()
        return replicated
    sharded = FSDPStrategy(model, options, group, device)
    sharded.check(task, optimizer)
    sharded.broadcast_weights()
    sharded.shard()
    return sharded
