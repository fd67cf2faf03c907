"""Decide whether one step under `vmap` can replace each member's own, and if not, say why."""

from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle import internals
from treadle.data.memory import MemorySource
from treadle.engine.events import overriding
from treadle.engine.step import Step
from treadle.ensemble.member import MemberRunner
from treadle.protocols import Transform
from treadle.transfer.reuse import FeatureReuse
from treadle.transforms.scaling import Standardize

_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
# What each member may have its own value of, even in a compiled step.
_HYPERPARAMETERS = {"params", "lr", "lr_scale", "initial_lr", "weight_decay", "momentum", "betas"}


def inner_transforms(step: Step) -> list[Transform]:
    """Return the transforms that are mapped with the model: all members share one copy."""
    hooks = ("on_batch", "on_output", "on_gradients")
    return [
        transform
        for transform in step.transforms
        if type(transform) is not Standardize and any(overriding([transform], h) for h in hooks)
    ]


def obstacle(runner: MemberRunner) -> str | None:
    """Return why a member's updates cannot be vectorized, if so."""
    parts, step = runner.parts, runner.step
    if type(step) is not Step:
        return "the task has phases"
    stepwise = parts.events.listeners["before_step"] + parts.events.listeners["after_step"]
    stepwise = [item for item in stepwise if not isinstance(item, FeatureReuse)]  # It is off.
    if stepwise:
        return f"{type(stepwise[0]).__name__} runs at each update"
    for transform in inner_transforms(step):
        if transform.state_dict() or overriding([transform], "prepare"):
            return f"{type(transform).__name__} has state of its own"
    scalings = [type(transform) is Standardize for transform in step.forward.batch_transforms]
    hooked = any(map(internals.has_module_hooks, parts.model.modules()))
    hooked |= any(map(internals.has_gradient_hooks, step.parameters.values()))
    causes = {
        "the data is not arrays in memory": type(runner.loop.source) is not MemorySource,
        "gradients are accumulated": parts.accumulate > 1,
        "vmap does not follow autocast": parts.precision.name != "fp32",
        "the optimizer evaluates the loss itself": step.guarded.is_always_needed,
        "training outputs are wanted, for train_metrics or a callback": step.keep_outputs,
        "the task asks for the step": step.forward.step is not None,
        "Standardize comes after another transform": scalings != sorted(scalings, reverse=True),
        "the model has hooks": hooked,
        "the optimizer trains parameters outside the model": not (
            set(step.parameters.values()) <= set(parts.model.parameters())
        ),
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def difference(one: Step, other: Step) -> str | None:
    """Name something that two steps differ in, other than weights, buffers and hyperparameters."""
    first, second = (list(step.forward.model.named_modules()) for step in (one, other))
    if [name for name, _ in first] != [name for name, _ in second]:
        return "their layers"
    for (name, a), (_, b) in zip(first, second, strict=True):
        # A parametrised layer has a class of its own.
        kinds = [(type(module).__qualname__, type(module).forward) for module in (a, b)]
        if kinds[0] != kinds[1] or _layout(a) != _layout(b):
            return f"the layer {name!r}" if name else "their class or shapes"
        ours, theirs = vars(a), vars(b)
        for key in sorted((ours.keys() | theirs.keys()) - _MODULE_INTERNALS):
            if not alike(ours.get(key), theirs.get(key)):
                return f"the attribute {f'{name}.{key}'.lstrip('.')!r}"
    if not alike(one.forward.task, other.forward.task):
        return "the state of the task"
    if one.forward.training.rule[:2] != other.forward.training.rule[:2]:
        return "what the loss is a mean over"
    if not alike(inner_transforms(one), inner_transforms(other)):
        return "the state of a transform"
    return None if alike(_options(one), _options(other)) else "their optimizers"


def _layout(module: nn.Module) -> list[Any]:
    slots = internals.parameter_slots(module) | internals.buffer_slots(module)
    return [
        (name, tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad)
        for name, tensor in slots.items()
        if tensor is not None
    ]


def _options(step: Step) -> list[Any]:
    optimizer = step.optimizer
    groups = [
        (
            [(step.names[id(p)], *optimizer.state.get(p, ())) for p in group["params"]],
            {key: value for key, value in group.items() if key not in _HYPERPARAMETERS},
        )
        for group in optimizer.param_groups
    ]
    return [type(optimizer), *(groups if step.traceable else step.parameters)]


def alike(a: Any, b: Any, seen: set[tuple[int, int]] | None = None) -> bool:
    """Return whether two objects hold the same, at any depth. What cannot be told is not alike.

    >>> alike(nn.Dropout(0.1), nn.Dropout(0.1)), alike(nn.Dropout(0.1), nn.Dropout(0.2))
    (True, False)
    """
    if a is b:
        return True
    if type(a) is not type(b) or isinstance(a, type):
        return False
    if isinstance(a, Tensor):
        plain = not a.requires_grad and not b.requires_grad and a.layout == torch.strided
        return plain and a.dtype == b.dtype and torch.equal(a, b)
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(alike(x, y, seen) for x, y in zip(a, b, strict=True))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(alike(a[key], b[key], seen) for key in a)
    if not hasattr(a, "__dict__"):
        return (a == b) is True
    seen = set() if seen is None else seen
    if (id(a), id(b)) in seen:
        return True
    seen.add((id(a), id(b)))
    return alike(_contents(a), _contents(b), seen)


def _contents(value: Any) -> Any:
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells
    return vars(value)
