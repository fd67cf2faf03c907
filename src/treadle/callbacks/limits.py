"""`TimeLimit` and `StopAtTarget`: stop when the time is up, or when a metric is good enough."""

import math
import time
from datetime import timedelta
from typing import Any

from treadle.errors import SettingError
from treadle.intervals import parse_interval
from treadle.optim import Improvement, checks
from treadle.protocols import Callback, Direction, TrainerView


class TimeLimit(Callback):
    """Stop a fit between two updates once it has run for `limit`, and validate what was trained.

    Each fit has the whole limit. A resumed fit counts the time that it had already run.

    Args:
        limit: Seconds, a `timedelta`, or a string such as `"30 min"`.

    >>> import torch, treadle as td
    >>> limit = td.TimeLimit("0.1 s")
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), compile=False)
    >>> data = torch.ones(4, 1), torch.ones(4)
    >>> _ = trainer.fit(data, epochs=10**6, callbacks=[limit], progress=False)
    >>> trainer.state.stop_reason
    'the time limit of 0.1 s was reached'
    """

    order = 500

    def __init__(self, limit: float | timedelta | str) -> None:
        if isinstance(limit, (timedelta, str)):
            wanted = 'seconds above 0, a timedelta, or text such as "30s", "10 min" or "1h"'
            interval = parse_interval(limit, "limit", wanted)
            if interval.unit != "seconds":
                raise SettingError(f"limit={limit!r} is not a time. Pass fit steps= or epochs=.")
            limit = interval.amount
        self.seconds = checks.positive("limit (in seconds)", limit)
        self._spent = 0.0
        self._since: float | None = None

    @property
    def elapsed(self) -> float:
        """The seconds that the latest fit has taken."""
        return self._spent + (0.0 if self._since is None else time.monotonic() - self._since)

    def before_fit(self, trainer: TrainerView) -> None:
        self._spent, self._since = 0.0, time.monotonic()

    def on_tick(self, trainer: TrainerView) -> None:
        if self.elapsed >= self.seconds:
            trainer.stop(f"the time limit of {self.seconds:g} s was reached")

    def after_fit(self, trainer: TrainerView) -> None:
        self._spent, self._since = self.elapsed, None

    def state_dict(self) -> dict[str, Any]:
        return {"elapsed": self.elapsed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._spent += state["elapsed"] - self.elapsed

    def __repr__(self) -> str:
        return f"TimeLimit({self.seconds})"


class StopAtTarget(Callback):
    """Stop at the first evaluation at which a metric is `target` or better.

    Args:
        monitor: A metric's name.
        target: The value that is good enough.
        mode: `"min"` or `"max"`. By default the metric's own direction.

    >>> import torch
    >>> import treadle as td
    >>> data = torch.ones(4, 1), torch.ones(4)
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), optimizer="sgd", lr=0.25)
    >>> target = StopAtTarget("valid_loss", 1e-6)
    >>> _ = trainer.fit(data, data, epochs=100, callbacks=[target], progress=False)
    >>> trainer.state.epoch, trainer.state.stop_reason
    (1, 'valid_loss reached its target of 1e-06')
    """

    order = 500

    def __init__(self, monitor: str, target: float, mode: Direction | None = None) -> None:
        self._metric = Improvement(monitor, mode)
        self.target = checks.number("target", target, low=-math.inf)

    def before_fit(self, trainer: TrainerView) -> None:
        self._metric.check(trainer.plan.monitors)

    def after_epoch(self, trainer: TrainerView) -> None:
        name = self._metric.name
        value = trainer.history.rows[-1].get(name, math.nan)
        if value <= self.target if self._metric.direction == "min" else value >= self.target:
            trainer.stop(f"{name} reached its target of {self.target:g}")

    def __repr__(self) -> str:
        return f"StopAtTarget({self._metric.monitor!r}, {self.target})"
