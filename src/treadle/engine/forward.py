"""From a batch to a loss: the part of the step that evaluation shares."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle.data import batch_length
from treadle.engine.events import overriding
from treadle.engine.precision import Precision
from treadle.errors import ModelError, SettingError
from treadle.protocols import Output, Task, Transform


class Forward:
    """Batch transforms, the task under autocast, and output transforms."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        transforms: Sequence[Transform],
        precision: Precision,
        model_kwargs: Mapping[str, Any],
    ) -> None:
        if not isinstance(model_kwargs, Mapping):
            raise SettingError(f"model_kwargs={model_kwargs!r:.60} must be a dict of arguments.")
        self.model = model
        self.task = task
        self.precision = precision
        self.model_kwargs = dict(model_kwargs)
        self.batch_transforms = overriding(transforms, "on_batch")
        self.output_transforms = overriding(transforms, "on_output")

    def __call__(self, batch: Any, training: bool) -> Output:
        """Give the task's output, with a scalar loss of at least float32 and a weight."""
        batch = transformed(batch, self.batch_transforms, training)
        with self.precision.autocast():
            output = _as_output(self.task(self.model, batch, **self.model_kwargs), batch)
        for transform in self.output_transforms:
            output = _returned(transform.on_output(output, training), transform, "output")
        return output

    def transform(self, batch: Any, training: bool) -> Any:
        """Give the batch as the task will see it."""
        return transformed(batch, self.batch_transforms, training)

    def check(self, batch: Any) -> None:
        """Let the task raise for values in `batch` that it cannot take."""
        # A batch transform may be there to mend just those values.
        if not self.batch_transforms and hasattr(self.task, "check"):
            self.task.check(batch)


def transformed(batch: Any, transforms: Sequence[Transform], training: bool) -> Any:
    """Pass a batch through each transform's `on_batch`."""
    for transform in transforms:
        batch = _returned(transform.on_batch(batch, training), transform, "batch")
    return batch


def _returned(value: Any, transform: Transform, name: str) -> Any:
    if value is None:
        raise ModelError(f"{type(transform).__name__}.on_{name} gave None. Return the {name}.")
    return value


def _as_output(result: Any, batch: Any) -> Output:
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
    return Output(loss, weight, output.reduction, output.prediction, output.target, output.logs)


def read_logs(logs: Mapping[str, Any]) -> dict[str, float]:
    """Bring a task's logs to the host."""
    for name, value in logs.items():
        if not isinstance(value, (int, float)) and getattr(value, "shape", None) not in ((), (1,)):
            raise ModelError(
                f"The task's log {name!r} is not one number, but {value!r:.60}. Take its mean."
            )
    return {name: float(value) for name, value in logs.items()}
