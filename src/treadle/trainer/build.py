"""Check the trainer's arguments, and turn them into its parts."""

import inspect
import warnings
from itertools import islice
from numbers import Integral
from typing import Any, cast

import torch
from torch import nn

from treadle.callbacks.checks import checked_callbacks
from treadle.engine.precision import Precision
from treadle.errors import SettingError, TreadleWarning
from treadle.model.weights import floating_type
from treadle.optim import needs_closure
from treadle.optim.groups import held_by
from treadle.protocols import Callback, Task, Transform
from treadle.tasks.any_loss import LossFunction
from treadle.tasks.likelihood import Likelihood
from treadle.tasks.losses import TorchLoss, wrap_loss
from treadle.tasks.supervised import Supervised
from treadle.transforms.clipping import ClipNorm


def check_arguments(model: Any, accumulate: Any, compile: Any, seed: Any) -> None:
    """Refuse what no trainer could work with."""
    if not isinstance(model, nn.Module):
        raise SettingError(f"model must be an instance of nn.Module, but is {model!r:.80}.")
    if isinstance(accumulate, bool) or not isinstance(accumulate, Integral) or int(accumulate) < 1:
        raise SettingError(f"accumulate={accumulate!r} must be a whole number, 1 or more.")
    if not isinstance(compile, bool) and compile != "auto":
        raise SettingError(f"compile={compile!r} is unknown. Pass True, False or 'auto'.")
    if seed is not None and not isinstance(seed, Integral):
        raise SettingError(f"seed={seed!r} must be a whole number, or None.")


def build_task(loss: Any, task: Task | None, model: nn.Module, device: torch.device) -> Task:
    """Give the task that a loss or a task stands for, on the device."""
    if loss is not None and task is not None:
        raise SettingError("Both loss and task are given. A task works out its own loss: pass one.")
    if inspect.isfunction(loss) and list(inspect.signature(loss).parameters)[:1] == ["model"]:
        raise SettingError(
            f"{loss.__name__} takes the model, but a loss takes (prediction, target). Pass it as "
            f"task={loss.__name__}."
        )
    if task is not None and isinstance(wrap_loss(cast(LossFunction, task)), TorchLoss):
        raise SettingError("task is one of torch's losses, and takes no model. Pass it as loss=.")
    if task is None:
        task = loss if isinstance(loss, Supervised) else Supervised(loss)
    if isinstance(task, type) or not callable(task):
        raise SettingError(f"task={task!r} must be a function or object: task(model, batch).")
    for each in getattr(task, "subtasks", {"": task}).values():
        if isinstance(each, Supervised | Likelihood):
            each.to(device, floating_type(model))
        elif isinstance(each, nn.Module):
            each.to(device)
    return task


def clipping(clip: float | Transform | None) -> list[Transform]:
    """Give the transform that `clip` stands for, if any."""
    if clip is None:
        return []
    return [clip if isinstance(clip, Transform) else ClipNorm(clip)]


def check_optimizer(optimizer: torch.optim.Optimizer, precision: Precision) -> None:
    """Refuse an optimizer that cannot work in this precision."""
    if needs_closure(optimizer) and precision.scale is not None:
        raise SettingError(
            f"{type(optimizer).__name__} cannot work with precision='fp16': its line search "
            "cannot pass over an overflow. Use 'fp32' or 'bf16'."
        )


def warn_of_unregistered(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Name a layer that is kept in a plain list or dict, and so would never train."""
    known = {*model.parameters(), *held_by(optimizer)}
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if not isinstance(value, list | tuple | dict) or name.startswith("_"):
                continue
            items = value.values() if isinstance(value, dict) else value
            layers = (item for item in islice(items, 100) if isinstance(item, nn.Module))
            if any(p.requires_grad and p not in known for it in layers for p in it.parameters()):
                warnings.warn(
                    f"The layers in {f'{path}.{name}'.lstrip('.')!r} will not be trained or saved, "
                    f"since a plain {type(value).__name__} hides them from model.parameters(). Use "
                    "nn.ModuleList or nn.ModuleDict, or freeze them if that is meant.",
                    TreadleWarning,
                    stacklevel=3,
                )


def checked_visitors(callbacks: Any, own: list[Callback]) -> list[Callback]:
    """List the callbacks for one fit, refusing any that the model cannot do without afterwards."""
    visitors = checked_callbacks(callbacks)
    for item in visitors:
        if isinstance(item, Transform) and item.essential and item not in own:
            raise SettingError(
                f"{type(item).__name__} must also serve evaluate and predict, but fit's callbacks "
                "serve one call. Pass it to the Trainer: td.Trainer(..., callbacks=[...])."
            )
    return visitors
