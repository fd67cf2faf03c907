"""Decide whether a monitored metric has improved, for early stopping, plateaus and checkpoints."""

import math
from collections.abc import Mapping
from typing import Any

from treadle.errors import SettingError
from treadle.optim import checks
from treadle.optim.monitors import Monitors
from treadle.protocols import Direction, Stateful


class Improvement(Stateful):
    """Track one metric and its best value.

    A value improves if it is strictly better by more than `min_delta`. NaN never does.

    Args:
        monitor: The metric's name. `"accuracy"` is short for `"valid_accuracy"`.
        mode: `"min"` or `"max"`. By default, the metric's own direction.
        min_delta: The margin, in the metric's units.

    Attributes:
        name: The full name that `check` resolved `monitor` to.
        direction: The direction that `check` resolved.
        best: The best value so far, or `None`.
        waited: How many consecutive values have not improved.

    >>> improvement = Improvement("accuracy")
    >>> improvement.check({"valid_loss": "min", "valid_accuracy": "max"})
    >>> [improvement.update({"valid_accuracy": value}) for value in (0.5, 0.7, 0.7)]
    [True, True, False]
    >>> improvement.best, improvement.waited
    (0.7, 1)
    """

    def __init__(
        self, monitor: str = "valid_loss", mode: Direction | None = None, min_delta: float = 0.0
    ) -> None:
        if not isinstance(monitor, str):
            raise SettingError(f"monitor must be a name such as 'valid_loss', not {monitor!r}.")
        if mode not in (None, "min", "max"):
            raise SettingError(f"mode must be 'min', 'max' or None, but it is {mode!r}.")
        self.monitor = self.name = monitor
        self.mode = self.direction = mode
        self.min_delta = checks.number("min_delta", min_delta)
        self.best: float | None = None
        self.waited = 0

    def __repr__(self) -> str:
        return f"Improvement({self.monitor!r}, mode={self.mode!r}, min_delta={self.min_delta})"

    def check(self, monitors: Mapping[str, Direction | None]) -> None:
        """Resolve the name and direction from a plan's `monitors`. Call it before `update`."""
        if isinstance(monitors, Monitors):
            monitors.admit(self.monitor, self.mode)
        name = self.monitor if self.monitor in monitors else f"valid_{self.monitor}"
        if name not in monitors:
            validates = any(known.startswith("valid_") for known in monitors)
            raise SettingError(
                f"monitor={self.monitor!r} is not measured in this fit. "
                + checks.choices(self.monitor, monitors)
                + ("" if validates else " For validation metrics, pass validation data to fit.")
                + " To monitor a task's log, declare it: task.log_directions = {'name': 'min'}."
                + " For a value of trainer.log, declare it in your callback: "
                + f"log_directions = {{{self.monitor!r}: {self.mode or 'min'!r}}}."
            )
        direction = self.mode or monitors[name]
        if direction is None:
            raise SettingError(
                f"It is not known whether a lower or a higher {name!r} is better. "
                "Pass mode='min' or mode='max'."
            )
        self.name, self.direction = name, direction

    def update(self, metrics: Mapping[str, float]) -> bool:
        """Return whether `metrics` holds a new best. A row without the metric is ignored."""
        if self.direction is None:
            raise SettingError(f"Call check(plan.monitors) on {self!r} first, or pass it a mode.")
        if self.name not in metrics:
            return False
        value = float(metrics[self.name])
        if self.best is None:
            improved = not math.isnan(value)
        elif self.direction == "min":
            improved = value < self.best - self.min_delta
        else:
            improved = value > self.best + self.min_delta
        if improved:
            self.best, self.waited = value, 0
        else:
            self.waited += 1
        return improved

    def reset(self) -> None:
        """Forget every value seen."""
        self.best, self.waited = None, 0

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.waited = state["best"], state["waited"]
