"""Run a task, and give its output the weight that it did not declare."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.data import batch_length
from treadle.data.mixed import Mixed
from treadle.data.rows import detached, differentiable, size_in_bytes
from treadle.engine.precision import floating_type
from treadle.engine.undo import Undo
from treadle.engine.weighting import rules
from treadle.engine.weighting.counts import Counts
from treadle.engine.weighting.rules import Rule
from treadle.engine.weighting.trials import Trials, forgetting
from treadle.errors import DataError, ModelError
from treadle.internals import is_norm_layer
from treadle.internals.tracing import is_tracing
from treadle.nested import leaves, map_leaves
from treadle.protocols import Output

# A relative difference that is more than rounding, or an epsilon in a divisor, would explain.
TOLERANCE, TF32_TOLERANCE, HALF_TOLERANCE = 1e-4, 2e-3, 3e-2
# Only so many bytes of outputs are tried, and of weights have their gradients compared.
TRIED_BYTES = 2**26
# After so many batches in which just one part had anything to score, a rule that fits is taken.
MOST_VAGUE_TRIALS = 8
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
        reruns: Whether this rank may call the model, or differentiate it, by itself.
        kept_bytes: Outputs up to this size come back as `Evidence`.
        stand_in: Returns the loss of a batch's outputs in place of the task, or `None`.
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
        self.kept_bytes = self._vague = 0
        self.stand_in: Callable[[Outputs], Output | None] | None = None

    @property
    def _device(self) -> torch.device:
        return next(self._model.parameters(), torch.empty(0)).device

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
        outputs = None if self.staged is None else self.outputs(batch)
        if outputs and self.stand_in and (output := self.stand_in(outputs)) is not None:
            return output
        learning = self.learns and not self.rule.settled and not is_tracing()
        counts = Counts(None if learning else self.rule.kind)
        if learning or self.rule.kind not in ("samples", "summed"):
            with counts:
                result = self._call(batch, outputs)
        else:
            result = self._call(batch, outputs)
        output, loss = as_output(result), _loss_of(result)
        if learning:
            self._learn(_glance(counts, result), batch, outputs, self.samples_in(given), False)
        if output.weight is not None or output.reduction == "sum":
            return output
        kind, place = self.rule[:2]
        weight = None if kind in ("samples", "summed") else counts.weight(kind, place, loss)
        output = Output(
            output.loss, weight, "sum" if kind == "summed" else "mean", output.prediction,
            output.target, output.logs, output.losses,
        )  # fmt: skip
        if self.kept_bytes and outputs and size_in_bytes(outputs) <= self.kept_bytes:
            return with_evidence(output, (detached(outputs), output.loss.detach()))
        return output

    def probe(self, batch: Any, samples: int | None) -> None:
        """Settle the rule on `batch`, or check it again. The caller undoes what the model does."""

        def glance() -> tuple[Rule, Outputs | None]:
            outputs = None if self.staged is None else self.outputs(batch)
            with Counts() as counts:
                result = self._call(batch, outputs)
            return _glance(counts, result), detached(outputs)

        try:
            with forgetting():
                rule, outputs = glance()
        except RuntimeError:  # The model may differentiate as it runs.
            rule, outputs = glance()
        self._learn(rule, batch, outputs, samples, True)

    def _call(self, batch: Any, outputs: Outputs | None) -> Any:
        if self.staged is None or outputs is None:
            return self._compute(self._model, batch, **self._keywords)
        return self.staged.score(outputs)

    def _learn(
        self, glance: Rule, batch: Any, outputs: Outputs | None, samples: int | None,
        gradients: bool,
    ) -> None:  # fmt: skip
        known, rule, draws = self.rule, None, False
        tries = glance.settled and glance is not DECLARED
        own = self._loss_trials(outputs, samples) if tries and outputs else None
        for trials, *tolerances in self._trials(batch, own, samples, gradients) if tries else ():
            draws |= trials.drew_apart
            if (rule := rules.by_arithmetic(trials, known, *tolerances)) is not None:
                break
        # With other draws in each call, the large batch is no one number either.
        rule = rule or (glance._replace(assumed=False) if draws else glance)
        if rule.kind == "summed" and not getattr(self._task, "may_sum", True):
            rule = Rule()
        if own is not None and own.reads_activations:
            rule = rule._replace(reads_activations=True)
        self._vague += rule.checked and not rule.settled
        if self._vague >= MOST_VAGUE_TRIALS and rule.checked:
            rule = rule._replace(settled=True)
        if not known.settled or (rule.checked and rule.settled and known.splits):
            self.rule = rule

    def _trials(
        self, batch: Any, own: Trials | None, samples: int | None, gradients: bool
    ) -> Iterator[tuple[Trials, float, float]]:
        """Yield trials with their tolerances, the cheapest and the most telling first."""
        tolerance = TOLERANCE if self._device.type == "cpu" else TF32_TOLERANCE
        # Parts of the outputs are no parts of the activations that a loss reads from the model.
        # Without gradients those leave no mark, so a loss that can reach the model waits too.
        waits = own is not None and (
            own.reads_activations or (not gradients and own.undo.reaches(self._model))
        )
        if own is not None and not waits:
            yield own, tolerance, 10 * tolerance
        if samples and (self.reruns or gradients):
            yield from self._model_trials(batch, samples, gradients, tolerance)
        if own is not None and waits:
            yield own, tolerance, 10 * tolerance

    def _loss_trials(self, outputs: Outputs, samples: int | None) -> Trials | None:
        # Mixup's partners have the same targets, but only in the whole batch.
        prediction, target = detached(map_leaves(lambda mixed: mixed.own, outputs, Mixed))
        with torch.inference_mode(False):
            tried = map_leaves(lambda t: differentiable(t.clone()), prediction), target
        # Outputs may have a row for each token or node.
        rows = {len(tensor) for tensor in leaves(tried) if tensor.ndim}
        count, undo = rows.pop() if len(rows) == 1 else samples, Undo([self._task], self._device)
        if not count or not undo.complete:
            return None
        most = max(2, count * TRIED_BYTES // max(size_in_bytes(tried), 1))
        inputs = [tensor for tensor in leaves(tried[0]) if tensor.requires_grad]
        return Trials(
            lambda some: _loss_of(self._call(None, some)), tried, count, most, undo, inputs
        )

    def _model_trials(
        self, batch: Any, samples: int, gradients: bool, tolerance: float
    ) -> Iterator[tuple[Trials, float, float]]:
        def loss_of(some: Any) -> Tensor:
            return _loss_of(self._call(some, None))

        if self._precision != "fp32" or floating_type(self._model).itemsize < 4:
            tolerance = HALF_TOLERANCE
        elif self.rule.checked:  # Among many checks, rounding will flip a ReLU or a route.
            tolerance *= 10
        weights = [p for p in self._model.parameters() if p.requires_grad]
        compares = gradients and self.reruns and samples > 1
        ways = [(weights, False)] * (compares and size_in_bytes(weights) <= TRIED_BYTES)
        # Not every kernel's dropout can be repeated sample by sample, so eval mode comes second.
        for everything in (False, True) if self._model.training else (False,):
            for inputs, forgets in [*ways, ([], True), ([], False)]:
                with uncoupled(self._model, everything):
                    undo = Undo([self._model, self._task, self._keywords, batch], self._device)
                    if not undo.complete:
                        return
                    trials = Trials(loss_of, batch, samples, samples, undo, inputs, forgets)
                trials.pure = False  # Only a call of the loss by itself can show that.
                yield trials, tolerance, max(0.05, 10 * tolerance)
                if trials.made:
                    break


def _loss_of(result: Any) -> Tensor:
    return result.loss if isinstance(result, Output) else result


def _glance(counts: Counts, result: Any) -> Rule:
    output = as_output(result)
    declares = output.weight is not None or output.reduction == "sum"
    return DECLARED if declares else rules.at_a_glance(counts, _loss_of(result))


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
