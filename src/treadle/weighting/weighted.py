"""Run a task, and fill in `Output.weight` with its loss's normalizer if the task did not."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from treadle.data import batch_length
from treadle.data.batch_ops import detached, size_in_bytes
from treadle.errors import DataError, ModelError
from treadle.internals.tracing import is_tracing
from treadle.metrics.loss_meter import TERM
from treadle.protocols import Output
from treadle.undo import Undo
from treadle.weighting import rules
from treadle.weighting.counts import Counts
from treadle.weighting.rule_finder import Observation, RuleFinder
from treadle.weighting.rules import Rule
from treadle.weighting.trials import no_saved_activations

DECLARED = Rule("declared")
# The log that marks an output without a loss, through transforms, compilers and ranks.
NO_LOSS = "<no loss>"
_TOTALS = ("total", "total_loss", "loss_total", "Loss")
Outputs = tuple[Any, Any]


class LossTask(ABC):
    """A task that runs the model and then a loss, so that the loss can be called separately.

    Attributes:
        declares: Whether it sets `Output.weight` itself.
        may_sum: False if the user declared the loss a mean.
    """

    declares = False
    may_sum = True

    def __call__(self, model: Any, batch: Any, /, **model_kwargs: Any) -> Output:
        return self.score(self.outputs(model, batch, **model_kwargs))

    @property
    def in_stages(self) -> bool:
        """Whether a call is exactly `outputs` followed by `score`. A subclass may override it."""
        return type(self).__call__ is LossTask.__call__

    @abstractmethod
    def outputs(self, model: Any, batch: Any, /, **model_kwargs: Any) -> Outputs:
        """Run the model, and return the loss's arguments: `(prediction, target)`."""

    @abstractmethod
    def score(self, outputs: Outputs) -> Output:
        """Call the loss on `(prediction, target)`."""

    def compared(self, outputs: Outputs) -> Outputs:
        """Return the prediction and the target as metrics take them."""
        return outputs


@dataclass
class CapturedOutput(Output):
    """An `Output` with its loss's detached arguments and value, from before any transform."""

    captured: Any = None


def with_captured(output: Output, captured: tuple[Outputs, Tensor]) -> CapturedOutput:
    """Return `output` as a `CapturedOutput`."""
    return CapturedOutput(
        output.loss, output.weight, output.reduction, output.prediction, output.target,
        output.logs, output.losses, captured,
    )  # fmt: skip


