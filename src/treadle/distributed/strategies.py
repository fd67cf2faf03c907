"""Build the strategy that a trainer's `parallel` asks for, and place the model."""

from typing import Any

import torch
from torch import Tensor, nn

from treadle.distributed import meta_init
from treadle.distributed.ddp import DDPStrategy
from treadle.distributed.dtensor import is_sharded, shard, sharded_like
from treadle.distributed.fsdp import FSDPStrategy
from treadle.distributed.options import FSDP, Options, choose
from treadle.distributed.stale_parameters import mark_stale
from treadle.engine.strategy import Strategy
from treadle.errors import SettingError
from treadle.nested import leaves
from treadle.optim.optimizers import clear_state
from treadle.process_group import Group
from treadle.protocols import Task


def make_strategy(
    model: nn.Module,
    options: Options,
    group: Group,
    device: torch.device,
    task: Task,
    optimizer: Any,
    seed: int,
) -> Strategy:
    """Put rank 0's model on `device` on every rank, whole or sharded.

    Tensors on the meta device get their values on the way. If that, or sharding, replaces the
    parameters, an `optimizer` that is built already gets the new ones, and any other use of the
    old ones raises.
    """
    if any(map(is_sharded, model.parameters())):
        raise SettingError(
            "The model is sharded already. Continue with the trainer that sharded it (see "
            "trainer.configure), or build the model anew and load its weights."
        )
    before, like = dict(model.named_parameters()), torch.empty(0, device="cpu")
    strategy = Strategy(model, choose(model, options.recompute, "recompute"))
    if group.world_size > 1 and isinstance(options, FSDP):
        strategy = FSDPStrategy(model, options, group, device)
        strategy.check(task, optimizer)
        strategy.broadcast_weights()
        like = strategy.template
    elif group.world_size > 1:
        strategy = DDPStrategy(model, options, group, device)

    def place(value: Tensor, meta: Tensor) -> Tensor:
        if is_sharded(like) and isinstance(meta, nn.Parameter) and meta.ndim:
            return (value if is_sharded(value) else shard(value, like)).to(device, meta.dtype)
        return value.to(device, meta.dtype, copy=True)

    values = meta_init.values_for(model, seed, options.init, place, like)
    if isinstance(strategy, FSDPStrategy):
        strategy.shard(values)
    else:
        meta_init.assign(values)
        model.to(device)
        strategy.broadcast_weights()
    now = dict(model.named_parameters())
    if new := {old: now[name] for name, old in before.items() if now[name] is not old}:
        for built in leaves(optimizer, torch.optim.Optimizer):
            _replace_parameters(built, new)
    for name, old in before.items():
        if old in new:
            mark_stale(old, name)
    return strategy


def _replace_parameters(optimizer: torch.optim.Optimizer, new: dict[Any, Any]) -> None:
    """Give the optimizer the `new` parameters, with their groups' settings and their state."""
    for group in optimizer.param_groups:
        group["params"][:] = [new.get(parameter, parameter) for parameter in group["params"]]
    if any(tensor.is_meta for tensor in leaves(list(optimizer.state.values()))):
        clear_state(optimizer)  # Adagrad makes its state when it is built.
    for old in [parameter for parameter in optimizer.state if parameter in new]:
        state = optimizer.state.pop(old)
        optimizer.state[new[old]] = {key: sharded_like(state[key], new[old]) for key in state}
