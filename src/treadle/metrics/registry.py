"""The named metrics, and how the `metrics` argument is parsed."""

import difflib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from treadle.errors import SettingError
from treadle.metrics.accumulator import Accumulator, Metric, OutputSpec
from treadle.metrics.chunks import PredictionBuffer, align, join
from treadle.metrics.classification import (
    ConfusionCounts,
    ConfusionMatrix,
    LogLikelihood,
    TopK,
    auroc,
)
from treadle.metrics.model_metric import ModelMetric, SampleMeans
from treadle.metrics.regression import ErrorSums, Moments, spearman
from treadle.metrics.sklearn_adapter import (
    SklearnMetric,
    from_sklearn,
    module_of,
    parameters,
    unwrap,
)
from treadle.metrics.torchmetrics_adapter import TorchmetricsAdapter
from treadle.protocols import Direction

NAMED: dict[str, tuple[type[Accumulator], Callable[[Any], Any], Direction | None]] = {
    "accuracy": (ConfusionCounts, ConfusionCounts.accuracy, "max"),
    **{
        name + suffix: (ConfusionCounts, partial(value, name=name), "max")
        for suffix, value in (("", ConfusionCounts.mean), ("_per_class", ConfusionCounts.per_class))
        for name in ("precision", "recall", "f1", "iou", "dice")
    },
    "confusion_matrix": (ConfusionMatrix, ConfusionMatrix.matrix, None),
    "perplexity": (LogLikelihood, LogLikelihood.perplexity, "min"),
    "auroc": (PredictionBuffer, auroc, "max"),
    "mae": (ErrorSums, ErrorSums.mae, "min"),
    "mse": (ErrorSums, ErrorSums.mse, "min"),
    "rmse": (ErrorSums, ErrorSums.rmse, "min"),
    "max_error": (ErrorSums, ErrorSums.max_error, "min"),
    "r2": (Moments, Moments.r2, "max"),
    "pearson": (Moments, Moments.pearson, "max"),
    "spearman": (PredictionBuffer, spearman, "max"),
}
_PRESETS = {
    "classification": ("accuracy", "precision", "recall", "f1"),
    "regression": ("mae", "mse", "rmse", "r2"),
}
_TOP_K = re.compile(r"top_?([1-9]\d*)(_accuracy)?")


def named_metrics(metrics: Any) -> dict[str, Any]:
    """Return each metric of a `metrics` argument under its name."""
    chosen: dict[str, Any] = {}
    for name, choice in _flatten(() if metrics is None else metrics):
        if not isinstance(name, str) or name in ("", "loss"):
            raise SettingError(
                f"A metric cannot be named {name!r}. Name it with a dict: metrics={{'score': ...}}."
            )
        if name in chosen:
            raise SettingError(
                f"Two metrics are named {name!r}. Drop one, or name them with a dict: "
                "metrics={'first': ..., 'second': ...}."
            )
        chosen[name] = choice
    return chosen


def build_metrics(metrics: Any, spec: OutputSpec) -> dict[str, Metric]:
    """Return the metrics by name. Those that need the same accumulator share it."""
    shared: Callable[..., Any] = cache(lambda source, spec, kind: kind(spec))
    built = {}
    for name, choice in named_metrics(metrics).items():
        if not isinstance(choice, ModelMetric):
            built[name] = _build(choice, spec, partial(shared, None, spec))
            continue
        own = replace(spec, scored=choice.scores)  # The loss says nothing of these predictions.
        if choice.metrics is None:
            metric = Metric(SampleMeans(own), SampleMeans.means, None)
        else:
            metric = _build(choice.metrics, own, partial(shared, id(choice.function), own))
        direction = _direction(choice) or metric.direction
        built[name] = replace(metric, direction=direction, source=choice.function)
    return built


