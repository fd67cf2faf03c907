"""Split parameter groups temporarily, to give their parameters different learning rates."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby

from torch import Tensor
from torch.optim import Optimizer

from treadle.optim.combined import ORIGIN, set_groups
from treadle.optim.learning_rates import Group, base_lr, set_base_lr

_PER_PARAMETER = ("params", "param_names")


@contextmanager
def scaled_lrs(optimizer: Optimizer, scales: Mapping[Tensor, float]) -> Iterator[None]:
    """Multiply each parameter's `lr_scale` by its entry in `scales`, inside the block.

    The parameters keep their order, so the optimizer's state fits both split and merged groups.

    >>> import torch
    >>> first, second = torch.zeros(1), torch.zeros(1)
    >>> optimizer = torch.optim.SGD([first, second], lr=1.0)
    >>> with scaled_lrs(optimizer, {first: 0.5}):
    ...     [group["lr"] for group in optimizer.param_groups]
    [0.5, 1.0]
    """
    lr, pieces = base_lr(optimizer), []
    set_base_lr(optimizer, lr)  # Now each group has an `lr_scale`.
    for index, group in enumerate(optimizer.param_groups):
        start, own = 0, group["lr_scale"]
        for scale, run in groupby([scales.get(p, 1.0) for p in group["params"]] or [1.0]):
            end = start + len(list(run))
            lists = {key: group[key][start:end] for key in _PER_PARAMETER if key in group}
            pieces.append(group | lists | {"lr_scale": own * scale, ORIGIN: [index, own]})
            start = end
    set_groups(optimizer, pieces)
    set_base_lr(optimizer, lr)
    try:
        yield
    finally:
        set_groups(optimizer, merge_split_groups(optimizer.param_groups))
        set_base_lr(optimizer, lr)


def merge_split_groups(groups: list[Group]) -> list[Group]:
    """Return an optimizer's groups, or those of its state dict, as they were before any split."""
    whole = []
    for origin, run in groupby(groups, lambda group: group.get(ORIGIN)):
        pieces = list(run)
        if origin is None:
            whole += pieces
            continue
        group = dict(max(pieces, key=lambda piece: piece["lr_scale"]))
        _, scale = group.pop(ORIGIN)
        if group["lr_scale"]:
            group["lr"] *= scale / group["lr_scale"]
        lists = {
            key: [x for piece in pieces for x in piece[key]]
            for key in _PER_PARAMETER
            if key in group
        }
        whole.append(group | lists | {"lr_scale": scale})
    return whole
