"""Run a user's torchmetrics object."""

import copy
import re
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from treadle.metrics.pieces import align, double, widen
from treadle.metrics.tally import Rules, Tally, copy_to_cpu
from treadle.nested import leaves, map_leaves

if TYPE_CHECKING:
    import torchmetrics

_YES_OR_NO = re.compile(r"torchmetrics\.classification\..*\.(Binary|Multilabel)")


class ObjectTally(Tally):
    """A private copy of a torchmetrics object."""

    def __init__(self, rules: Rules, metric: "torchmetrics.Metric") -> None:
        super().__init__(rules)
        self.metric = copy.deepcopy(metric)
        self.metric.reset()
        for part in self._parts().values():  # Each process is shown the whole set.
            part.distributed_available_fn = bool
        path = f"{type(metric).__module__}.{type(metric).__name__}"
        self._regression = path.startswith("torchmetrics.regression.")
        self._yes_or_no = bool(_YES_OR_NO.match(path))
        if self._regression:
            # Their sums of squares cancel in float32 when the targets are far from zero.
            self.metric.set_dtype(torch.float64)

    def add(self, prediction: Any, target: Any) -> None:
        prepare = double if self._regression else lambda tensor: widen(tensor).contiguous()
        prediction, target = map_leaves(prepare, align(prediction, target))
        if self._yes_or_no and isinstance(prediction, Tensor) and isinstance(target, Tensor):
            # Left to itself, the object guesses for each piece whether it holds logits.
            if self.rules.scores == "logits":
                prediction = prediction.sigmoid()
            target = target.round().long() if target.is_floating_point() else target
        if tensors := leaves(prediction):
            self.metric.to(tensors[0].device)
        self.metric.update(*((prediction,) if target is None else (prediction, target)))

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
        self.metric.cpu()  # The next piece takes it to the right device, states and all.
        for name, part in self._parts().items():
            part._update_count = state[name]["updates"]
            for key, value in state[name]["states"].items():
                setattr(part, key, value)

    def _parts(self) -> dict[str, "torchmetrics.Metric"]:
        """Give the metric and the metrics that it wraps."""
        from torchmetrics import Metric

        modules = self.metric.named_modules(prefix="metric")
        return {name: module for name, module in modules if isinstance(module, Metric)}