class WeightedTask:
    """A task in training or in evaluation, with the `Rule` by which its batches are weighted.

    Args:
        function: What the task runs in this stage.
        cast: Wraps a function in autocast.
        keywords: The model's keyword arguments.

    Attributes:
        rule: `DECLARED` if the task sets its own weight.
        staged: The task, if its loss can be called separately from the model.
        samples_in: Counts the samples in a batch that the data source has just yielded.
        learns: Whether an eager call runs trials while the rule is not settled.
        needs_loss: Whether `Output(None, ...)` is an error, as it is in training.
        reruns: Whether this rank may call the model without the other ranks.
        compares_counts: Whether to negate the weight, as a signal that a compiled step can return,
            when a count in `rule.others` has changed its ratio.
        kept_bytes: The loss's arguments are returned in a `CapturedOutput` up to this size.
        loss_override: Called with the loss's arguments in place of the loss, unless it returns
            `None`. Gradient caching uses it.
    """

    def __init__(
        self, model: nn.Module, task: Any, function: Callable[..., Any],
        cast: Callable[[Any], Any], keywords: dict[str, Any],
    ) -> None:  # fmt: skip
        self._model, self._task, self._keywords = model, task, keywords
        self._compute = cast(function)
        in_stages = function is task and isinstance(task, LossTask) and task.in_stages
        self.rule = DECLARED if in_stages and task.declares else Rule(settled=False)
        self.staged: LossTask | None = None
        if in_stages and not task.declares:
            self.staged, self._outputs = task, cast(task.outputs)
        self.samples_in: Callable[[Any], int | None] = _batch_length_or_none
        self.learns = self.reruns = self.needs_loss = True
        self.kept_bytes, self.compares_counts = 0, False
        self.loss_override: Callable[[Outputs], Output | None] | None = None
        forms = [function] if self._compute is function else [function, self._compute]
        self._finder = RuleFinder(
            model, [task, keywords], lambda outputs: _loss_of(self._call(None, outputs)),
            [partial(_loss_of_batch, form, model, keywords) for form in forms],
        )  # fmt: skip

    def agree(self, found: list[Rule]) -> None:
        """Adopt one rule, given those of all ranks."""
        self.rule = DECLARED if DECLARED in found else rules.agreed(found)

    def outputs(self, batch: Any) -> Outputs:
        """Run the model of a `staged` task, and return the loss's arguments."""
        return self._outputs(self._model, batch, **self._keywords)

    def __call__(self, batch: Any, given: Any) -> Output:
        """Return the weighted output for `batch`. `given` is that batch before the transforms."""
        if self.rule is DECLARED:
            result = self._compute(self._model, batch, **self._keywords)
            return as_output(result if self.needs_loss else _marked(result))
        learning = self.learns and not self.rule.settled and not is_tracing()
        if learning:
            outputs, reads = self._observed_outputs(batch)
        else:
            outputs = None if self.staged is None else self.outputs(batch)
        if outputs and self.loss_override and (output := self.loss_override(outputs)) is not None:
            return output
        others = self.rule.others if self.compares_counts else ()
        counts = Counts(None if learning else [self.rule.kind, *(each[0] for each in others)])
        if learning or self.rule.kind not in ("samples", "summed"):
            with counts:
                result = self._call(batch, outputs)
        else:
            result = self._call(batch, outputs)
        output, loss = as_output(result), _loss_of(result)
        if learning:
            rule = _single_call_rule(counts, result)
            observation = Observation(rule, batch, self.samples_in(given), outputs, reads)
            self._learn(observation, self.reruns, gradients=False)
        if output.weight is not None or output.reduction == "sum":
            return output
        kind, place = self.rule[:2]
        weight: Any = None if kind in ("samples", "summed") else counts.weight(kind, place, loss)
        for other_kind, other_place, ratio, _ in others if weight is not None else ():
            if (count := counts.weight(other_kind, other_place, loss)) is not None:
                diverged = abs(count - ratio * abs(weight)) > 1e-3 * count + 1e-6
                if other_kind in rules.DIVISIONS:  # Without targets, one is often clamped to 1.
                    diverged = diverged & (count + abs(weight) * ratio > 1.001 * ratio)
                # `-abs(weight)` if they diverged, without a branch on a tensor.
                weight = weight - diverged * (weight + abs(weight))
        output = Output(
            output.loss, weight, "sum" if kind == "summed" else "mean", output.prediction,
            output.target, output.logs, output.losses,
        )  # fmt: skip
        if self.kept_bytes and outputs and size_in_bytes(outputs) <= self.kept_bytes:
            return with_captured(output, (detached(outputs), output.loss.detach()))
        return output

    def probe(self, batch: Any, samples: int | None, gradients: bool) -> Output:
        """Find or recheck the rule on `batch`, and return its loss for the strategy to inspect.

        The caller undoes the model's side effects.
        """

        def observe() -> tuple[Observation, Tensor]:
            outputs, reads = self._observed_outputs(batch)
            # The loss may consume what the forward pass stored for it.
            with self._loss_state().trial(), Counts() as counts:
                result = self._call(batch, outputs)
            rule = _single_call_rule(counts, result)
            seen = Observation(rule, batch, samples, detached(outputs), reads)
            return seen, _loss_of(result).detach()

        try:
            with no_saved_activations():
                observation, loss = observe()
        except RuntimeError:  # The forward pass may call autograd.
            observation, loss = observe()
        self._learn(observation, True, gradients)
        return Output(loss)

    def _loss_state(self) -> Undo:
        """Snapshot the state of the user's loss, without what treadle's wrapper has learned."""
        held = vars(self.staged).values() if self.staged else ()
        return Undo([getattr(each, "function", each) for each in held], self._finder.device)

    def _observed_outputs(self, batch: Any) -> tuple[Outputs | None, bool]:
        """Return the outputs, and whether the model stored anything that the loss can reach."""
        if self.staged is None:
            return None, False
        before = self._loss_state()
        return self.outputs(batch), before.gained()

    def _call(self, batch: Any, outputs: Outputs | None) -> Any:
        if self.staged is None or outputs is None:
            result = self._compute(self._model, batch, **self._keywords)
        else:
            result = self.staged.score(outputs)
        return with_terms_summed(result if self.needs_loss else _marked(result))

    def _learn(self, observation: Observation, reruns: bool, gradients: bool) -> None:
        if observation.rule is DECLARED:
            self.rule = self.rule if self.rule.settled else DECLARED
            return
        rule = self._finder.learn(self.rule, observation, reruns, gradients)
        may_sum = getattr(self._task, "may_sum", True)
        self.rule = DECLARED if rule.kind == "summed" and not may_sum else rule


