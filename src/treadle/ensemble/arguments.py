"""Check an ensemble's arguments, and divide them among the members."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from treadle.callbacks.checks import checked_callbacks
from treadle.checkpoint.files import PathLike
from treadle.checkpoint.storage.run import Run
from treadle.data.datasets import is_map_style
from treadle.data.factory import is_batched, is_in_memory
from treadle.data.memory import count_rows
from treadle.data.splitting import select
from treadle.engine.events import overriding
from treadle.errors import DataError, SettingError
from treadle.optim import Optimizer, checks

Rows = NDArray[np.int64]


def check_models(models: Any, optimizer: Any) -> list[nn.Module]:
    """List the members, refusing any two that would train the same weights."""
    single = isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList)
    members = list(models) if isinstance(models, Iterable) and not single else []
    if not members or not all(isinstance(model, nn.Module) for model in members):
        raise SettingError(
            f"models must be a list of modules, but is {models!r:.80}. Make one for each member, "
            "as in [make_model() for _ in range(8)]."
        )
    owners: dict[Tensor, int] = {}
    for at, model in enumerate(members):
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and owners.setdefault(parameter, at) != at:
                raise SettingError(
                    f"Members {owners[parameter]} and {at} share the parameter {name!r}. Make "
                    "each model anew, or with copy.deepcopy."
                )
    if isinstance(optimizer, torch.optim.Optimizer):
        raise SettingError(
            "optimizer is already built, but each member needs its own. Pass a name, a class, a "
            "td.Optimizer or a function of the parameters."
        )
    return members


def check_callbacks(callbacks: list[Any]) -> None:
    """Refuse a stateful callback that two members share."""
    owners: dict[int, int] = {}
    for at, own in enumerate(callbacks):
        for item in checked_callbacks(own or ()):
            if owners.setdefault(id(item), at) != at and overriding([item], "state_dict"):
                raise SettingError(
                    f"Members {owners[id(item)]} and {at} share one {type(item).__name__}, and so "
                    "its state. Make it inside the function, or pass a list, which is copied."
                )


def listed(value: Any) -> list[Any] | None:
    """Return the items of a list, range or array; or `None` for a single value."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else None


def each(name: str, value: Any, count: int) -> list[Any]:
    """Return a value for each member, from one for all or a list of them.

    >>> each("lr", 0.1, 2), each("lr", np.array([0.1, 0.2]), 2)
    ([0.1, 0.1], [0.1, 0.2])
    """
    values = listed(value)
    if values is not None and len(values) != count:
        raise SettingError(
            f"{name} has {len(values)} items, but there are {count} members. Pass one for each."
        )
    return [value] * count if values is None else values


def with_decay(recipe: Optimizer, decay: Any) -> Optimizer:
    """Return a `td.Optimizer` with another weight decay. A group's own decay stays."""
    own = copy.copy(recipe)
    own.options = recipe.options | {"weight_decay": checks.number("weight_decay", decay)}
    return own


def set_decay(optimizer: torch.optim.Optimizer, decay: Any) -> None:
    """Put `decay` in place of the optimizer's own. A group with a decay of its own keeps it."""
    decay = checks.number("weight_decay", decay)
    if "weight_decay" not in optimizer.defaults:
        raise SettingError(f"{type(optimizer).__name__} has no weight_decay. Leave it out.")
    default = optimizer.defaults["weight_decay"]
    groups = [group for group in optimizer.param_groups if group["weight_decay"] == default]
    # A group that asked for no decay looks like one that took a default of 0.
    if not groups or (not default and len(optimizer.param_groups) > 1):
        raise SettingError(
            "weight_decay is given, but the optimizer's groups do not show which are to take it. "
            "Give the optimizer a default weight_decay above 0, and only the exempt groups one of "
            "their own; or pass a td.Optimizer."
        )
    for group in groups:
        group["weight_decay"] = decay
    optimizer.defaults["weight_decay"] = decay


def member_run(run: Run | PathLike | None, at: int | str) -> Run | None:
    """Return the run of one member: the same settings, in a folder inside."""
    if run is None:
        return None
    return (run if isinstance(run, Run) else Run(run)).inside(f"member-{at}")


def row_count(data: Any) -> int:
    """Count the samples of data from which rows can be chosen."""
    if is_in_memory(data):
        return count_rows(data, "data")
    if is_batched(data) or not is_map_style(data):
        raise DataError(
            f"Rows cannot be chosen from a {type(data).__name__}. Pass arrays, DataFrames or a "
            "map-style Dataset."
        )
    return len(data)


def checked_rows(rows: Any, name: str, total: int) -> Rows:
    """Return indices or a mask as indices into `total` samples.

    >>> checked_rows([True, False, True], "rows", 3)
    array([0, 2])
    """
    index = np.asarray(rows.cpu() if isinstance(rows, Tensor) else rows)
    if index.dtype == bool and index.shape == (total,):
        index = np.flatnonzero(index)
    whole = index.ndim == 1 and index.size and index.dtype.kind in "iu"
    if not whole or index.min() < 0 or index.max() >= total:
        raise DataError(
            f"{name} is {rows!r:.60}. Pass at least one row number from 0 to {total - 1}, or a "
            f"mask of {total} booleans."
        )
    return index.astype(np.int64)


def select_rows(data: Any, rows: Sequence[Any], name: str, count: int) -> list[Any]:
    """Return each member's rows of `data`. Members with the same rows share one copy."""
    total, parts = row_count(data), {}
    given = list(rows) if isinstance(rows, Iterable) else [rows]
    chosen = [
        checked_rows(own, f"{name}[{at}]", total) for at, own in enumerate(each(name, given, count))
    ]
    for index in chosen:
        if index.tobytes() not in parts:
            parts[index.tobytes()] = select(data, index)
    return [parts[index.tobytes()] for index in chosen]
