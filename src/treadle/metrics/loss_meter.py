"""Average the losses and logs of many batches, as if they were one batch."""

import math
from collections.abc import Mapping
from typing import Any

from treadle.metrics.histograms import PooledHistogram
from treadle.protocols import Stateful

Logs = dict[str, float | PooledHistogram]
TERM = "loss/"  # How the log of one term of the loss begins.


class LossMeter(Stateful):
    """Weighted means in float64. A loss with sum reduction is summed, and histograms are merged.

    >>> meter = LossMeter()
    >>> meter.add(1.0, weight=8, summed=False, logs={"kl": 2.0})
    >>> meter.add(0.0, weight=2, summed=False, logs={})
    >>> meter.loss, meter.logs
    (0.8, {'kl': 2.0})
    """

    def __init__(self) -> None:
        self.weight = 0.0
        self.summed = False
        self._total = 0.0
        self._weightless: float | None = None
        self._logs: dict[str, tuple[float, float]] = {}
        self.histograms: dict[str, PooledHistogram] = {}

    def add(self, loss: float, weight: float, summed: bool, logs: Mapping[str, Any]) -> None:
        """Add one batch. A zero-weight batch's loss is reported only if all have zero weight."""
        if weight == 0:
            self._weightless = loss + (self._weightless or 0.0)
            return
        self.weight += weight
        self.summed |= summed  # A loss of zero does not show that it is a sum.
        self._total += loss if summed else loss * weight
        for name, value in logs.items():
            if isinstance(value, PooledHistogram):
                self.histograms.setdefault(name, PooledHistogram()).merge(value)
            elif name in self.histograms:  # A value for each sample, from a batch of one.
                self.histograms[name].merge(PooledHistogram.of(value))
            else:
                total, count = self._logs.get(name, (0.0, 0.0))
                if summed and name.startswith(TERM):  # The terms must add up to the loss.
                    self._logs[name] = (total + value, 1.0)
                else:
                    self._logs[name] = (total + value * weight, count + weight)

    @property
    def loss(self) -> float:
        """The loss over all batches; NaN if there were none."""
        if self.weight == 0:
            return math.nan if self._weightless is None else self._weightless
        return self._total if self.summed else self._total / self.weight

    @property
    def logs(self) -> dict[str, float]:
        """The mean of each log, over the batches that had it."""
        return {name: total / count for name, (total, count) in self._logs.items()}

    @property
    def everything(self) -> Logs:
        """The means and the histograms."""
        return {**self.logs, **self.histograms}

    def state_dict(self) -> dict[str, Any]:
        return {
            "weight": self.weight,
            "summed": self.summed,
            "total": self._total,
            "weightless": self._weightless,
            "logs": self._logs,
            "histograms": {name: each.state_dict() for name, each in self.histograms.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weight, self.summed = state["weight"], state["summed"]
        self._total, self._logs = state["total"], dict(state["logs"])
        self._weightless = state.get("weightless")
        pooled = state["histograms"]
        self.histograms = {name: PooledHistogram.from_state(pooled[name]) for name in pooled}
