"""Score and predict whole sets, leaving the model as it was."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from treadle.data import Source, batch_length
from treadle.engine.failures import explain_error, holds_non_finite
from treadle.engine.forward import Forward
from treadle.engine.joining import join_batches
from treadle.engine.logs import read_logs, scalars, send
from treadle.engine.modes import in_eval_mode
from treadle.engine.parts import Parts
from treadle.engine.tally import Tally
from treadle.errors import DataError, ModelError, TreadleWarning
from treadle.metrics import MetricSet
from treadle.metrics.pieces import widen
from treadle.nested import map_leaves
from treadle.parallel.shards import is_sharded
from treadle.protocols import Output, Stage, Task
from treadle.randomness import derive_seed, seeded


def evaluate(
    parts: Parts, forward: Forward, source: Source, metrics: MetricSet, stage: Stage
) -> dict[str, Any]:
    """Give the loss, the metrics and the task's logs over all of `source`.

    With `forward.per_sample`, `"losses"` is an array with the loss of each sample.
    """
    status, task, layout = parts.status, forward.task, parts.layout
    tally = Tally()
    losses = []
    metrics.reset()

    def score(batch: Any) -> Output:
        output = forward(batch, False)
        loss = output.loss.item()  # Waits for the device.
        weight = float(output.weight)  # type: ignore[arg-type]
        if not math.isfinite(loss):
            forward.check(batch)
            if weight and (math.isfinite(tally.loss) or not tally.weight):
                _warn_of_missing_values(batch, stage)
        each = _sample_losses(output, batch_length(batch)) if forward.per_sample else None
        scored = Output(output.loss, prediction=output.prediction, target=output.target)
        summary = loss, weight, output.reduction == "sum", read_logs(output.logs)
        pool(summary, scored if metrics else None, each)
        return output

    def count(summary: tuple[Any, ...], scored: Output | None, each: Tensor | None) -> None:
        tally.add(*summary)
        if scored is not None:
            feed(metrics, scored)
        if each is not None:
            losses.append(each)

    with layout.group.together(), _in_stage(parts, stage):
        parts.events.emit("before_evaluate")
        # The same draws every time, so that scores differ only because the weights do.
        with outside_training(parts, layout.group.own_seed(derive_seed(parts.seed, "evaluate"))):
            if hasattr(task, "start_evaluation"):
                layout.run(task.start_evaluation, parts.model)
            with source.pooled(count) as pool:
                _each_batch(parts, forward, source, score)
            found = {**tally.everything, **metrics.compute()}
            found = {"loss": tally.loss} | {k: v for k, v in found.items() if k != "loss"}
            if hasattr(task, "finish_evaluation"):
                more = layout.run(task.finish_evaluation, parts.model, scalars(found))
                found |= read_logs(more or {})
        found = layout.group.from_main(lambda: found)  # So that all decide alike, to the last bit.
        results: dict[str, Any] = scalars(found)
        prefix = "" if stage == "evaluate" else f"{stage}_"
        status.metrics = status.metrics | {prefix + name: v for name, v in results.items()}
        if stage == "valid":
            _check_declared(task, results, tally.weight)
        if prefix:
            send(parts.events, prefix, found)
        parts.events.emit("after_evaluate")
    return results | {"losses": widen(torch.cat(losses)).numpy()} if losses else results


def _sample_losses(output: Output, samples: int) -> Tensor:
    if output.losses is None and samples != 1:
        raise ModelError(
            "per_sample=True, but the loss is not one of torch's, and the task gave no loss for "
            "each sample. Pass batch_size=1, or return td.Output(loss, losses=...) from a task."
        )
    losses = output.loss if output.losses is None else output.losses
    if losses.numel() != samples:
        raise ModelError(
            f"The task's losses have shape {tuple(losses.shape)}, but the batch has {samples} "
            "samples. Give one number for each."
        )
    return _to_host(losses).reshape(samples)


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
    predictions, targets, rows = [], [], []
    autocast = parts.precision.autocast

    def collect(batch: Any) -> Any:
        with autocast():
            prediction, target = predictor(batch)
        try:
            length = batch_length(batch)
        except DataError:  # The model may take anything; joining then goes by the first axis.
            length = 0
        pool(map_leaves(_to_host, prediction), map_leaves(_to_host, target), length)
        return prediction

    def keep(prediction: Any, target: Any, length: int) -> None:
        predictions.append(prediction)
        targets.append(target)
        rows.append(length)

    with (
        parts.layout.group.together(),
        _in_stage(parts, "predict"),
        outside_training(parts, parts.layout.group.own_seed(seed)),
        source.pooled(keep) as pool,
    ):
        _each_batch(parts, forward, source, collect)
    return join_batches(predictions, rows), join_batches(targets, rows)


def feed(metrics: MetricSet, output: Output) -> None:
    """Show one batch's output to the metrics."""
    if not metrics:
        return
    if output.prediction is None or output.target is None:
        raise ModelError(
            f"The metrics {metrics.names} need a prediction and a target, but the task gave "
            f"no {'prediction' if output.prediction is None else 'target'}. Return "
            "td.Output(loss, prediction=..., target=...), or leave the metrics out."
        )
    metrics.update(output.prediction, output.target)


@contextmanager
def substituted(model: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """Let `weights` stand in for the model's tensors of those names, without copying any."""
    own = dict(model.named_parameters()) | dict(model.named_buffers()) if weights else {}
    # FSDP holds on to the memory of its slices, so theirs are copied after all.
    originals = {n: own[n].data.clone() if is_sharded(own[n]) else own[n].data for n in weights}

    def put(values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            if is_sharded(own[name]):
                own[name].detach().copy_(value)
            else:
                own[name].data = value

    try:
        put(weights)
        yield
    finally:
        put(originals)


def evaluation_weights(parts: Parts) -> dict[str, Tensor]:
    """Give the tensors that stand in for the model's own outside training, such as averages."""
    transforms = parts.events.transforms
    return {name: t for item in transforms for name, t in item.evaluation_weights().items()}


@contextmanager
def outside_training(parts: Parts, seed: int) -> Iterator[None]:
    """Set eval mode, the evaluation weights and seeded draws, and put everything back after."""
    with (
        # Not inference mode: a task may turn gradients back on, and what a model caches here
        # must be fit for training.
        torch.no_grad(),
        in_eval_mode(parts.model),
        substituted(parts.model, evaluation_weights(parts)),
        seeded(seed, parts.device),
    ):
        yield


@contextmanager
def _in_stage(parts: Parts, stage: Stage) -> Iterator[None]:
    status = parts.status
    before = status.stage, status.batch, status.output
    status.stage = stage
    try:
        yield
    finally:
        status.stage, status.batch, status.output = before


def _each_batch(
    parts: Parts, forward: Forward, source: Source, handle: Callable[[Any], Any]
) -> None:
    status = parts.status
    with closing(source.once()) as batches:
        for index, batch in enumerate(batches):
            status.batch = batch
            try:
                status.output = parts.layout.run(handle, batch)
            except Exception as error:
                explain_error(error, forward, [batch], index == 0, status.stage)
            parts.events.emit("after_batch")


def _warn_of_missing_values(batch: Any, stage: Stage) -> None:
    if holds_non_finite(batch):
        warnings.warn(
            f"`{'valid' if stage == 'valid' else 'data'}` holds NaN or infinite values, so its "
            "loss is not finite. Fill or drop those rows.",
            TreadleWarning,
            stacklevel=2,
        )


def _to_host(tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor if tensor.is_cpu else tensor.cpu()
