"""From a batch to a loss: the part of the step that evaluation shares."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from treadle.data import batch_length
from treadle.engine.events import overriding
from treadle.engine.precision import Precision
from treadle.errors import ModelError, SettingError
from treadle.protocols import Output, Stage, Task, Transform

# What a stage runs in place of the task: the last of these that the task has.
_METHODS = {"train": (), "test": ("validate", "test")}


class Forward:
    """Batch transforms, the task under autocast, and output transforms.

    Attributes:
        step: The updates done, for a task that asks for them; otherwise `None`.
        per_sample: Whether a task that can work out each sample's loss on request is to do so.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        transforms: Sequence[Transform],
        precision: Precision,
        model_kwargs: Mapping[str, Any],
        step: int = 0,
        stage: Stage = "valid",
    ) -> None:
        if not isinstance(model_kwargs, Mapping):
            raise SettingError(f"model_kwargs={model_kwargs!r:.60} must be a dict of arguments.")
        self.model = model
        self.precision = precision
        self.model_kwargs = dict(model_kwargs)
        self.batch_transforms = overriding(transforms, "on_batch")
        self.output_transforms = overriding(transforms, "on_output")
        self.prediction_transforms = overriding(transforms, "on_prediction")[::-1]
        self.per_sample = False
        self._stage = stage
        # On the CPU, it mixes with any device and is written without a transfer.
        self._counter = torch.tensor(step, device="cpu")
        self._take(task)

    def of(self, task: Task) -> "Forward":
        """Give the same way through another task, which shares this one's step."""
        other = copy.copy(self)
        other._take(task)
        return other

    def _take(self, task: Task) -> None:
        self.task = task
        train = computation(task, "train", self._counter)
        evaluate = computation(task, self._stage, self._counter)
        self._train, self._evaluate = self.cast(train), self.cast(evaluate)
        self.step = None
        for each in (train, evaluate):
            if type(each) is partial and each.keywords.get("step") is self._counter:
                self.step = self._counter

    def __call__(self, batch: Any, training: bool = False) -> Output:
        """Give the task's output, with a scalar loss of at least float32 and a weight."""
        if self.batch_transforms:
            batch = self.transform(batch, training)
        compute = self._train if training else self._evaluate
        output = as_output(compute(self.model, batch, **self.model_kwargs), batch)
        if self.per_sample and hasattr(self.task, "sample_losses"):
            output = replace(output, losses=self.task.sample_losses(output))
        for transform in self.output_transforms:
            output = returned(transform.on_output(output, training), transform, "output")
        return output

    def cast(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Give `function`, to run under autocast if the precision calls for that."""
        precision = self.precision
        return function if precision.name == "fp32" else partial(_autocast, precision, function)

    def transform(self, batch: Any, training: bool) -> Any:
        """Give the batch as the task will see it."""
        return transformed(batch, self.batch_transforms, training)

    def check(self, batch: Any) -> None:
        """Let the task raise for values in `batch` that it cannot take."""
        # A batch transform may be there to mend just those values.
        if not self.batch_transforms and hasattr(self.task, "check"):
            self.task.check(batch)


def _autocast(precision: Precision, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    with precision.autocast():
        return function(*arguments, **keywords)


def computation(task: Task, stage: Stage, step: Tensor) -> Callable[..., Any]:
    """Give what a task runs in a stage, with `step` bound if it asks for that."""
    function: Any = task
    for name in _METHODS.get(stage, ("validate",)):
        if callable(own := getattr(task, name, None)):
            function = own
    return partial(function, step=step) if _takes_step(function) else function


def _takes_step(function: Any) -> bool:
    function = getattr(function, "forward", function)
    routine = isinstance(function, (FunctionType, MethodType))
    plain = function if routine else type(function).__call__
    wraps = hasattr(function, "__wrapped__") or hasattr(plain, "__wrapped__")
    if isinstance(plain, FunctionType) and not plain.__code__.co_kwonlyargcount and not wraps:
        return False  # Working out a signature would double the time of a short `predict`.
    try:
        signature = inspect.signature(function)
    except ValueError:  # Compiled code may have none.
        return False
    step = signature.parameters.get("step")
    return step is not None and step.kind is step.KEYWORD_ONLY


def transformed(batch: Any, transforms: Sequence[Transform], training: bool) -> Any:
    """Pass a batch through each transform's `on_batch`."""
    for transform in transforms:
        batch = returned(transform.on_batch(batch, training), transform, "batch")
    return batch


def returned(value: Any, transform: Transform, name: str) -> Any:
    """Give what a transform's `on_<name>` returned, unless that is nothing."""
    if value is None:
        raise ModelError(f"{type(transform).__name__}.on_{name} gave None. Return the {name}.")
    return value


def as_output(result: Any, batch: Any) -> Output:
    """Give what a task returned as an `Output` with a scalar loss and a weight."""
    output = result if isinstance(result, Output) else Output(result)
    loss = output.loss
    if not isinstance(loss, Tensor):
        raise ModelError(
            f"The loss is a {type(loss).__name__}, not a tensor. Return the loss tensor itself "
            "(without .item()), or td.Output(loss, ...)."
        )
    if loss.ndim and loss.numel() != 1:
        raise ModelError(
            f"The loss has shape {tuple(loss.shape)}, but must be one number. Take its mean, or "
            "leave out reduction='none'."
        )
    if output.reduction not in ("mean", "sum"):
        raise ModelError(f"Output's reduction is {output.reduction!r}. Use 'mean' or 'sum'.")
    if loss.ndim:
        loss = loss.reshape(())
    if loss.dtype not in (torch.float32, torch.float64):
        loss = loss.float()
    if loss is output.loss and output.weight is not None:
        return output
    weight = batch_length(batch) if output.weight is None else output.weight
    return Output(
        loss, weight, output.reduction, output.prediction, output.target, output.logs, output.losses
    )
