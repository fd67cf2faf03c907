"""Call torch's fused Adam kernel directly. On a small model `step` takes five times as long."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle import internals
from treadle.optim.functional import ADAM_STATE


def is_fused_adam(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether the optimizer's `step` does nothing but call that kernel."""
    return (
        type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        and all(group["fused"] for group in optimizer.param_groups)
        and not internals.has_step_hooks(optimizer)
    )


def step_fused(optimizer: torch.optim.Optimizer, gradients: Mapping[int, Tensor]) -> bool:
    """Make the update from gradients by parameter `id`, or tell that `step` is needed.

    It is for a parameter's first update, and for a group of several types or devices.
    """
    if not is_fused_adam(optimizer) or "step" in vars(optimizer):
        return False
    calls: list[tuple[list[list[Tensor]], dict[str, Any]]] = []
    for group in optimizer.param_groups:
        if not (parameters := [p for p in group["params"] if id(p) in gradients]):
            continue
        states = [optimizer.state.get(parameter) for parameter in parameters]
        kinds = {
            (type(p), p.dtype, p.device, gradients[id(p)].stride() == p.stride())
            for p in parameters
        }
        first = parameters[0]
        if not all(states) or kinds != {(nn.Parameter, first.dtype, first.device, True)}:
            return False
        held = [[state[key] for state in states if state and key in state] for key in ADAM_STATE]
        calls.append(([parameters, [gradients[id(p)] for p in parameters], *held], group))
    for operands, group in calls:
        internals.count_up(operands[-1])
        internals.fused_adam(operands, group)
    return True
