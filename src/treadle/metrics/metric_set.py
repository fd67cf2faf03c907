"""`MetricSet`: update a group of metrics batch by batch, and compute them on the whole set."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from treadle.errors import DataError, RunError, SettingError
from treadle.metrics.accumulator import Chunk, OutputSpec, Scores
from treadle.metrics.chunks import merge_batches, plain
from treadle.metrics.registry import build_metrics
from treadle.nested import leaves, map_leaves
from treadle.protocols import Direction, Stateful

# Scoring a small batch costs more than training on it, so batches are buffered up to this many
# elements. A fixed overhead for each batch bounds the number of buffered tensors too.
_CHUNK_SIZE = 2**20
_BATCH_OVERHEAD = 2**10


class MetricSet(Stateful):
    """Metrics that are updated batch by batch and computed on the whole set.

    Args:
        metrics: A name, a preset, a torchmetrics object or a function `(prediction, target)`;
            a sequence of those; or a dict that names them.
        scores: What the predictions are: `"logits"`, `"probabilities"` or `"values"`. With `None`,
            a metric whose value depends on that raises.
        ignore_index: The target that classification metrics leave out; by default torch's -100.
        class_axis: 1 or -1, for scores in which either axis could hold the classes. This and the
            two before it may be functions, which are called when the batches are read.

    Attributes:
        names: The keys of what `compute` returns.
        directions: Whether lower or higher is better for each, or `None` if that is not known.

    >>> import torch
    >>> metrics = MetricSet(["accuracy", "recall"], scores="logits")
    >>> metrics.update(torch.tensor([2.0, -1.0, 0.5]), torch.tensor([1, 0, 0]))
    >>> metrics.update(torch.tensor([0.25]), torch.tensor([1]))
    >>> metrics.compute()
    {'accuracy': 0.75, 'recall': 1.0}
    """

    def __init__(
        self,
        metrics: Any,
        *,
        scores: Scores | Callable[[], Scores | None] | None = None,
        ignore_index: int | Callable[[], int | None] | None = None,
        class_axis: int | Callable[[], int | None] | None = None,
    ) -> None:
        spec = OutputSpec(scores, ignore_index, class_axis)
        self._metrics = build_metrics(() if metrics is None else metrics, spec)
        self._accumulators = list(
            dict.fromkeys(metric.accumulator for metric in self._metrics.values())
        )
        self.names: list[str] = list(self._metrics)
        self.directions: dict[str, Direction | None] = {
            name: metric.direction for name, metric in self._metrics.items()
        }
        self._pending: list[Chunk] = []
        self._pending_size = 0
        self._empty = True

    def __bool__(self) -> bool:
        return bool(self._metrics)

    def update(self, prediction: Any, target: Any) -> None:
        """Add one batch. Its tensors are read later, so they must not be changed in place."""
        if not self._metrics:
            return
        if isinstance(prediction, Tensor) and isinstance(target, Tensor):
            size = prediction.numel()
            if not size:
                return
            if prediction.requires_grad or target.requires_grad:
                prediction, target = prediction.detach(), target.detach()
        elif prediction is None:
            raise DataError(
                f"The metrics {self.names} have no prediction to score. Let the task return "
                "`Output(loss, prediction=..., target=...)`."
            )
        else:
            prediction, target = map_leaves(Tensor.detach, (prediction, target))
            size = sum(tensor.numel() for tensor in leaves(prediction))
        self._pending.append((prediction, target))
        self._pending_size += size + _BATCH_OVERHEAD
        if self._pending_size >= _CHUNK_SIZE:
            self.flush()

    def compute(self) -> dict[str, float]:
        """Return each metric's value on all batches since `reset`; NaN if there were none."""
        self.flush()
        if self._empty:
            return dict.fromkeys(self.names, math.nan)
        return {
            name: _number(name, metric.value(metric.accumulator))
            for name, metric in self._metrics.items()
        }

    def reset(self) -> None:
        """Forget every batch."""
        self._pending, self._pending_size, self._empty = [], 0, True
        for accumulator in self._accumulators:
            accumulator.reset()

    def state_dict(self) -> dict[str, Any]:
        # Flushing here would regroup the sums, so saving would change their last bits.
        return {
            "names": list(self.names),
            "waiting": plain(merge_batches(self._pending)),
            "waiting_size": self._pending_size,
            "empty": self._empty,
            "tallies": [accumulator.state_dict() for accumulator in self._accumulators],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if list(state["names"]) != self.names:
            raise RunError(
                f"The saved state is of the metrics {state['names']}, but these are {self.names}. "
                "Pass the same metrics."
            )
        self._pending = map_leaves(Tensor.clone, list(state["waiting"]))
        self._pending_size, self._empty = state["waiting_size"], state["empty"]
        for accumulator, saved in zip(self._accumulators, state["tallies"], strict=True):
            accumulator.load_state_dict(saved)

    def flush(self) -> None:
        """Pass the buffered batches to the accumulators, which raise on unusable input."""
        chunks = merge_batches(self._pending)
        self._pending, self._pending_size = [], 0
        for prediction, target in chunks:
            self._empty = False
            for accumulator in self._accumulators:
                accumulator.add(prediction, target)


def _number(name: str, value: Any) -> float:
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        if math.prod(value.shape) == 1:
            return float(value.item())
        found = f"values of shape {tuple(value.shape)}"
    elif isinstance(value, numbers.Real):
        return float(value)
    else:
        found = f"a {type(value).__name__}"
    raise SettingError(
        f"The metric {name!r} gave {found}, but a metric is one number. "
        "Average it, or pass a metric for each number."
    )
