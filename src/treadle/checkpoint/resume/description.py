"""Describe a fit so that a resume, in a new process, can tell what has changed."""

import hashlib
import inspect
import re
from collections.abc import Iterator, Mapping, Set
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.checkpoint.weights import plain_key
from treadle.data import Source
from treadle.data.fingerprints import tensor_bytes
from treadle.engine.fit import FitState
from treadle.engine.parts import Parts
from treadle.optim.learning_rates import base_lr, leading_group
from treadle.tasks.supervised import Supervised
from treadle.transforms.clipping import ClipNorm, ClipValue

# Entries of an optimizer's groups that choose an implementation, and not the rule.
IMPLEMENTATION = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
DEPTH = 4


def describe_fit(fit: FitState) -> dict[str, Any]:
    """Return all that decides a fit's result, under the names that `Run(allow=...)` takes."""
    parts, settings, groups = fit.parts, fit.settings, fit.parts.optimizer.param_groups
    train = _data(fit.source)
    sets = {name: _data(source) for name, source in fit.validation.sources.items()}
    batching = {"batch_size": train.pop("batch size", None), "shuffle": train.pop("shuffle", None)}
    for each in sets.values():
        each.pop("batch size", None)
    # Checkpoints are ranked by the first set, and dicts are compared without their order.
    first = {"first validation set": next(iter(sets))} if len(sets) > 1 else {}
    clips = [item for item in parts.events.transforms if isinstance(item, ClipNorm | ClipValue)]
    described = {
        "model": _model(parts.model),
        "frozen": [plain_key(n) for n, p in parts.model.named_parameters() if not p.requires_grad],
        "data": {"train": train, "valid": sets.get("", sets or None)} | first,
        "loss": _task(parts.task),
        "optimizer": describe_optimizer(parts.optimizer),
        "lr": base_lr(parts.optimizer) or groups[leading_group(groups)].get("initial_lr", 0.0),
        "schedule": fit.schedulers.describe(),
        "metrics": parts.metric_set(parts.metrics).names,
        "accumulate": parts.accumulate,
        "clip": describe(clips),
        "transforms": describe([item for item in parts.events.transforms if item not in clips]),
        "precision": parts.precision.name,
        "compile": parts.runners.setting,
        "seed": parts.seed,
    }
    for name in ("epochs", "steps", "valid_every", "train_metrics", "model_kwargs"):
        described[name] = describe(getattr(settings, name))
    return described | batching


def describe_machine(parts: Parts) -> dict[str, Any]:
    """Return what, besides the settings, decides how sums are rounded."""
    device, processes = parts.device, parts.strategy.describe()
    hardware = torch.backends.cpu.get_cpu_capability()
    if device.type in ("cuda", "xpu"):
        hardware = torch.get_device_module(device).get_device_name(device)
    return {
        "torch": str(torch.__version__),
        "device": f"{device.type} ({hardware})",
        "threads": torch.get_num_threads(),
    } | ({"processes": processes} if processes else {})


def describe(value: Any, depth: int = DEPTH) -> Any:
    """Return `value` in JSON's types. An object is its class and its constructor's arguments.

    >>> describe(partial(torch.nn.functional.huber_loss, delta=0.5))
    {'function': 'torch.huber_loss', 'args': [], 'keywords': {'delta': 0.5}}
    >>> describe(ClipNorm(2))
    {'class': 'ClipNorm', 'limit': 2.0}
    """
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        return float(value) if np.isfinite(value) else str(value)
    if isinstance(value, nn.Parameter):  # Its values are state, and need not start alike.
        return "parameter"
    if isinstance(value, Tensor):
        return f"{_shape(value)} #{hashlib.sha256(tensor_bytes(value)).hexdigest()[:8]}"
    if isinstance(value, np.ndarray) and value.dtype != object:
        return f"{list(value.shape)} #{hashlib.sha256(value.tobytes()).hexdigest()[:8]}"
    if inspect.isroutine(value) or isinstance(value, type):
        return _routine(value)
    if depth == 0:
        return type(value).__name__
    inner = partial(describe, depth=depth - 1)
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, Mapping):
        return {str(inner(key)): inner(item) for key, item in value.items()}
    if isinstance(value, partial):
        function, args, keywords = map(inner, (value.func, value.args, value.keywords))
        return {"function": function, "args": args, "keywords": keywords}
    given = list(inspect.signature(type(value).__init__).parameters)[1:]
    arguments = {name: inner(getattr(value, name)) for name in given if hasattr(value, name)}
    return {"class": type(value).__name__} | arguments


def differences(stored: Any, found: Any, place: str) -> Iterator[str]:
    """Yield a line for each place where two descriptions differ.

    >>> list(differences({"rows": 8, "kind": "arrays"}, {"rows": 9, "kind": "arrays"}, "data"))
    ['data / rows was 8 and is now 9']
    """
    if stored == found:
        return
    if isinstance(stored, list) and isinstance(found, list) and len(stored) == len(found):
        stored, found = dict(enumerate(stored)), dict(enumerate(found))
    if isinstance(stored, dict) and isinstance(found, dict):
        for key in stored | found:
            pair = stored.get(key, "absent"), found.get(key, "absent")
            yield from differences(*pair, f"{place} / {key}")
    else:
        yield f"{place} was {stored!r:.120} and is now {found!r:.120}"


def _routine(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    if name != "<lambda>":
        is_torch = getattr(nn.functional, name, None) is function
        return f"torch.{name}" if is_torch else name
    code = function.__code__
    numbers = [str(each) for each in code.co_consts if isinstance(each, int | float)]
    return f"lambda using {', '.join([*code.co_names, *numbers]) or 'its arguments'}"


def _shape(value: Any) -> str:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return "any shape"
    return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"


def _model(model: nn.Module) -> dict[str, Any]:
    layers = {}
    for name, module in model.named_modules():  # What a wrapper wraps overwrites it.
        text = f"{type(module).__name__.removeprefix('FSDP')}({module.extra_repr()})"
        layers[plain_key(name) or "model"] = re.sub(r" at 0x[0-9a-fA-F]+", "", text)
    tensors = {plain_key(key): _shape(value) for key, value in model.state_dict().items()}
    return {"tensors": tensors, "layers": layers}


def _data(source: Source) -> dict[str, Any]:
    fingerprint = dict(source.fingerprint())
    if fingerprint.get("rows") is not None and fingerprint.get("batch size") is not None:
        fingerprint.pop("batches", None)  # It follows from those two.
    return fingerprint


def _task(task: Any) -> Any:
    described = describe(task)
    if isinstance(task, Supervised):
        for name in ("scores", "class_axis"):  # They affect only metrics.
            described.pop(name, None)
        if task.loss is not None:
            described["loss"] = describe(task.loss.function)
    return described


def describe_optimizer(
    optimizer: torch.optim.Optimizer, without: Set[Tensor] = frozenset()
) -> dict[str, Any]:
    """Return an optimizer's class and groups, as they would be `without` some parameters."""
    left_out = (*IMPLEMENTATION, "lr", "initial_lr")
    groups = [
        {"tensors": count}
        | describe({key: value for key, value in group.items() if key not in left_out})
        for group in optimizer.param_groups
        if (count := sum(p not in without for p in group["params"])) or not group["params"]
    ]
    return {"class": type(optimizer).__name__, "groups": groups}
