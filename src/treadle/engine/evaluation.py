"""Score a whole set, leaving the model as it was."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.data import Source
from treadle.data.async_to_host import MOST_VALUES, AsyncToHost
from treadle.data.memory import MemorySource
from treadle.engine.error_hints import explain_error, holds_non_finite
from treadle.engine.eval_batch_size import evaluation_batches
from treadle.engine.eval_mode import evaluating
from treadle.engine.forward import Forward
from treadle.engine.parts import Parts
from treadle.engine.runner import Compute, warm_allocator
from treadle.errors import ModelError, TreadleWarning
from treadle.metrics import MetricSet
from treadle.metrics.logs import read_logs, scalars
from treadle.metrics.loss_meter import LossMeter
from treadle.nested import map_leaves
from treadle.protocols import Output, Stage, Task
from treadle.randomness import derive_seed, seeded
from treadle.weighting.weighted import NO_LOSS, samples_for


def evaluate(
    parts: Parts,
    forward: Forward,
    source: Source,
    metrics: MetricSet,
    stage: Stage,
    passes: int = 1,
    set_name: str = "",
) -> dict[str, Any]:
    """Return the loss, the metrics and the task's logs over all of `source`.

    With `forward.per_sample`, `"losses"` is an array with the loss of each sample. `passes` is how
    often the set is planned to be scored. `set_name` is that of one of several validation sets.
    """
    status, task, strategy, group = parts.status, forward.task, parts.strategy, parts.group
    meter, scoring = LossMeter(), bool(metrics)
    losses: list[Tensor] = []
    metrics.reset()
    weighted, alone = forward.evaluation, source.batches == 1 and group.world_size == 1
    weighted.samples_in, weighted.reruns = source.samples_in, strategy.whole_model
    weighted.learns, weighted.needs_loss = not alone, False
    numbers = itertools.count()
    whole_batch_loss = strategy.whole_batch_loss(weighted, source)

    def score(batch: Any, output: Output) -> Output:
        if whole_batch_loss is not None:
            output = whole_batch_loss(output, batch)
        samples = source.samples_in(batch) if output.weight is None or forward.per_sample else None
        weight = samples_for(output.weight, samples, alone)
        each = _sample_losses(output, samples) if forward.per_sample else None
        compared = (map_leaves(_kept, output.prediction), output.target) if scoring else None
        kept = batch, output.reduction == "sum", compared
        called = _call_functions(parts, forward, metrics, batch, next(numbers))
        to_host.add(kept, output.loss, weight, output.logs, (each, called))
        return output

    def read(kept: tuple[Any, ...], loss: Any, weight: Any, logs: Any, more: Any) -> None:
        (batch, summed, compared), loss, weight = kept, loss.item(), float(weight)
        if not math.isfinite(loss):
            forward.check(batch)
            if weight and (math.isfinite(meter.loss) or not meter.weight):
                _warn_of_missing_values(batch, stage)
        pool((loss, weight, summed, logs and read_logs(logs)), compared, *more)

    def count(summary: tuple[Any, ...], compared: Any, each: Any, called: list[Any]) -> None:
        meter.add(*summary)
        if called:
            metrics.update_from_model(called)
        if compared is not None:
            _compare(metrics, *compared)
        if each is not None:
            losses.append(each.to(torch.promote_types(each.dtype, torch.float32), copy=True))

    to_host = AsyncToHost(read, parts.device, group.world_size > 1)
    with group.together(), in_stage(parts, stage):
        parts.events.emit("before_evaluate")
        # The same draws every time, so that scores differ only because the weights do.
        with evaluating(parts, strategy.data_group.rank_seed(derive_seed(parts.seed, "evaluate"))):
            if hasattr(task, "start_evaluation"):
                strategy.call_model(task.start_evaluation, parts.model)
            with source.pooled(count) as pool:
                run_pass(parts, forward, source, forward, score, passes, bool(metrics.functions))
                to_host.flush()
            found = forward.summarize({**meter.everything, **metrics.compute()})
            found = {"loss": meter.loss} | {k: v for k, v in found.items() if k != "loss"}
            if found.pop(NO_LOSS, None):
                del found["loss"]
            elif not meter.weight and math.isnan(meter.loss):
                message = "No target of this set counts, so its loss is NaN. Check its labels."
                warnings.warn(message, TreadleWarning, stacklevel=2)
            if hasattr(task, "finish_evaluation"):
                more = strategy.call_model(task.finish_evaluation, parts.model, scalars(found))
                found |= read_logs(more or {})
        found = group.broadcast(lambda: found)  # So that all decide alike, to the last bit.
        if not found:
            raise ModelError(
                "No loss was given, the model or task does not return one, and there are no "
                "metrics. Pass one, as in td.Trainer(model, F.cross_entropy), or pass metrics."
            )
        results: dict[str, Any] = scalars(found)
        prefix = column_prefix(stage, set_name)
        status.metrics = status.metrics | {prefix + name: v for name, v in results.items()}
        if stage == "valid":
            _check_declared(task, results, meter.weight)
        if prefix:
            parts.events.log_all(prefix, found)
        parts.events.emit("after_evaluate")
    results |= {name: value for name, value in found.items() if isinstance(value, np.ndarray)}
    return (
        results | {"losses": torch.cat(losses).numpy(force=True)} if forward.per_sample else results
    )


def column_prefix(stage: Stage, set_name: str = "") -> str:
    """Return how the names of a stage's results begin, such as `valid_` or `valid_news/`."""
    return "" if stage == "evaluate" else f"{stage}_{set_name}/" if set_name else f"{stage}_"


