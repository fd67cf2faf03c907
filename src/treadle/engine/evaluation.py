"""Score and predict whole sets, leaving the model as it was."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from treadle.data import Source
from treadle.engine.failures import explain_error
from treadle.engine.forward import Forward, read_logs
from treadle.engine.modes import in_eval_mode
from treadle.engine.parts import Parts
from treadle.engine.tally import Tally
from treadle.errors import ModelError
from treadle.metrics import MetricSet
from treadle.nested import leaves, map_leaves
from treadle.protocols import Output, Stage
from treadle.randomness import RandomStream, derive_seed


def evaluate(
    parts: Parts, forward: Forward, source: Source, metrics: MetricSet, stage: Stage
) -> dict[str, float]:
    """Give the loss, the metrics and the task's logs over all of `source`."""
    status = parts.status
    tally = Tally()
    metrics.reset()

    def score(batch: Any) -> Output:
        output = forward(batch, False)
        loss = output.loss.item()  # Waits for the device.
        if not math.isfinite(loss):
            forward.check(batch)
        weight = float(output.weight)  # type: ignore[arg-type]
        tally.add(loss, weight, output.reduction == "sum", read_logs(output.logs))
        feed(metrics, output)
        return output

    with _in_stage(parts, stage):
        parts.events.emit("before_evaluate")
        # The same draws every time, so that scores differ only because the weights do.
        _each_batch(parts, forward, source, score, derive_seed(parts.seed, "evaluate"))
        results = {**tally.logs, **metrics.compute()}
        results = {"loss": tally.loss} | {k: v for k, v in results.items() if k != "loss"}
        prefix = "valid_" if stage == "valid" else ""
        status.metrics = status.metrics | {prefix + name: v for name, v in results.items()}
        parts.events.emit("after_evaluate")
    return results


def predict(
    parts: Parts,
    forward: Forward,
    source: Source,
    predictor: Callable[[Any], tuple[Any, Any]],
    seed: int,
) -> tuple[Any, Any]:
    """Give the predictions and the targets that `predictor` finds in each batch, in NumPy."""
    pieces = []

    def collect(batch: Any) -> Any:
        with parts.precision.autocast():
            prediction, target = predictor(batch)
        pieces.append(map_leaves(_to_host, (prediction, target)))
        return prediction

    with _in_stage(parts, "predict"):
        _each_batch(parts, forward, source, collect, seed)
    columns = zip(*map(leaves, pieces), strict=True)
    return map_leaves(lambda _: _join(next(columns)), pieces[0])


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
    originals = {name: own[name].data for name in weights}
    try:
        for name, weight in weights.items():
            own[name].data = weight
        yield
    finally:
        for name, original in originals.items():
            own[name].data = original


def evaluation_weights(parts: Parts) -> dict[str, Tensor]:
    """Give the tensors that stand in for the model's own outside training, such as averages."""
    transforms = parts.events.transforms
    return {name: t for item in transforms for name, t in item.evaluation_weights().items()}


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
    parts: Parts, forward: Forward, source: Source, handle: Callable[[Any], Any], seed: int
) -> None:
    status = parts.status
    with ExitStack() as stack:
        # Not inference mode: a task may turn gradients back on, and what a model caches here
        # must be fit for training.
        stack.enter_context(torch.no_grad())
        stack.enter_context(in_eval_mode(parts.model))
        stack.enter_context(substituted(parts.model, evaluation_weights(parts)))
        stack.enter_context(RandomStream(seed, parts.device))
        for index, batch in enumerate(stack.enter_context(closing(source.epoch(0)))):
            status.batch = batch
            try:
                status.output = handle(batch)
            except Exception as error:
                explain_error(error, forward, [batch], first=index == 0)
            parts.events.emit("after_batch")


def _to_host(tensor: Tensor) -> Tensor:
    if tensor.dtype in (torch.bfloat16, torch.float16):
        tensor = tensor.float()
    # A model that squeezes its output leaves no dimension to a batch of one.
    return (tensor if tensor.ndim else tensor[None]).detach().cpu()


def _join(pieces: tuple[Tensor, ...]) -> Any:
    shapes = {tuple(piece.shape[1:]) for piece in pieces}
    if len(shapes) > 1:
        raise ModelError(
            f"The outputs for one sample have several shapes ({sorted(shapes)[:3]}), so they do "
            "not make one array. Pad them to one length, or collect them in a callback's "
            "after_batch."
        )
    return torch.cat(pieces).numpy()