def _marked(result: Any) -> Any:
    """Give an output without a loss a zero, which as a sum needs no rule, and the `NO_LOSS` log."""
    if not isinstance(result, Output) or result.loss is not None:
        return result
    return replace(result, loss=torch.zeros(()), reduction="sum", logs=result.logs | {NO_LOSS: 1.0})


def _loss_of_batch(function: Any, model: nn.Module, keywords: Any, batch: Any) -> Tensor:
    return _loss_of(with_terms_summed(function(model, batch, **keywords)))


def _loss_of(result: Any) -> Tensor:
    return result.loss if isinstance(result, Output) else result


def _single_call_rule(counts: Counts, result: Any) -> Rule:
    output = as_output(result)
    declares = output.weight is not None or output.reduction == "sum"
    return DECLARED if declares else rules.from_single_call(counts, _loss_of(result))


def samples_for(weight: Any, samples: int | None, alone: bool) -> Any:
    """Return `weight`, or else the sample count. A batch `alone` in its update needs neither."""
    if weight is not None or samples is not None:
        return samples if weight is None else weight
    if alone:
        return 1
    raise DataError(
        "Batches are weighted by their samples, but this one's cannot be counted: its parts differ "
        "in length, or have none. Pass the count with td.Output(loss, weight=...) or "
        "td.Supervised(loss, weight=...), or let a DataLoader make the batches."
    )


def with_terms_summed(result: Any) -> Any:
    """Return a task's result. A loss that is a dict becomes its sum, and its terms become logs.

    If the dict has a `"loss"`, that is the total already. Its other entries may then be anything,
    such as an accuracy, so they are ordinary logs: not summed with the loss, nor better when lower.
    """
    terms: Any = _loss_of(result)
    if isinstance(terms, Tensor) or not isinstance(terms, Mapping):
        return result
    if not is_terms(terms):
        found = {name: getattr(term, "shape", type(term).__name__) for name, term in terms.items()}
        raise ModelError(
            f"The loss is a dict, so each entry must be a scalar tensor, but it has {found}. "
            "Return anything else in td.Output(loss, prediction=..., logs=...)."
        )
    if "loss" in terms:
        total, prefix = terms["loss"], ""
    else:
        if len(terms) > 1 and (totals := [name for name in terms if name in _TOTALS]):
            raise ModelError(
                f"A dict of losses is summed, which would add {totals[0]!r} to its own terms. Name "
                "the total 'loss', and the other entries are only logged."
            )
        total, prefix = reduce(torch.add, terms.values()), TERM
    logs = {f"{prefix}{k}": term.detach().reshape(()) for k, term in terms.items() if k != "loss"}
    output = result if isinstance(result, Output) else Output(total)
    return replace(output, loss=total, logs=output.logs | logs)


def is_terms(value: Any) -> bool:
    """Return whether `value` is a dict of losses: tensors of one number each."""
    terms = list(value.values()) if isinstance(value, Mapping) else []
    return len(terms) > 0 and all(isinstance(t, Tensor) and t.numel() == 1 for t in terms)


def as_output(result: Any) -> Output:
    """Return what a task returned as an `Output`, with a scalar loss of at least float32."""
    output = result if isinstance(result, Output) else Output(result)
    loss: Any = output.loss
    if not isinstance(loss, Tensor):
        if isinstance(loss, Mapping):
            return as_output(with_terms_summed(output))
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


def _batch_length_or_none(batch: Any) -> int | None:
    try:
        return batch_length(batch)
    except DataError:
        return None