def _call_functions(
    parts: Parts, forward: Forward, metrics: MetricSet, batch: Any, number: int
) -> list[Any]:
    """Return what each `ModelMetric`'s function makes of a batch."""
    if not metrics.functions:
        return []
    group = parts.strategy.data_group
    # The ranks of a sharded model must call it equally often, which generating text would not.
    # So each of them runs every rank's batch.
    batches = {group.rank: batch}
    if not parts.strategy.whole_model:
        batches = dict(enumerate(map_leaves(lambda t: t.to(parts.device), group.all_gather(batch))))

    def call(function: Any, rank: int) -> Any:
        # Its draws are its own, so that adding a metric changes no other result.
        with seeded(derive_seed(parts.seed, "metric", number, rank), parts.device):
            given = forward.transform(batches[rank], False)
            result = parts.strategy.call_model(forward.cast(function), parts.model, given)
        return map_leaves(lambda tensor: tensor.detach().clone(), result)

    return [{at: call(each, at) for at in batches}[group.rank] for each in metrics.functions]


def _kept(prediction: Tensor) -> Tensor:
    """Metrics read a small prediction later, when the model may have filled its memory again."""
    return prediction.clone() if prediction.numel() < MOST_VALUES else prediction


def _sample_losses(output: Output, samples: int | None) -> Tensor:
    if output.losses is None and (samples != 1 or NO_LOSS in output.logs):
        raise ModelError(
            "per_sample=True, but the loss is not one of torch's, and the task gave no loss for "
            "each sample. Pass batch_size=1, or return td.Output(loss, losses=...) from a task."
        )
    losses = output.loss if output.losses is None else output.losses
    if samples is not None and losses.numel() != samples:
        raise ModelError(
            f"The task's losses have shape {tuple(losses.shape)}, but the batch has {samples} "
            "samples. Give one number for each."
        )
    return losses.reshape(-1)


def _check_declared(task: Task, results: dict[str, float], weight: float) -> None:
    """A monitor would wait for ever on a metric that never comes."""
    missing = [name for name in getattr(task, "metric_directions", ()) if name not in results]
    if missing and weight:
        raise ModelError(
            f"The task declares the metrics {missing}, but validation gave {list(results)}. "
            "Return them from finish_evaluation."
        )


def run_pass(
    parts: Parts,
    forward: Forward,
    source: Source,
    compute: Compute,
    take: Callable[[Any, Any], Any],
    passes: int = 1,
    calls_user_code: bool = False,
) -> None:
    """Call `take(batch, compute(batch))` for each batch, and show callbacks what that returns.

    Args:
        passes: How many passes over `source` are planned in all, this one included.
        calls_user_code: Whether `take` does, and so may change what a compiled pass relies on.
    """
    status, events, call = parts.status, parts.events, parts.strategy.call_model
    batches, count = evaluation_batches(parts, forward, source)
    undisturbed = isinstance(source, MemorySource) and not events.listeners["after_batch"]
    undisturbed &= not calls_user_code
    stage = str(status.stage)
    if not hasattr(forward.task, "preprocess"):
        compute = parts.runners.for_evaluation(compute, forward, stage, count, passes, undisturbed)
    warm_allocator()
    with closing(batches):
        for index, batch in enumerate(batches):
            status.batch = batch
            try:
                status.output = take(batch, call(compute, batch))
            except Exception as error:
                explain_error(error, forward, [batch], index == 0, status.stage)
            if events.listeners["after_batch"]:
                events.emit("after_batch")


def feed(metrics: MetricSet, output: Output) -> None:
    """Show one batch's output to the metrics."""
    if metrics:
        _compare(metrics, map_leaves(_kept, output.prediction), output.target)


def _compare(metrics: MetricSet, prediction: Any, target: Any) -> None:
    if prediction is None or target is None:
        raise ModelError(
            f"The metrics {metrics.names} need a prediction and a target, but the task gave "
            f"no {'prediction' if prediction is None else 'target'}. Return "
            "td.Output(loss, prediction=..., target=...), or leave the metrics out."
        )
    metrics.update(prediction, target)


@contextmanager
def in_stage(parts: Parts, stage: Stage) -> Iterator[None]:
    status = parts.status
    before = status.stage, status.batch, status.output
    status.stage = stage
    try:
        yield
    finally:
        status.stage, status.batch, status.output = before


def _warn_of_missing_values(batch: Any, stage: Stage) -> None:
    if holds_non_finite(batch):
        warnings.warn(
            f"`{'valid' if stage == 'valid' else 'data'}` holds NaN or infinite values, so its "
            "loss is not finite. Fill or drop those rows.",
            TreadleWarning,
            stacklevel=2,
        )
