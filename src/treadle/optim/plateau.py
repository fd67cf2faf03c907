"""The schedule that follows a metric."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from treadle.errors import SettingError
from treadle.optim import checks
from treadle.optim.improvement import Improvement
from treadle.optim.schedule import Curve, Schedule
from treadle.protocols import Direction, Plan


@dataclass(frozen=True, repr=False)
class ReduceOnPlateau(Schedule):
    """Multiply by `factor` whenever a metric has stopped improving.

    Attributes:
        monitor: `"train_loss"`, `"valid_loss"` or any validation metric.
        factor: What each drop multiplies the value by.
        patience: The drop comes after this many evaluations in a row without improvement.
        mode: `"min"` or `"max"`. By default, the metric's own direction.
        min_delta: The margin that an improvement must pass, in the metric's units.
        cooldown: Evaluations after a drop that do not count towards the next.
        floor: The value never falls below this multiple of the peak.

    >>> ReduceOnPlateau("train_loss", factor=0.5)
    ReduceOnPlateau(monitor='train_loss', factor=0.5)
    """

    monitor: str = "valid_loss"
    _: KW_ONLY
    factor: float = 0.1
    patience: int = 10
    mode: Direction | None = None
    min_delta: float = 0.0
    cooldown: int = 0
    floor: float = 0.0

    def __post_init__(self) -> None:
        self._check(checks.positive, "factor", high=1.0)
        self._check(checks.count, "patience", "cooldown")
        self._check(checks.number, "min_delta")
        self._check(checks.number, "floor", high=1.0)
        Improvement(self.monitor, self.mode)  # It checks both.

    def curve(self, plan: Plan) -> Curve:
        return _PlateauCurve(self, plan)

    def _preview(self, plan: Plan, points: list[tuple[int, int]], lr: float) -> list[float]:
        raise SettingError(
            f"{self!r} follows a metric, so its values are not known beforehand. "
            "After a fit they are in history.steps['lr']."
        )


class _PlateauCurve(Curve):
    def __init__(self, schedule: ReduceOnPlateau, plan: Plan) -> None:
        self._schedule = schedule
        self._improvement = Improvement(schedule.monitor, schedule.mode, schedule.min_delta)
        self._improvement.check(plan.monitors)
        self._multiple = 1.0
        self._cooling = 0

    def at(self, step: int, epoch: int) -> float:
        return self._multiple

    def observe(self, metrics: Mapping[str, float]) -> None:
        schedule, improvement = self._schedule, self._improvement
        if improvement.name not in metrics:
            return
        improved = improvement.update(metrics)
        if self._cooling:
            self._cooling -= 1
            improvement.waited = 0
        elif not improved and improvement.waited >= schedule.patience:
            self._multiple = max(self._multiple * schedule.factor, schedule.floor)
            self._cooling = schedule.cooldown
            improvement.waited = 0

    def state_dict(self) -> dict[str, Any]:
        state = self._improvement.state_dict()
        return {**state, "multiple": self._multiple, "cooling": self._cooling}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._improvement.load_state_dict(state)
        self._multiple, self._cooling = state["multiple"], state["cooling"]
