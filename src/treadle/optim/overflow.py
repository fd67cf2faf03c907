"""Detect optimizer settings that can turn a finite gradient into non-finite weights."""

from collections.abc import Mapping
from typing import Any

import torch

from treadle.errors import SettingError

# Every floating dtype can represent a learning rate up to this.
_SAFE_LR = torch.finfo(torch.float16).max


def overflow_risk(optimizer: torch.optim.Optimizer) -> str | None:
    """Describe such a setting and its remedy, or return None. With one, updates are guarded.

    >>> overflow_risk(torch.optim.Adam([torch.zeros(1, requires_grad=True)], eps=0))
    'eps=0 is too small for float32 weights: make it 1.2e-38 or more'
    """
    for group in optimizer.param_groups:
        limits, eps, decay = _narrowest(group), group.get("eps"), group.get("weight_decay") or 0
        starts_at_zero = not group.get("initial_accumulator_value")
        if isinstance(eps, int | float) and eps < limits.tiny and starts_at_zero:
            return (
                f"eps={eps:g} is too small for {limits.dtype} weights: make it "
                f"{limits.tiny * 1.01:.2g} or more"
            )
        # A gradient that passes the check is below the square root of the largest number.
        if group["lr"] * max(decay, 1) > limits.max**0.25:
            return f"lr={float(group['lr']):g} is very large for {limits.dtype} weights: lower it"
        if any(beta is not None and beta >= 1 for beta in group.get("betas") or ()):
            return f"betas={group['betas']} must be below 1"
    return None


def check_lr(group: Mapping[str, Any], lr: float) -> None:
    """Raise if the dtype of a group's parameters cannot represent the learning rate."""
    if lr > _SAFE_LR and lr > (limits := _narrowest(group)).max:
        raise SettingError(
            f"lr={lr:g} is infinite in {limits.dtype}, the weights' dtype. Lower it."
        )


def _narrowest(group: Mapping[str, Any]) -> torch.finfo:
    types = {p.dtype for p in group["params"] if p.requires_grad} | {torch.float64}
    found = [torch.finfo(each) for each in types if each.is_floating_point or each.is_complex]
    return min(found, key=lambda limits: limits.max)
