"""Before the first update, check the data and find out whether validation can work."""

from contextlib import suppress
from typing import Any

from torch import Tensor

from treadle.data import Source
from treadle.engine.error_hints import explain_error
from treadle.engine.eval_mode import evaluating
from treadle.engine.evaluation import feed
from treadle.engine.fit import FitState
from treadle.engine.forward import Forward
from treadle.engine.parts import Parts
from treadle.engine.validation import naming_set
from treadle.errors import TreadleError
from treadle.metrics import MetricSet
from treadle.nested import leaves
from treadle.protocols import Output
from treadle.randomness import derive_seed


def sanity_check(fit: FitState, output: Output) -> None:
    """Raise for data that the task cannot take. `output` is that of the first training batch."""
    parts = fit.parts
    validation = fit.validation
    for name, source in [("", fit.source), *validation.sources.items()]:
        with naming_set(name):
            for chunk in source.chunks() if hasattr(parts.task, "check") else ():
                fit.forward.check(chunk)
    # A model may change as it is called, and a resumed one has been checked before.
    resumed = parts.status.step > fit.plan.first_step
    for name, source in validation.sources.items():
        if parts.strategy.whole_model and not resumed:
            with naming_set(name):
                _try_validation(parts, fit.forward, source, validation.metrics[name], output)


def _try_validation(
    parts: Parts, forward: Forward, valid: Source, metrics: MetricSet, trained: Output
) -> None:
    """Raise what the first batch of `valid` would raise.

    `trained` is the output for the training batch, `parts.status.batch`. A model may count its
    calls, so it is only called if that batch and that output leave some doubt.
    """
    batch = valid.peek()
    differs = hasattr(forward.task, "validate") or hasattr(forward.task, "subtasks")
    if batch is None:
        # A detection model returns its losses in train mode, and its predictions in eval mode.
        if not differs and trained.prediction is not None:
            _try_metrics(metrics, trained)
        return
    if not differs and _layout(batch) == _layout(parts.status.batch):
        with suppress(TreadleError):  # A task may give predictions in eval mode only.
            _try_metrics(metrics, trained)
            return
    with evaluating(parts, derive_seed(parts.seed, "evaluate")):
        if hasattr(forward.task, "start_evaluation"):
            forward.task.start_evaluation(parts.model)
        trial = forward.of(forward.task)
        trial.evaluation.needs_loss = False
        try:
            output = trial(batch, False)
        except Exception as error:
            explain_error(error, forward, [batch], first=True, stage="valid")
    _try_metrics(metrics, output)


def _try_metrics(metrics: MetricSet, output: Output) -> None:
    try:
        feed(metrics, output)
        metrics.flush()
    finally:
        metrics.reset()


def _layout(batch: Any) -> object:
    keys = list(batch) if isinstance(batch, dict) else None
    return keys, [(tensor.shape[1:], tensor.dtype) for tensor in leaves(batch, Tensor)]
