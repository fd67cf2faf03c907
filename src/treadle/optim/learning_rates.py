"""The base learning rate: each parameter group's `lr` is the base times its `lr_scale`."""

import math
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from treadle.errors import SettingError
from treadle.optim import checks
from treadle.optim.groups import members_of
from treadle.optim.overflow import check_lr

Group = dict[str, Any]


def base_lr(optimizer: Optimizer) -> float:
    """Return the learning rate that a group with an `lr_scale` of 1 has, or would have.

    >>> import torch
    >>> group = {"params": [torch.zeros(1)], "lr": 0.05, "lr_scale": 0.5}
    >>> base_lr(torch.optim.SGD([group]))
    0.1
    """
    groups = optimizer.param_groups
    group = groups[leading_group(groups)]
    lr, scale = float(group["lr"]), group.get("lr_scale", 1.0)
    if scale in (0, 1):
        return lr
    # Division does not always undo a product's rounding, so prefer a short decimal that does.
    short = float(f"{lr / scale:.15g}")
    return short if short * scale == lr else lr / scale


def set_base_lr(optimizer: Optimizer, lr: float) -> None:
    """Set each group's learning rate to `lr` times its `lr_scale`.

    >>> import torch
    >>> optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "lr_scale": 0.5}])
    >>> set_base_lr(optimizer, 0.2)
    >>> optimizer.param_groups[0]["lr"]
    0.1
    """
    lr = checks.number("lr", lr)
    if not all("lr_scale" in group for group in optimizer.param_groups):
        _add_scales(optimizer.param_groups, base_lr(optimizer))
    for group in optimizer.param_groups:
        check_lr(group, lr * group["lr_scale"])
    for each in (optimizer, *members_of(optimizer)):
        each.defaults["lr"] = lr  # For groups that are added later, and for `adopt_lrs`.
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]


def adopt_lrs(optimizer: Optimizer, lr: float | None) -> None:
    """Turn the groups' learning rates into scales, and set the base to `lr` if that is given."""
    groups = optimizer.param_groups
    if any(group.get("lr") is None for group in groups):
        raise SettingError(
            f"The {type(optimizer).__name__} has no learning rate. Set one; for Adafactor, "
            "lr=1e-3 with relative_step=False. A schedule can then vary it."
        )
    lrs = [checks.number("The optimizer's lr", group["lr"]) for group in groups]
    scales = [checks.number("lr_scale", group.get("lr_scale", 1.0)) for group in groups]
    if not any(lrs):  # A torch scheduler that warms up from zero may have been built on it.
        lrs = [float(group.get("initial_lr", 0.0)) for group in groups]
        lr = lr or 0.0

    unscaled = [own for own, group in zip(lrs, groups, strict=True) if "lr_scale" not in group]
    default, base = optimizer.defaults.get("lr"), base_lr(optimizer)
    if default and default in lrs:
        reference = float(default)
    elif not unscaled and all(map(math.isclose, lrs, [base * scale for scale in scales])):
        reference = base  # The scales are already applied.
    else:
        reference = max(unscaled or lrs)

    for group, own, scale in zip(groups, lrs, scales, strict=True):
        group["lr"] = own
        if "lr_scale" in group:
            group["lr_scale"] = scale
    _add_scales(groups, reference)
    set_base_lr(optimizer, reference if lr is None else lr)


def leading_group(groups: Sequence[Group]) -> int:
    """Return the index of the group from which the base learning rate is read."""
    scales = [group.get("lr_scale", -1.0) for group in groups]
    return scales.index(1.0 if 1.0 in scales else max(scales))


def _add_scales(groups: Sequence[Group], reference: float) -> None:
    for group in groups:
        group.setdefault("lr_scale", float(group["lr"]) / reference if reference else 1.0)
