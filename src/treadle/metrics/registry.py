"""The named metrics, and how the `metrics` argument is parsed.

`metrics` is one metric, a list, or a dict that names them.

**Named metrics** sum in centred float64, and a NaN prediction makes them NaN.

- `accuracy` is the fraction of correct decisions. `top5`, `top5_accuracy` and `top_5_accuracy` work
  for any k, and a tie goes to the lower class.
- `precision`, `recall`, `f1`, `iou` and `dice` (which equals `f1`) are those of class 1 for two
  classes. Otherwise they are scikit-learn's macro average, over the classes that are true or
  predicted somewhere, or over all labels. 0/0 is 0. Each has a `_per_class` form.
- `confusion_matrix` has a row for each true class, up to 4,096 classes. For multi-label targets its
  shape is `(labels, 2, 2)`.
- `auroc` is one-vs-rest, averaged over the classes with both outcomes, or NaN if there is none.
- `perplexity` is the exponential of the mean negative log-likelihood of all counted targets.
- `mae`, `mse`, `rmse` and `max_error` cover all values. `r2`, `pearson` and `spearman` are averaged
  over the outputs, which are the last axis, or all one if its length varies. `(N,)` is aligned with
  `(N, 1)`, and any other broadcast is an error.
- `classification` stands for `accuracy`, `precision`, `recall` and `f1`, and `regression` for
  `mae`, `mse`, `rmse` and `r2`.

`auroc`, `spearman` and functions share one copy of all predictions on the CPU. The others hold
about a million numbers, or one batch if that is more.

**Shapes** of the prediction and the target decide the kind of classification. Targets equal to the
loss's `ignore_index`, or else -100, are left out, and that class has no part in a macro average.

- `(N,)` or `(N, 1)` against the same, from 0 to 1: binary. A soft target above 0.5 is class 1.
- `(N, C)` against `(N,)` or `(N, 1)`: one of C classes. `(N, C, ...)` or `(N, ..., C)` against
  `(N, ...)`: a class at each position.
- Equal shapes, where the target sums to 1 along the class axis throughout the set: one-hot or soft,
  and the largest is the class.
- Any other `(N, L)` against `(N, L)`: multi-label. With more axes or a varying `L`, each entry is a
  binary case, and a `_per_class` metric has background and foreground, not channels.
- Integers against the same shape: predicted classes.

**The loss** says what the predictions are; their range never does.

- Logits, positive above 0: cross-entropy, `nll_loss`, `binary_cross_entropy_with_logits`, `kl_div`
  and `multilabel_soft_margin_loss`, or your own use of a sigmoid or softmax.
- Probabilities, positive above 0.5: `binary_cross_entropy`, or your own use of `log`.
- Values, positive above 0.5: `mse_loss`, `l1_loss`, `smooth_l1_loss` and `huber_loss`.

Your own loss, or the model's, is traced in its first call. If that shows nothing or conflicts, a
metric that needs a threshold or probabilities asks for `scores`. Argmax and binary `auroc` need
neither, and rows that all sum to 1 are probabilities. Where axis 1 and the last could both hold the
classes, the trace follows reshapes and transposes to `cross_entropy`, `nll_loss`, a softmax or a
`gather`, or else asks for `class_axis`.

**A function** is named by its `__name__`, and may have a `higher_is_better` attribute. An axis
whose length varies between batches is flattened into the first, so `(N, T, C)` arrives as
`(tokens, C)`. If its first parameter is called `y_true`, it gets the target first. scikit-learn's
functions are wrapped with `from_sklearn`.

**A torchmetrics object** or collection is copied, named by its class in snake case, and updated
with many batches at a time. Its classification metrics get probabilities and its regression metrics
float64, also in subclasses, compositions and wrappers. An `update` that you wrote gets the
prediction as it is. Areas under a curve and label rankings, here and from scikit-learn, get
element-wise scores in the logits' order, without the ties of a saturated sigmoid.

**Results** that are dicts become `name/key`, and vectors of up to 100 numbers `name/0`, `name/1`
and so on, which the progress table leaves out. Each is a column of the history. A matrix or a
longer vector is a NumPy array, which a fit stores in checkpoints and passes to `on_log`.
`cross_validate` and `sweep` leave those out.
"""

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
