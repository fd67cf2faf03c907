"""Run a task, and give its output the weight that it did not declare."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from treadle.data import batch_length
from treadle.data.mixed import Mixed
from treadle.engine.precision import floating_type
from treadle.engine.undo import Undo
from treadle.engine.weighting import rules
from treadle.engine.weighting.counts import Counts
from treadle.engine.weighting.rows import detached, size_in_bytes
from treadle.engine.weighting.rules import Rule
from treadle.errors import DataError, ModelError
from treadle.internals import is_norm_layer
from treadle.internals.tracing import is_tracing
from treadle.nested import leaves, map_leaves
from treadle.protocols import Output

# A relative difference that is more than rounding, or an epsilon in a divisor, would explain.
TOLERANCE, TF32_TOLERANCE, HALF_TOLERANCE = 1e-4, 2e-3, 3e-2
DECLARED = Rule("declared")
Outputs = tuple[Any, Any]


class LossTask(ABC):
    """A task that runs the model and then a loss, which can therefore be called by itself.

    Attributes:
        declares: Whether its outputs say what they are a mean over.
        may_sum: False if the user has said that the loss is a mean.
    """

    declares = False
    may_sum = True

    def __call__(self, model: Any, batch: Any, /, **model_kwargs: Any) -> Output:
        return self.score(self.outputs(model, batch, **model_kwargs))

    @property
    def in_stages(self) -> bool:
        """Whether a call is `outputs` and then `score`. A subclass may do more."""
        return type(self).__call__ is LossTask.__call__

    @abstractmethod
    def outputs(self, model: Any, batch: Any, /, **model_kwargs: Any) -> Outputs:
        """Return what the loss takes: the prediction and the target."""

    @abstractmethod
    def score(self, outputs: Outputs) -> Output:
        """Call the loss."""

    def compared(self, outputs: Outputs) -> Outputs:
        """Return the prediction and the target as metrics take them."""
        return outputs


@dataclass
class Evidence(Output):
    """An output with what its loss took and gave, before any transform and without a graph."""

    evidence: Any = None


def with_evidence(output: Output, evidence: tuple[Outputs, Tensor]) -> Evidence:
    """Return `output`, with its evidence."""
    return Evidence(
        output.loss, output.weight, output.reduction, output.prediction, output.target,
        output.logs, output.losses, evidence,
    )  # fmt: skip


class WeightedTask:
    """A task in training or in evaluation, with the rule by which its batches add up.

    Args:
        function: What the task runs in this stage.
        cast: Puts a function under autocast.
        precision: The name of the precision that the model computes in.

    Attributes:
        staged: The task, if its loss can be called by itself.
        samples_in: Counts the samples in a batch that the data has just yielded.
        learns: Whether an eager call tries the loss, if the rule is not settled.
        reruns: Whether the model may be called for a trial.
        kept_bytes: Outputs up to this size come back as `Evidence`.
        stand_in: Returns the loss of a batch's outputs in place of the task, or `None`.
        doubts: Whether the rule is due to be checked again.
    """

    def __init__(
        self, model: nn.Module, task: Any, function: Callable[..., Any],
        cast: Callable[[Any], Any], keywords: dict[str, Any], precision: str,
    ) -> None:  # fmt: skip
        self._model, self._task, self._keywords = model, task, keywords
        self._precision = precision
        self._compute = cast(function)
        known = function is task and isinstance(task, LossTask)
        self.rule = DECLARED if known and task.in_stages and task.declares else Rule(settled=False)
        self.staged: LossTask | None = None
        if known and task.in_stages and not task.declares:
            self.staged, self._outputs = task, cast(task.outputs)
        self.samples_in: Callable[[Any], int | None] = _rows_of
        self.learns = self.reruns = True
        self.doubts = False
        self.kept_bytes = 0
        self.stand_in: Callable[[Outputs], Output | None] | None = None

    def agree(self, found: list[Rule]) -> None:
        """Take the one rule for ranks that have each found their own."""
        self.rule = DECLARED if DECLARED in found else rules.agreed(found)

    def outputs(self, batch: Any) -> Outputs:
        """Return what the loss of a `staged` task takes."""
        return self._outputs(self._model, batch, **self._keywords)

    def __call__(self, batch: Any, given: Any) -> Output:
        """Return the output for `batch`, which the transforms made of `given`."""
        if self.rule is DECLARED:
            return as_output(self._compute(self._model, batch, **self._keywords))
        outputs = None
        if self.staged is None:
            call = partial(self._compute, self._model, batch, **self._keywords)
        else:
            outputs = self.outputs(batch)
            if self.stand_in is not None and (output := self.stand_in(outputs)) is not None:
                return output
            call = partial(self.staged.score, outputs)

        learning = self.learns and (self.doubts or not self.rule.settled) and not is_tracing()
        counts = Counts(None if learning else self.rule.kind)
        if learning or self.rule.kind not in ("samples", "summed"):
            with counts:
                result = call()
        else:
            result = call()
        output = as_output(result)
        if output.weight is not None or output.reduction == "sum":
            if learning:
                self.rule, self.doubts = DECLARED, False
            return output
        loss = result.loss if isinstance(result, Output) else result
        if learning:
            self._learn(counts, loss, batch, outputs, self.samples_in(given))
        kind, index = self.rule[:2]
        weight = None if kind in ("samples", "summed") else counts.weight(kind, index, loss)
        output = Output(
            output.loss, weight, "sum" if kind == "summed" else "mean", output.prediction,
            output.target, output.logs, output.losses,
        )  # fmt: skip
        if self.kept_bytes and outputs and size_in_bytes(outputs) <= self.kept_bytes:
            return with_evidence(output, (detached(outputs), output.loss.detach()))
        return output

    def _learn(
        self, counts: Counts, loss: Tensor, batch: Any, outputs: Outputs | None, samples: int | None
    ) -> None:
        rule = rules.provisional(counts, loss)
        if rule is None and outputs is not None:
            rule = self._try_loss(outputs, samples, loss.device)
        if rule is None and self.reruns and samples:
            rule = self._try_model(batch, samples, loss.device)
        if rule is not None and rule.kind == "summed" and not getattr(self._task, "may_sum", True):
            rule = Rule()
        if not self.rule.settled:
            self.rule = rule or rules.by_construction(counts, loss)
        elif rule is not None and rule.settled:
            self.rule = rule
        self.doubts = False

    def _try_loss(self, outputs: Outputs, samples: int | None, device: torch.device) -> Rule | None:
        task, undo = self.staged, Undo([self._task], device)
        assert task is not None
        # Its partners' targets are the same ones, but only in the whole batch.
        outputs = detached(map_leaves(lambda mixed: mixed.own, outputs, Mixed))
        # Outputs may have a row for each token or node.
        rows = {len(tensor) for tensor in leaves(outputs) if tensor.ndim}
        count = rows.pop() if len(rows) == 1 else samples
        if not count or not undo.complete:
            return None
        tolerance = TOLERANCE if device.type == "cpu" else TF32_TOLERANCE
        return rules.by_arithmetic(
            lambda some: task.score(some).loss, outputs, count, undo, tolerance, outputs=True
        )

    def _try_model(self, batch: Any, samples: int, device: torch.device) -> Rule | None:
        def loss_of(some: Any) -> Tensor:
            result = self._compute(self._model, some, **self._keywords)
            return result.loss if isinstance(result, Output) else result

        tolerance = TOLERANCE if device.type == "cpu" else TF32_TOLERANCE
        if self._precision != "fp32" or floating_type(self._model).itemsize < 4:
            tolerance = HALF_TOLERANCE
        # Not every kernel's dropout can be repeated sample by sample, so eval mode comes second.
        for everything in (False, True) if self._model.training else (False,):
            with uncoupled(self._model, everything):
                undo = Undo([self._model, self._task, self._keywords, batch], device)
                rule = undo.complete and rules.by_arithmetic(
                    loss_of, batch, samples, undo, tolerance, outputs=False
                )
            if rule:
                return rule
        return None


@contextmanager
def uncoupled(model: nn.Module, everything: bool = False) -> Iterator[None]:
    """Keep normalisation layers, or all, from acting as in training. No `train` method runs."""
    modules = [m for m in model.modules() if m.training and (everything or is_norm_layer(m))]
    for module in modules:
        module.training = False
    try:
        yield
    finally:
        for module in modules:
            module.training = True


def samples_for(weight: Any, samples: int | None, alone: bool) -> Any:
    """Return `weight`, or for `None` the samples. For a batch `alone`, any number will do."""
    if weight is not None or samples is not None:
        return samples if weight is None else weight
    if alone:
        return 1
    raise DataError(
        "Batches are weighted by their samples, but this one's cannot be counted: its parts differ "
        "in length, or have none. Give the count with td.Output(loss, weight=...) or "
        "td.Supervised(loss, weight=...), or let a DataLoader make the batches."
    )


def as_output(result: Any) -> Output:
    """Return what a task returned as an `Output`, with a scalar loss of at least float32."""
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
    if loss is output.loss:
        return output
    return Output(
        loss, output.weight, output.reduction, output.prediction, output.target, output.logs,
        output.losses,
    )  # fmt: skip


def _rows_of(batch: Any) -> int | None:
    try:
        return batch_length(batch)
    except DataError:
        return None