def _flatten(metrics: Any) -> Iterator[tuple[str, Any]]:
    """Yield each metric with its name, expanding presets, lists, dicts and collections."""
    if _is_torchmetrics(metrics, "MetricCollection"):
        for key, metric in metrics.items():
            yield key.replace(type(metric).__name__, _name(metric)), metric
    elif isinstance(metrics, ModelMetric) and metrics.metrics is not None:
        for name, metric in _flatten(metrics.metrics):
            yield name, replace(metrics, metrics=metric)
    elif isinstance(metrics, Mapping):
        for key, choice in metrics.items():
            inner = list(_flatten([choice]))
            for name, metric in inner:
                yield (key if len(inner) == 1 else f"{key}_{name}"), metric
    elif isinstance(metrics, str) and metrics in _PRESETS:
        yield from ((name, name) for name in _PRESETS[metrics])
    elif isinstance(metrics, str) or callable(metrics) or not isinstance(metrics, Iterable):
        yield _name(metrics), metrics
    else:
        # A set's order changes from one process to the next, and would move the columns.
        choices = sorted(metrics, key=_name) if isinstance(metrics, set) else list(metrics)
        listed = {choice for choice in choices if isinstance(choice, str)}
        for choice in choices:
            preset = isinstance(choice, str) and choice in _PRESETS
            yield from (pair for pair in _flatten(choice) if not (preset and pair[0] in listed))


def _name(choice: Any) -> str:
    if isinstance(choice, str):
        return choice
    if isinstance(choice, SklearnMetric):
        return choice.name
    if isinstance(choice, ModelMetric):
        return _name(choice.function)
    inner = unwrap(choice)
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(inner).__name__)
    return getattr(choice, "__name__", None) or getattr(inner, "__name__", words.lower())


def _is_torchmetrics(value: Any, kind: str) -> bool:
    # torchmetrics is optional and slow to import. If it is not imported, it has no instances.
    package = sys.modules.get("torchmetrics")
    return package is not None and isinstance(value, getattr(package, kind))


def _build(choice: Any, spec: OutputSpec, shared: Callable[[type[Accumulator]], Any]) -> Metric:
    if isinstance(choice, str):
        if top := _TOP_K.fullmatch(choice):
            return Metric(shared(TopK), partial(TopK.top, k=int(top[1])), "max")
        if choice not in NAMED:
            raise _unknown(choice)
        kind, value, direction = NAMED[choice]
        if value is auroc:
            shared(PredictionBuffer).checks.append(auroc)
        return Metric(shared(kind), value, direction)
    if isinstance(choice, type):
        raise SettingError(
            f"metrics holds the class {choice.__name__}. Pass an instance: {choice.__name__}(...)."
        )
    if not callable(choice):
        raise SettingError(
            f"metrics holds {choice!r}. Pass names, torchmetrics objects, "
            "or functions (prediction, target)."
        )
    if module_of(choice).startswith("sklearn."):
        choice = from_sklearn(choice)
    if isinstance(choice, SklearnMetric):
        shared(PredictionBuffer).checks.append(choice.arguments)
        return Metric(shared(PredictionBuffer), choice.value, choice.direction)
    better = _direction(choice)
    if _is_torchmetrics(choice, "Metric"):
        return Metric(TorchmetricsAdapter(spec, choice), TorchmetricsAdapter.value, better)
    if list(parameters(choice))[:1] == ["model"]:
        raise SettingError(
            f"The metric {_name(choice)} takes the model, but a metric takes (prediction, target). "
            f"Pass td.ModelMetric({_name(choice)})."
        )
    return Metric(shared(PredictionBuffer), partial(_call, choice), better)


def _direction(metric: Any) -> Direction | None:
    higher = getattr(metric, "higher_is_better", None)
    return None if higher is None else "max" if higher else "min"


def _call(function: Callable[[Any, Any], Any], buffer: PredictionBuffer) -> Any:
    # Each function gets a copy of its own, which it is free to change.
    prediction, target = align(*(join(parts) for parts in zip(*buffer.chunks, strict=True)))
    if list(parameters(function))[:1] == ["y_true"]:
        return function(target, prediction)
    return function(prediction, target)


def _unknown(name: str) -> SettingError:
    known = [*NAMED, "top5", *_PRESETS]
    near = difflib.get_close_matches(name.lower(), known, cutoff=0.5)
    hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
    return SettingError(f"There is no metric {name!r}.{hint} The names are: {', '.join(known)}.")
