"""Use scikit-learn's metric functions, which take `(y_true, y_pred)` as NumPy arrays."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

from torch import Tensor

from treadle.errors import DataError, SettingError
from treadle.metrics.accumulator import OutputSpec, Scores, require_tensors
from treadle.metrics.chunks import PredictionBuffer, same_squeezed_shape
from treadle.metrics.class_formats import Multilabel, format_whole_set, probabilities
from treadle.metrics.regression import whole_columns
from treadle.protocols import Direction

Input = Literal["auto", "classes", "probabilities", "values"]
# They read only the order of the scores, which is lost where probabilities round to 1.
_RANK_BASED = (
    "roc_auc_score",
    "average_precision_score",
    "label_ranking_average_precision_score",
    "label_ranking_loss",
    "coverage_error",
)


@dataclass
class SklearnMetric:
    """The result of `from_sklearn`. A pickled estimator may hold one, so keep its fields."""

    function: Callable[..., Any]
    name: str
    input: Input
    direction: Direction | None

    def __call__(self, prediction: Tensor, target: Tensor, scores: Scores | None = None) -> Any:
        """Score one whole set. `scores` is what the predictions are."""
        buffer = PredictionBuffer(OutputSpec(scores))
        buffer.add(prediction.detach(), target.detach())
        return self.value(buffer)

    def value(self, buffer: PredictionBuffer) -> Any:
        """Score the chunks that a `MetricSet` buffered."""
        kind, truth, given, options = self.arguments(buffer)
        if not len(truth):
            return math.nan
        try:
            return self.function(truth.squeeze(-1).numpy(), given.squeeze(-1).numpy(), **options)
        except ValueError as error:
            raise DataError(
                f"The metric {self.name!r} refused the predictions, given as {kind}: {error} "
                "`from_sklearn` takes the function's keyword arguments, and `input`."
            ) from error

    def arguments(self, buffer: PredictionBuffer) -> tuple[Input, Tensor, Tensor, dict[str, Any]]:
        """Return the kind of input, the truth (empty after a NaN), the input and the options."""
        kind = _input_by_loss(buffer, self.name) if self.input == "auto" else self.input
        options = {}
        if kind == "values":
            given, truth = whole_columns(buffer)
            invalid = not given.isfinite().all()
        else:
            inputs = format_whole_set(buffer.chunks, buffer.spec)
            truth, invalid = inputs.truth.long(), bool(inputs.scores.isnan().any())
            binary = isinstance(inputs, Multilabel) or inputs.scores.shape[1:] == (2,)
            if kind == "classes":
                given = inputs.predicted.long()
            elif _is_rank_based(self.function) and buffer.spec.scores == "logits" and binary:
                given = inputs.scores.double()
                given = given if isinstance(inputs, Multilabel) else given - given[:, :1]
                given = given.atan()  # They refuse an infinite logit.
            else:
                given = probabilities(inputs, buffer.spec)
                if truth.shape[1:] in [(), (1,)] and _lacks(self.function, "labels"):
                    # The function cannot tell the columns' classes if the set lacks one.
                    options["labels"] = list(range(max(2, given.shape[1])))
            if isinstance(inputs, Multilabel):
                complete = (truth >= 0).all(1)
                given, truth = given[complete], truth[complete]
            elif given.shape[1:] == (2,):
                given = given[:, 1]
        return kind, truth[:0] if invalid else truth, given, options


def from_sklearn(
    function: Callable[..., Any], *, name: str | None = None, input: Input = "auto", **kwargs: Any
) -> SklearnMetric:
    """Wrap a scikit-learn style function `(y_true, y_pred)` of NumPy arrays as a metric.

    Higher is better if its name ends in `_score`, and lower if in `_error` or `_loss`.

    Args:
        function: The metric function, which is called once on the whole set.
        name: The name in the history; by default the function's.
        input: What the function receives as its second argument: the predicted `"classes"`,
            `"probabilities"` (the positive class's if there are two), or the model's `"values"`.
            `"auto"` infers it from the function's signature, or else from the loss.
        kwargs: Keyword arguments for the function.

    Returns:
        A metric to pass in `metrics=`.

    >>> import torch
    >>> from sklearn.metrics import fbeta_score
    >>> f2 = from_sklearn(fbeta_score, name="f2", beta=2)
    >>> round(f2(torch.tensor([3.0, -1.0, -2.0]), torch.tensor([1, 1, 0]), "logits"), 3)
    0.556
    """
    if not callable(function) or hasattr(function, "_score_func"):
        raise SettingError(
            f"from_sklearn needs a function (y_true, y_pred), but got {function!r}. "
            "Pass a function such as sklearn.metrics.f1_score, not a name or a scorer."
        )
    if input not in get_args(Input):
        raise SettingError(f"input is {input!r}. Choose from {list(get_args(Input))}.")
    own_name = getattr(unwrap(function), "__name__", type(function).__name__)
    direction: Direction | None = None
    if own_name.endswith(("_score", "_corrcoef")):
        direction = "max"
    elif own_name.endswith(("_error", "_loss", "_deviance")):
        direction = "min"
    if input == "auto":
        input = _input_by_function(function)
    return SklearnMetric(partial(function, **kwargs), name or own_name, input, direction)


def unwrap(function: Any) -> Any:
    """Return the function inside any partials."""
    return unwrap(function.func) if isinstance(function, partial) else function


def module_of(function: Any) -> str:
    """Return the name of the module that defines a function, looking through partials."""
    return getattr(unwrap(function), "__module__", None) or ""


def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return a function's parameters, or none for a built-in without a signature."""
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:
        return {}


def _is_rank_based(function: Any) -> bool:
    own = module_of(function).startswith("sklearn.")
    return own and getattr(unwrap(function), "__name__", "") in _RANK_BASED


def _lacks(function: Callable[..., Any], name: str) -> bool:
    """Return whether `function` has an optional argument `name` that was left as `None`."""
    parameter = parameters(function).get(name)
    return parameter is not None and parameter.default is None


def _input_by_function(function: Callable[..., Any]) -> Input:
    second, module = "".join(list(parameters(function))[1:2]), module_of(function)
    # Some releases call the probabilities of the log losses `y_pred`.
    log_loss = "log_loss" in getattr(unwrap(function), "__name__", "")
    if "prob" in second or "score" in second or log_loss:
        return "probabilities"
    if not module.startswith("sklearn."):
        return "auto"
    return "values" if "regression" in module or "decision" in second else "classes"


def _input_by_loss(buffer: PredictionBuffer, name: str) -> Input:
    prediction, target = buffer.chunks[0]
    require_tensors(prediction, target)
    scores = buffer.spec.scores
    if scores in ("logits", "probabilities") or not same_squeezed_shape(prediction, target):
        return "classes"
    if target.is_floating_point() or not prediction.is_floating_point():
        return "values"
    raise SettingError(
        f"The targets are integers, so the metric {name!r} may want predicted classes or the "
        "model's values. Pass from_sklearn(..., input='classes') or input='values'."
    )
