"""Rebuild a trainer's arguments from a stored run. Only torch's own names are looked up."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from treadle.checkpoint.format.checkpoint import Checkpoint
from treadle.checkpoint.storage.reader import StoredRun
from treadle.errors import RunError
from treadle.optim.combined import ORIGIN
from treadle.tasks.supervised import Supervised
from treadle.transforms.clipping import ClipNorm, ClipValue

PLAIN = (bool, int, float, str, type(None))


def stored_arguments(
    run: StoredRun, checkpoint: Checkpoint, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `given`, with what it lacks filled in from the fit that `checkpoint` is of."""
    earlier = [each for each in run.checkpoints if each.info["step"] <= checkpoint.info["step"]]
    facts = next(
        (each.info for each in [checkpoint, *reversed(earlier)] if "fit" in each.info), None
    )
    if facts is None:
        raise RunError(f"{checkpoint.path} is from before any fit. Make a Trainer, and load it.")
    settings = facts["settings"]
    arguments = {name: settings[name] for name in ("accumulate", "precision", "compile", "seed")}
    if given.get("loss") is None and "task" not in given:
        given = {**given, "loss": _loss(settings["loss"])}
    if "optimizer" not in given:
        name = settings["optimizer"]["class"]
        groups = enumerate(settings["optimizer"]["groups"])
        origins = {group.get(ORIGIN, [index])[0] for index, group in groups}
        if not hasattr(torch.optim, name) or len(origins) > 1:
            raise _needs("optimizer", f"{name} with its groups")
        arguments["optimizer"] = name
    if "metrics" not in given:
        arguments["metrics"] = facts["named_metrics"]
    for clip in settings["clip"]:
        arguments["clip"] = (ClipValue if clip["class"] == "ClipValue" else ClipNorm)(clip["limit"])
    return arguments | dict(given)


def _loss(task: Any) -> Supervised:
    if not isinstance(task, dict) or task.get("class") != "Supervised":
        raise _needs("task", task)
    loss = task["loss"]
    options = {name: task[name] for name in ("n_inputs", "target", "reduction")}
    if task["weight"] is not None or isinstance(task["output"], str | dict):
        raise _needs("loss", task)  # Text may be a key, or a function's name.
    if isinstance(loss, str) and loss.startswith("torch.") and hasattr(nn.functional, loss[6:]):
        loss = getattr(nn.functional, loss[6:])
    elif isinstance(loss, dict) and _is_plain_torch_loss(loss):
        loss = getattr(nn, loss["class"])(**{k: v for k, v in loss.items() if k != "class"})
    elif loss is not None:
        raise _needs("loss", loss)
    return Supervised(loss, output=task["output"], **options)


def _is_plain_torch_loss(loss: dict[str, Any]) -> bool:
    name = loss.get("class", "")
    has_tensors = any(" #" in value for value in loss.values() if isinstance(value, str))
    is_plain = all(isinstance(value, PLAIN) for value in loss.values()) and not has_tensors
    return name.endswith("Loss") and inspect.isclass(getattr(nn, name, None)) and is_plain


def _needs(argument: str, described: Any) -> RunError:
    return RunError(
        f"The run's {argument} is {described!r:.200}, which cannot be made again without its "
        f"code. Pass it: Trainer.from_run(run, model, {argument}=...)."
    )
