"""Use a user's torchmetrics object as a metric."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from treadle.metrics.accumulator import Accumulator, Chunk, OutputSpec, copy_to_cpu
from treadle.metrics.chunks import align, double, upcast_half
from treadle.metrics.class_formats import as_probabilities
from treadle.nested import leaves, map_leaves

if TYPE_CHECKING:
    import torchmetrics


class TorchmetricsAdapter(Accumulator):
    """A private copy of a torchmetrics object.

    torchmetrics guesses for each batch whether it holds logits, and its sums of squares cancel in
    float32. So each built-in `update`, in a subclass or a composition too, gets probabilities or
    float64. An `update` that the user wrote gets the prediction as it is.
    """

    def __init__(self, spec: OutputSpec, metric: "torchmetrics.Metric") -> None:
        super().__init__(spec)
        self.metric = copy.deepcopy(metric)
        self.metric.reset()
        for part in self._parts().values():  # No sync: every rank sees the whole set.
            part.distributed_available_fn = bool
        # By identity, since `==` composes metrics and their hash changes with their state.
        self._leaf_metrics = list({id(part): part for part in _leaf_metrics(self.metric)}.values())
        self._float64 = False
        for part in filter(_is_regression, self._leaf_metrics):
            part.set_dtype(torch.float64)
            self._float64 = True

    def add(self, prediction: Any, target: Any) -> None:
        def prepare(tensor: Tensor) -> Tensor:
            return upcast_half(
                tensor.cpu() if self._float64 and tensor.is_mps else tensor
            ).contiguous()

        prediction, target = map_leaves(prepare, align(prediction, target))
        if tensors := leaves(prediction):
            self.metric.to(tensors[0].device)
        with ExitStack() as undo:
            for part in self._leaf_metrics:
                undo.callback(setattr, part, "update", part.update)
                part.update = partial(self._update, part, part.update)  # type: ignore[method-assign]
            self.metric.update(*((prediction,) if target is None else (prediction, target)))

    def _update(self, part: "torchmetrics.Metric", update: Any, *given: Any) -> None:
        source = _source_of_update(part)
        if _is_regression(part):
            given = map_leaves(double, given)
        elif source.__module__.startswith("torchmetrics.classification.") and len(given) == 2:
            given = self._for_classifier(part, source.__name__, *given)
        update(*given)

    def _for_classifier(self, part: Any, kind: str, prediction: Any, target: Any) -> Chunk:
        if not (isinstance(prediction, Tensor) and isinstance(target, Tensor)):
            return prediction, target
        multilabel = kind.startswith(("Binary", "Multilabel"))
        if multilabel and target.is_floating_point():
            target = target.round().long()
        if not prediction.is_floating_point():
            return prediction, target
        if kind.startswith("Multiclass") and prediction.ndim > 2 and self.spec.class_axis == -1:
            prediction = prediction.movedim(-1, 1)
        if _is_rank_based(part, kind):
            # A sigmoid or softmax rounds to 1 from 17 on in float32, and from 37 on in float64.
            prediction = prediction if prediction.is_mps else prediction.double()
            if multilabel and self.spec.scores != "probabilities" and _reports_no_threshold(part):
                return 0.5 + prediction.atan() / torch.pi, target
            if multilabel and self.spec.scores in (None, "values"):
                return prediction.sigmoid(), target
        if multilabel or kind.endswith(("Curve", "CalibrationError", "HingeLoss")):
            prediction = as_probabilities(prediction, self.spec, exclusive=not multilabel)
        return prediction, target

    def value(self) -> Any:
        return self.metric.compute()

    def reset(self) -> None:
        self.metric.reset()

    def state_dict(self) -> dict[str, Any]:
        # The object's own state_dict leaves out every state that is not marked as persistent.
        return {
            name: {"updates": part.update_count, "states": part.metric_state}
            for name, part in self._parts().items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = copy_to_cpu(state)
        self.metric.reset()
        self.metric.cpu()  # The next chunk takes it to the right device, states and all.
        for name, part in self._parts().items():
            part._update_count = state[name]["updates"]
            for key, value in state[name]["states"].items():
                setattr(part, key, value)

    def _parts(self) -> dict[str, "torchmetrics.Metric"]:
        """Return the metric and the metrics that it wraps."""
        from torchmetrics import Metric

        modules = self.metric.named_modules(prefix="metric")
        return {name: module for name, module in modules if isinstance(module, Metric)}


def _source_of_update(metric: "torchmetrics.Metric") -> type:
    return next(kind for kind in type(metric).__mro__ if "update" in vars(kind))


def _is_regression(metric: "torchmetrics.Metric") -> bool:
    return _source_of_update(metric).__module__.startswith("torchmetrics.regression.")


def _is_rank_based(metric: Any, kind: str) -> bool:
    """Return whether only the order of the scores matters, so any monotonic map is safe."""
    exact_curve = kind.endswith("Curve") and metric.thresholds is None
    return exact_curve or kind.startswith(("MultilabelRanking", "MultilabelCoverage"))


def _reports_no_threshold(metric: Any) -> bool:
    names = (kind.__name__ for kind in type(metric).__mro__)
    ends = "AUROC", "AveragePrecision", "RankingLoss", "CoverageError"
    return any(name.endswith(ends) for name in names)


def _leaf_metrics(metric: "torchmetrics.Metric") -> Iterator["torchmetrics.Metric"]:
    """Yield the metrics that receive the prediction, looking through pass-through wrappers."""
    from torchmetrics import Metric, wrappers
    from torchmetrics.metric import CompositionalMetric

    transparent = (
        CompositionalMetric,
        wrappers.BootStrapper,
        wrappers.ClasswiseWrapper,
        wrappers.MinMaxMetric,
        wrappers.MultioutputWrapper,
        wrappers.Running,
    )
    if _source_of_update(metric) not in transparent and (
        type(metric) is not wrappers.BinaryTargetTransformer
    ):
        yield metric
        return
    for child in metric.children():
        for part in child if isinstance(child, torch.nn.ModuleList) else [child]:
            if isinstance(part, Metric):
                yield from _leaf_metrics(part)
