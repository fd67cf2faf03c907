"""A task's logs, on their way to the history and to loggers."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from treadle.engine.events import Events
from treadle.errors import ModelError
from treadle.metrics.histograms import Histogram, PooledHistogram
from treadle.metrics.loss_meter import Logs, LossMeter
from treadle.protocols import Stateful


def read_logs(logs: Mapping[str, Any], prefix: str = "") -> Logs:
    """Bring logs to the host, as numbers and histograms under flat names.

    >>> read_logs({"log_det": {"first": np.float32(1.5)}, "z": np.arange(3)})
    {'log_det/first': 1.5, 'z': PooledHistogram(3 values from 0 to 2)}
    """
    read: Logs = {}
    for key, value in logs.items():
        name = f"{prefix}{key}"
        if isinstance(value, (Tensor, np.ndarray, np.generic)):
            single = value.shape in ((), (1,))
            read[name] = float(value.item()) if single else PooledHistogram.of(value)
        elif isinstance(value, Real):
            read[name] = float(value)
        elif isinstance(value, Mapping):
            read |= read_logs(value, f"{name}/")
        elif isinstance(value, Histogram):
            read[name] = PooledHistogram.of(value.values)
        elif isinstance(value, PooledHistogram):  # From the batches of one update.
            read[name] = value
        else:
            raise ModelError(
                f"The task's log {name!r} is {value!r:.60}. Log a number, a tensor, a "
                "td.Histogram, or a dict of them."
            )
    return read


def scalars(logs: Mapping[str, Any]) -> dict[str, float]:
    """Leave out the histograms."""
    return {name: value for name, value in logs.items() if not isinstance(value, PooledHistogram)}


def send(events: Events, prefix: str, values: Mapping[str, Any]) -> None:
    """Give each value to the loggers."""
    if events.listeners["on_log"]:
        for name, value in values.items():
            events.emit("on_log", prefix + name, value)


class LogBuffer(Stateful):
    """The training logs since loggers were last written to: scalars averaged, histograms pooled."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._tally = LossMeter()

    def add(self, logs: Logs, weight: float) -> dict[str, float]:
        """Count one update's logs, and give the scalars among them."""
        if self._events.listeners["on_log"]:
            self._tally.add(0.0, weight, False, logs)
        return scalars(logs)

    def write_if_due(self, step: int) -> None:
        """Write, if `step` ends the interval that some logger asked for."""
        if any(c.log_every and step % c.log_every == 0 for c in self._events.listeners["on_log"]):
            self.write()

    def write(self) -> None:
        """Send what has gathered, and start afresh."""
        tally, self._tally = self._tally, LossMeter()
        # The loss is a row's own, whatever a task logs under that name.
        send(self._events, "train_", {k: v for k, v in tally.everything.items() if k != "loss"})

    def state_dict(self) -> dict[str, Any]:
        return self._tally.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tally.load_state_dict(state)
