"""One base rate for an optimizer: each group's rate is the base rate times its `lr_scale`."""

import math
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from treadle.errors import SettingError
from treadle.optim import checks
from treadle.optim.overflow import check_lr

Group = dict[str, Any]


def base_lr(optimizer: Optimizer) -> float:
    """Give the rate that a group with an `lr_scale` of 1 has, or would have.

    >>> import torch
    >>> group = {"params": [torch.zeros(1)], "lr": 0.05, "lr_scale": 0.5}
    >>> base_lr(torch.optim.SGD([group]))
    0.1
    """
    groups = optimizer.param_groups
    group = groups[leading_group(groups)]
    rate, scale = float(group["lr"]), group.get("lr_scale", 1.0)
    if scale in (0, 1):
        return rate
    # Dividing does not always undo the rounding of a product; the number as typed does.
    typed = float(f"{rate / scale:.15g}")
    return typed if typed * scale == rate else rate / scale


def set_base_lr(optimizer: Optimizer, rate: float) -> None:
    """Give every group `rate` times its `lr_scale`.

    >>> import torch
    >>> optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "lr_scale": 0.5}])
    >>> set_base_lr(optimizer, 0.2)
    >>> optimizer.param_groups[0]["lr"]
    0.1
    """
    rate = checks.number("lr", rate)
    if not all("lr_scale" in group for group in optimizer.param_groups):
        _add_scales(optimizer.param_groups, base_lr(optimizer))
    for group in optimizer.param_groups:
        check_lr(group, rate * group["lr_scale"])
    optimizer.defaults["lr"] = rate  # For groups that are added later.
    for group in optimizer.param_groups:
        group["lr"] = rate * group["lr_scale"]


def adopt_lrs(optimizer: Optimizer, rate: float | None) -> None:
    """Turn the rates that an optimizer came with into scales of `rate`, or of its own rate."""
    groups = optimizer.param_groups
    if any(group.get("lr") is None for group in groups):
        raise SettingError(
            f"The {type(optimizer).__name__} has no learning rate. Give it one; for Adafactor, "
            "lr=1e-3 with relative_step=False. A schedule can then vary it."
        )
    rates = [checks.number("The optimizer's lr", group["lr"]) for group in groups]
    scales = [checks.number("lr_scale", group.get("lr_scale", 1.0)) for group in groups]
    if not any(rates):  # A torch scheduler that warms up from zero may have been built on it.
        rates = [float(group.get("initial_lr", 0.0)) for group in groups]
        rate = rate or 0.0

    unscaled = [own for own, group in zip(rates, groups, strict=True) if "lr_scale" not in group]
    default, base = optimizer.defaults.get("lr"), base_lr(optimizer)
    if default and default in rates:
        reference = float(default)
    elif not unscaled and all(map(math.isclose, rates, [base * scale for scale in scales])):
        reference = base  # The scales are already applied.
    else:
        reference = max(unscaled or rates)

    for group, own, scale in zip(groups, rates, scales, strict=True):
        group["lr"] = own
        if "lr_scale" in group:
            group["lr_scale"] = scale
    _add_scales(groups, reference)
    set_base_lr(optimizer, reference if rate is None else rate)


def leading_group(groups: Sequence[Group]) -> int:
    """Give the index of the group whose rate best tells the base rate."""
    scales = [group.get("lr_scale", -1.0) for group in groups]
    return scales.index(1.0 if 1.0 in scales else max(scales))


def _add_scales(groups: Sequence[Group], reference: float) -> None:
    for group in groups:
        group.setdefault("lr_scale", float(group["lr"]) / reference if reference else 1.0)
