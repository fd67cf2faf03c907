"""Check the trainer's arguments, and build its parts from them."""

import inspect
import warnings
from collections.abc import Iterator
from itertools import islice
from numbers import Integral
from typing import Any, cast

import torch
from torch import nn

from treadle.checkpoint.state.tracking import Changes
from treadle.compile.compiler import Compiler
from treadle.distributed.options import ParallelSetting, options_for
from treadle.distributed.process_group import join
from treadle.distributed.strategies import make_strategy
from treadle.engine.events import Events
from treadle.engine.parts import Parts
from treadle.engine.precision import Precision, choose_device
from treadle.engine.runner import CompileSetting
from treadle.errors import SettingError, TreadleWarning
from treadle.model.modes import Modes
from treadle.model.sync_param_groups import sync_param_groups
from treadle.model.task_modules import TaskModules
from treadle.model.weights import floating_type
from treadle.multi_optimizer.optimizer import optimizer_for
from treadle.optim import OptimizerSpec, needs_closure
from treadle.optim.groups import held_by
from treadle.process_group import Group
from treadle.protocols import Task, TrainerView
from treadle.randomness import RandomStream, derive_seed
from treadle.tasks.any_loss import LossFunction
from treadle.tasks.likelihood import Likelihood
from treadle.tasks.losses import TorchLoss, wrap_loss
from treadle.tasks.supervised import Supervised


def check_arguments(model: Any, accumulate: Any, compile: Any, seed: Any) -> None:
    """Raise for arguments of the wrong type, before anything is built."""
    if not isinstance(model, nn.Module):
        raise SettingError(f"model must be an instance of nn.Module, but is {model!r:.80}.")
    if isinstance(accumulate, bool) or not isinstance(accumulate, Integral) or int(accumulate) < 1:
        raise SettingError(f"accumulate={accumulate!r} must be a whole number, 1 or more.")
    if not isinstance(compile, bool) and compile != "auto":
        raise SettingError(f"compile={compile!r} is unknown. Pass True, False or 'auto'.")
    if seed is not None and not isinstance(seed, Integral):
        raise SettingError(f"seed={seed!r} must be a whole number, or None.")


def build_parts(
    trainer: TrainerView,
    model: nn.Module,
    *,
    loss: LossFunction | None,
    task: Task | None,
    optimizer: OptimizerSpec,
    lr: float | None,
    metrics: Any,
    accumulate: int,
    precision: str,
    compile: CompileSetting,
    device: str | torch.device,
    parallel: ParallelSetting,
    seed: int | None,
    resumed_seed: int | None,
) -> Parts:
    """Join the process group, place the model, and build the task and the optimizer."""
    options = options_for(parallel)
    group = Group() if parallel is False else join(options.timeout)
    place = choose_device(device, model)
    if group.world_size > 1 and place.index == 0 and device == "auto":
        place = choose_device(place.type, model)  # Each rank has an accelerator of its own.
    if seed is None:
        # A resume draws too, so that the script's later draws are as they first were.
        drawn = int(torch.randint(2**31, (), device="cpu"))
        seed = drawn if resumed_seed is None else resumed_seed
    seed = group.all_gather(int(seed))[0]
    task = build_task(loss, task, model, place)
    strategy = make_strategy(model, options, group, place, task, optimizer, seed)
    parts = Parts(
        model=model,
        task=task,
        optimizer=optimizer_for(task, optimizer, strategy, lr),
        metrics=list(metrics) if isinstance(metrics, Iterator) else metrics,
        accumulate=int(accumulate),
        precision=Precision(precision, model, place),
        seed=seed,
        events=Events(trainer, group),
        modes=Modes(model),
        random=RandomStream(strategy.data_group.rank_seed(derive_seed(seed, "training")), place),
        strategy=strategy,
        runners=strategy.runners(Compiler(compile)),
        changes=Changes(),
    )
    parts.modes.follow(task, parts.optimizer)
    parts.events.keeping_modes = parts.modes.kept
    strategy.check(task, parts.optimizer)
    check_optimizer(parts.optimizer, parts.precision)
    warn_of_unregistered(model, parts.optimizer)
    _warn_of_rounding(parts.optimizer)
    parts.metric_set(parts.metrics)  # Raises now for an unknown name.
    return parts


def replace_optimizer(parts: Parts, task: Task, optimizer: OptimizerSpec, lr: float | None) -> None:
    """Build a new optimizer for the model and `task`. After an error the old one stays."""
    built = optimizer_for(task, optimizer, parts.strategy, lr)
    check_optimizer(built, parts.precision)
    parts.optimizer, parts.known = built, dict(parts.model.named_parameters())


def replace_task_parameters(parts: Parts, task: Task) -> None:
    """Have the optimizer train the parameters of `task` instead of the present task's."""
    old, new = map(parts.strategy.task_parameters, (parts.task, task))
    if old or new:
        sync_param_groups(parts.optimizer, parts.known | old, parts.known | new)


def build_task(loss: Any, task: Task | None, model: nn.Module, device: torch.device) -> Task:
    """Return the task for a `loss` or `task` argument, with its modules on the device."""
    if loss is not None and task is not None:
        raise SettingError("Both loss and task are given. A task computes its own loss: pass one.")
    call = loss.__call__ if callable(loss) and not inspect.isroutine(loss) else loss
    readable = inspect.isfunction(getattr(call, "__func__", call)) and not isinstance(
        loss, Supervised
    )
    if readable and list(inspect.signature(call).parameters)[:1] == ["model"]:
        name = getattr(loss, "__name__", f"{type(loss).__name__}(...)")
        raise SettingError(
            f"{name} takes the model, but a loss takes (prediction, target). Pass it as "
            f"task={name}."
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
    for module in TaskModules(task, model).roots.values():
        # A module that the user put on another accelerator stays there.
        if all(tensor.is_cpu for tensor in (*module.parameters(), *module.buffers())):
            module.to(device)
    return task


def check_optimizer(optimizer: torch.optim.Optimizer, precision: Precision) -> None:
    """Raise if the optimizer cannot work in this precision."""
    if needs_closure(optimizer) and precision.scale is not None:
        raise SettingError(
            f"{type(optimizer).__name__} cannot work with precision='fp16': its line search "
            "cannot skip an overflow. Use 'fp32' or 'bf16'."
        )


def _warn_of_rounding(optimizer: torch.optim.Optimizer) -> None:
    """Another library's optimizer may round stochastically, or keep float32 copies."""
    members = getattr(optimizer, "members", {0: optimizer}).values()
    plain = [each for each in members if type(each).__module__.startswith("torch.")]
    if any(p.requires_grad and p.dtype == torch.bfloat16 for o in plain for p in held_by(o)):
        warnings.warn(
            "The weights that train are bfloat16, so an update below about 0.3% of a weight is "
            "rounded away. Call model.float(), and pass precision='bf16' to compute in bfloat16.",
            TreadleWarning,
            stacklevel=4,
        )


def warn_of_unregistered(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Warn of layers that are kept in a plain list or dict, and so would never train."""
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
                    stacklevel=4,
                )
