"""The metrics of one pass over the data."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from treadle.errors import DataError, RunError, SettingError
from treadle.metrics.choices import choose
from treadle.metrics.pieces import merge_alike, plain
from treadle.metrics.tally import Piece, Rules, Scores
from treadle.nested import leaves, map_leaves
from treadle.protocols import Direction, Stateful

# Scoring a small batch costs more than training on it, so batches wait until they hold this many
# numbers. Each counts for some more than it holds, which bounds the number of tensors too.
_PIECE_SIZE = 2**20
_BATCH_OVERHEAD = 2**10


class MetricSet(Stateful):
    """Metrics that are fed batch by batch and give their value on the whole set.

    Args:
        metrics: A name, a preset, a torchmetrics object or a function `(prediction, target)`;
            a sequence of those; or a dict that names them.
        scores: What the predictions are: `"logits"`, `"probabilities"` or `"values"`. With `None`,
            a metric whose value depends on that raises.
        ignore_index: The target that classification metrics leave out; by default torch's -100.
        class_axis: 1 or -1, for scores in which either axis could hold the classes. This and the
            two before it may be functions, which are called when the batches are read.

    Attributes:
        names: The keys of what `compute` gives.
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
        rules = Rules(scores, ignore_index, class_axis)
        self._metrics = choose(() if metrics is None else metrics, rules)
        self._tallies = list(dict.fromkeys(metric.tally for metric in self._metrics.values()))
        self.names: list[str] = list(self._metrics)
        self.directions: dict[str, Direction | None] = {
            name: metric.direction for name, metric in self._metrics.items()
        }
        self._waiting: list[Piece] = []
        self._waiting_size = 0
        self._empty = True

    def __bool__(self) -> bool:
        return bool(self._metrics)

    def update(self, prediction: Any, target: Any) -> None:
        """Take one batch. Its tensors are read later, so they must not be changed in place."""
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
        self._waiting.append((prediction, target))
        self._waiting_size += size + _BATCH_OVERHEAD
        if self._waiting_size >= _PIECE_SIZE:
            self.flush()

    def compute(self) -> dict[str, float]:
        """Give each metric's value on everything since `reset`; NaN if that is nothing."""
        self.flush()
        if self._empty:
            return dict.fromkeys(self.names, math.nan)
        return {
            name: _number(name, metric.value(metric.tally))
            for name, metric in self._metrics.items()
        }

    def reset(self) -> None:
        """Forget every batch."""
        self._waiting, self._waiting_size, self._empty = [], 0, True
        for tally in self._tallies:
            tally.reset()

    def state_dict(self) -> dict[str, Any]:
        """Give the state in the middle of a pass."""
        # Feeding the waiting batches now would cut the sums elsewhere and change their last bits.
        return {
            "names": list(self.names),
            "waiting": plain(merge_alike(self._waiting)),
            "waiting_size": self._waiting_size,
            "empty": self._empty,
            "tallies": [tally.state_dict() for tally in self._tallies],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a state that the same metrics gave."""
        if list(state["names"]) != self.names:
            raise RunError(
                f"The saved state is of the metrics {state['names']}, but these are {self.names}. "
                "Pass the same metrics."
            )
        self._waiting = map_leaves(Tensor.clone, list(state["waiting"]))
        self._waiting_size, self._empty = state["waiting_size"], state["empty"]
        for tally, saved in zip(self._tallies, state["tallies"], strict=True):
            tally.load_state_dict(saved)

    def flush(self) -> None:
        """Take in the batches that wait, and raise if a metric cannot read them."""
        pieces = merge_alike(self._waiting)
        self._waiting, self._waiting_size = [], 0
        for prediction, target in pieces:
            self._empty = False
            for tally in self._tallies:
                tally.add(prediction, target)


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
