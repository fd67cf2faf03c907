"""The forward pass, from a batch to its loss, which training and evaluation share."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from treadle.engine.events import overriding
from treadle.engine.precision import Precision
from treadle.errors import ModelError, SettingError
from treadle.protocols import Output, Stage, Task, Transform
from treadle.weighting.weighted import CapturedOutput, Outputs, WeightedTask, with_captured

# What a stage runs in place of the task: the last of these that the task has.
_METHODS = {"train": (), "test": ("validate", "test")}


class Forward:
    """Batch transforms, the task under autocast, and output transforms.

    Attributes:
        training, evaluation: The task in each mode, with what its loss is a mean over.
        preprocess: The part of the task that is never compiled, if it has one.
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
        self.transforms = list(transforms)
        self.batch_transforms = overriding(transforms, "on_batch")
        self.output_transforms = overriding(transforms, "on_output")
        self.prediction_transforms = overriding(transforms, "on_prediction")[::-1]
        self.per_sample = False
        self._stage = stage
        # On the CPU, it mixes with any device and is written without a transfer.
        self._counter = torch.tensor(step, device="cpu")
        self._take(task)

    def of(self, task: Task) -> "Forward":
        """Return the forward pass of another task, with the same transforms and step counter."""
        other = copy.copy(self)
        other._take(task)
        return other

    def _take(self, task: Task) -> None:
        self.task = task
        train = computation(task, "train", self._counter)
        evaluate = computation(task, self._stage, self._counter)
        self.training, self.evaluation = (
            WeightedTask(self.model, task, each, self.cast, self.model_kwargs)
            for each in (train, evaluate)
        )
        # It comes after any batch transform, and those are compiled with the step.
        own = None if self.batch_transforms else getattr(task, "preprocess", None)
        self.preprocess = own and partial(self.cast(own), self.model, **self.model_kwargs)
        self.step = None
        for each in (train, evaluate):
            if type(each) is partial and each.keywords.get("step") is self._counter:
                self.step = self._counter

    def __call__(self, batch: Any, training: bool = False) -> Output:
        """Return the task's output. A weight of `None` stands for the batch's samples."""
        task = self.training if training else self.evaluation
        output = task(self.transform(batch, training) if self.batch_transforms else batch, batch)
        if self.per_sample and hasattr(self.task, "sample_losses"):
            output = replace(output, losses=self.task.sample_losses(output))
        captured = output.captured if isinstance(output, CapturedOutput) else None
        for transform in self.output_transforms:
            output = returned(transform.on_output(output, training), transform, "output")
        return output if captured is None else with_captured(output, captured)

    def outputs(self, batch: Any) -> Outputs:
        """Return what the loss would take in training, without calling it."""
        return self.training.outputs(self.transform(batch, True))

    def user_code(self) -> list[Any]:
        """Return all that a call runs, and so may change."""
        transforms = self.batch_transforms + self.output_transforms
        return [self.model, self.task, self.model_kwargs, *transforms]

    def cast(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function`, wrapped in autocast under mixed precision."""
        precision = self.precision
        return function if precision.name == "fp32" else partial(_autocast, precision, function)

    def transform(self, batch: Any, training: bool) -> Any:
        """Return the batch as the task will see it."""
        return transformed(batch, self.batch_transforms, training)

    def summarize(self, results: dict[str, Any]) -> dict[str, Any]:
        """Return the results of many batches, with any that the task derives from them."""
        derive = getattr(self.task, "summarize", None)
        return results | derive(results) if derive else results

    def check(self, batch: Any) -> None:
        """Let the task raise for values in `batch` that it cannot take."""
        # A batch transform may be there to mend just those values.
        if not self.batch_transforms and hasattr(self.task, "check"):
            self.task.check(batch)


def _autocast(precision: Precision, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    with precision.autocast():
        return function(*arguments, **keywords)


def computation(task: Task, stage: Stage, step: Tensor) -> Callable[..., Any]:
    """Return what a task runs in a stage, with `step` bound if it asks for that."""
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
    """Return what a transform's `on_<name>` returned, unless that is nothing."""
    if value is None:
        raise ModelError(f"{type(transform).__name__}.on_{name} gave None. Return the {name}.")
    return value
