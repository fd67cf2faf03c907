"""`ReduceOnPlateau`: lower the learning rate when a metric stops improving."""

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
    """Multiply the learning rate by `factor` whenever a metric has stopped improving.

    Args:
        monitor: `"train_loss"`, `"valid_loss"` or any validation metric.
        factor: The multiplier of each reduction.
        patience: Consecutive evaluations without improvement that bring a reduction. torch's
            `ReduceLROnPlateau` waits one more.
        mode: `"min"` or `"max"`. By default, the metric's own direction.
        min_delta: The margin that an improvement must exceed, in the metric's units.
        cooldown: Evaluations after a reduction that do not count towards the next.
        floor: The minimum, as a multiple of the initial learning rate.

    >>> import torch, treadle as td
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), lr=0.1)
    >>> schedule = td.ReduceOnPlateau("train_loss", factor=0.5, patience=1, min_delta=100)
    >>> data = torch.ones(4, 1), torch.ones(4)
    >>> trainer.fit(data, epochs=4, schedule=schedule, progress=False).epochs["lr"].tolist()
    [0.1, 0.1, 0.05, 0.025]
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
        Improvement(self.monitor, self.mode)  # Validates both.

    def curve(self, plan: Plan) -> Curve:
        return _PlateauCurve(self, plan)

    def _preview(self, plan: Plan, points: list[tuple[int, int]], lr: float) -> list[float]:
        raise SettingError(
            f"{self!r} follows a metric, so its values are not known in advance. "
            "After a fit they are in history.steps['lr']."
        )


class _PlateauCurve(Curve):
    def __init__(self, schedule: ReduceOnPlateau, plan: Plan) -> None:
        self._schedule = schedule
        self._improvement = Improvement(schedule.monitor, schedule.mode, schedule.min_delta)
        self._improvement.check(plan.monitors)
        self._factor = 1.0
        self._cooling = 0

    def at(self, step: int, epoch: int) -> float:
        return self._factor

    def observe(self, metrics: Mapping[str, float]) -> None:
        schedule, improvement = self._schedule, self._improvement
        if improvement.name not in metrics:
            return
        improved = improvement.update(metrics)
        if self._cooling:
            self._cooling -= 1
            improvement.waited = 0
        elif not improved and improvement.waited >= schedule.patience:
            self._factor = max(self._factor * schedule.factor, schedule.floor)
            self._cooling = schedule.cooldown
            improvement.waited = 0

    def state_dict(self) -> dict[str, Any]:
        state = self._improvement.state_dict()
        return {**state, "multiple": self._factor, "cooling": self._cooling}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._improvement.load_state_dict(state)
        self._factor, self._cooling = state["multiple"], state["cooling"]
