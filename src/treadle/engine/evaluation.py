"""Score and predict whole sets, leaving the model as it was."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from treadle.compile.evaluation import run_pass
from treadle.data import Source
from treadle.data.async_to_host import MOST_VALUES, AsyncToHost
from treadle.distributed.evaluation import DistributedEvaluation
from treadle.engine.error_hints import holds_non_finite
from treadle.engine.eval_batch_size import is_row_wise
from treadle.engine.eval_mode import evaluating
from treadle.engine.forward import Forward
from treadle.engine.logs import read_logs, scalars, send
from treadle.engine.parts import Parts
from treadle.errors import ModelError, TreadleWarning
from treadle.metrics import MetricSet
from treadle.metrics.loss_meter import LossMeter
from treadle.nested import map_leaves
from treadle.predict.concat_outputs import Concatenator
from treadle.predict.sample_axis import find_samples
from treadle.protocols import Output, Stage, Task
from treadle.randomness import derive_seed
from treadle.weighting.weighted import samples_for


def evaluate(
    parts: Parts,
    forward: Forward,
    source: Source,
    metrics: MetricSet,
    stage: Stage,
    passes: int = 1,
) -> dict[str, Any]:
    """Give the loss, the metrics and the task's logs over all of `source`.

    With `forward.per_sample`, `"losses"` is an array with the loss of each sample. `passes` is how
    often the set is planned to be scored.
    """
    status, task, layout = parts.status, forward.task, parts.layout
    tally, losses, scoring = LossMeter(), Concatenator(), bool(metrics)
    metrics.reset()
    weighted, alone = forward.evaluation, source.batches == 1 and layout.group.world_size == 1
    weighted.samples_in, weighted.reruns = source.samples_in, not layout.sharded
    weighted.learns = not alone
    apart = layout.group.world_size > 1 and not hasattr(task, "finish_evaluation")
    shares = DistributedEvaluation(weighted, source, layout.group) if apart else None

    def score(batch: Any, output: Output) -> Output:
        if shares is not None:
            output = shares.of_whole_batch(output, batch)
        samples = source.samples_in(batch) if output.weight is None or forward.per_sample else None
        weight = samples_for(output.weight, samples, alone)
        each = _sample_losses(output, samples) if forward.per_sample else None
        compared = (map_leaves(_kept, output.prediction), output.target) if scoring else None
        kept = batch, output.reduction == "sum", compared
        backlog.add(kept, output.loss, weight, output.logs, each)
        return output

    def read(kept: tuple[Any, ...], loss: Any, weight: Any, logs: Any, each: Any) -> None:
        (batch, summed, compared), loss, weight = kept, loss.item(), float(weight)
        if not math.isfinite(loss):
            forward.check(batch)
            if weight and (math.isfinite(tally.loss) or not tally.weight):
                _warn_of_missing_values(batch, stage)
        pool((loss, weight, summed, logs and read_logs(logs)), compared, each)

    def count(summary: tuple[Any, ...], compared: Any, each: Tensor | None) -> None:
        tally.add(*summary)
        if compared is not None:
            _compare(metrics, *compared)
        if each is not None:
            losses.add(each, len(each))

    backlog = AsyncToHost(read, parts.device, layout.group.world_size > 1)
    with layout.group.together(), _in_stage(parts, stage):
        parts.events.emit("before_evaluate")
        # The same draws every time, so that scores differ only because the weights do.
        with evaluating(parts, layout.group.rank_seed(derive_seed(parts.seed, "evaluate"))):
            if hasattr(task, "start_evaluation"):
                layout.run(task.start_evaluation, parts.model)
            with source.pooled(count) as pool:
                run_pass(parts, forward, source, forward, score, passes)
                backlog.flush()
            found = {**tally.everything, **metrics.compute()}
            found = {"loss": tally.loss} | {k: v for k, v in found.items() if k != "loss"}
            if hasattr(task, "finish_evaluation"):
                more = layout.run(task.finish_evaluation, parts.model, scalars(found))
                found |= read_logs(more or {})
        found = layout.group.broadcast(lambda: found)  # So that all decide alike, to the last bit.
        results: dict[str, Any] = scalars(found)
        prefix = "" if stage == "evaluate" else f"{stage}_"
        status.metrics = status.metrics | {prefix + name: v for name, v in results.items()}
        if stage == "valid":
            _check_declared(task, results, tally.weight)
        if prefix:
            send(parts.events, prefix, found)
        parts.events.emit("after_evaluate")
    return results | {"losses": losses.join()} if forward.per_sample else results


def _kept(prediction: Tensor) -> Tensor:
    """Metrics read a small prediction later, when the model may have filled its memory again."""
    return prediction.clone() if prediction.numel() < MOST_VALUES else prediction


def _sample_losses(output: Output, samples: int | None) -> Tensor:
    if output.losses is None and samples != 1:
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


def predict(
    parts: Parts,
    forward: Forward,
    source: Source,
    predictor: Callable[[Any], tuple[Any, Any]],
    seed: int,
) -> tuple[Any, Any]:
    """Give the predictions and the targets that `predictor` finds in each batch, in NumPy."""
    predictions, targets, group = Concatenator(), Concatenator(), parts.layout.group

    def collect(batch: Any, found: tuple[Any, Any]) -> Any:
        backlog.add(source.samples_in(batch) or 0, *found)  # Unknown: join along the first axis.
        return found[0]

    def keep(rows: int, prediction: Any, target: Any) -> None:
        predictions.add(prediction, rows)
        if target is not None:
            targets.add(target, rows)

    # Seeding takes as long as a small model does for one row.
    may_draw = not (source.in_memory and is_row_wise(parts, forward))
    with (
        group.together(),
        _in_stage(parts, "predict"),
        evaluating(parts, group.rank_seed(seed) if may_draw else None),
    ):
        with source.pooled(keep) as pool:
            backlog = AsyncToHost(pool, parts.device, group.world_size > 1)
            run_pass(parts, forward, source, forward.cast(predictor), collect)
            backlog.flush()
        find_samples(parts, forward, source, predictor, predictions, targets)
    return predictions.join(), targets.join() if len(targets) == len(predictions) else None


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
def _in_stage(parts: Parts, stage: Stage) -> Iterator[None]:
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
