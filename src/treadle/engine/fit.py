"""What one fit is asked to do, and how far it has come."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from treadle.data import Source
from treadle.data.streams import is_one_shot
from treadle.engine.parts import Parts
from treadle.errors import DataError, SettingError
from treadle.metrics import MetricSet
from treadle.optim import ScheduleSpec
from treadle.protocols import Direction, Plan, Task


@dataclass
class FitSettings:
    """The arguments of one `fit`."""

    train: Any
    valid: Any
    epochs: int | None
    steps: int | None
    batch_size: Any
    shuffle: bool
    lr: float | None
    schedule: ScheduleSpec
    valid_every: int | None
    train_metrics: bool
    model_kwargs: Mapping[str, Any] | None

    def __post_init__(self) -> None:
        for name, least in (("epochs", 0), ("steps", 0), ("valid_every", 1)):
            value = getattr(self, name)
            if value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
                raise SettingError(f"{name}={value!r} must be a whole number, {least} or more.")
            setattr(self, name, int(value))
        if self.epochs is not None and self.steps is not None:
            raise SettingError(
                f"Both epochs={self.epochs} and steps={self.steps} are given. Pass one."
            )
        if self.epochs is None and self.steps is None:
            self.epochs = 1

    def validations(self, plan: Plan) -> int:
        """Count the validations that are sure to be due, if the fit runs to its end."""
        period = self.valid_every or plan.steps_per_epoch
        return math.ceil(plan.steps / period) if plan.steps and period else self.epochs or 1

    def check_valid(self, plan: Plan) -> None:
        """Refuse validation data that would be spent before its second use."""
        if self.validations(plan) > 1 and is_one_shot(self.valid):
            raise DataError(
                "`valid` is a generator, which can be read only once, but is needed after every "
                "epoch. Pass something re-iterable, such as a list or a DataLoader."
            )


@dataclass
class Position:
    """How far a fit has come. With it, the loop can be entered again between any two updates."""

    unprepared: bool = False  # The start-up pass is yet to be made.
    in_epoch: bool = False
    batches: int = 0  # Taken in this epoch.
    ending: bool = False  # `end_epoch` was called.
    idle_epochs: int = 0
    # Since the latest row of the history:
    unreported: bool = False
    logged: bool = False  # Loggers have had the next row's training results.
    updates: int = 0
    skipped: int = 0
    seconds: float = 0.0


def make_plan(
    settings: FitSettings, parts: Parts, source: Source, train: MetricSet, valid: MetricSet
) -> Plan:
    """Work out the length of a fit on `source`, and what it will measure."""
    batches, steps, status = source.batches, settings.steps, parts.status
    per_epoch = None if batches is None else math.ceil(batches / parts.accumulate)
    if settings.epochs is not None and per_epoch is not None:
        steps = settings.epochs * per_epoch
    monitors: dict[str, Direction | None] = {}
    for stage, metrics in (("train", train), ("valid", valid)):
        if stage == "train" or settings.valid is not None:
            monitors[f"{stage}_loss"] = "min"
            monitors |= {f"{stage}_{name}": way for name, way in metrics.directions.items()}
            monitors |= {f"{stage}_{k}": way for k, way in _declared(parts.task, stage).items()}
    return Plan(
        status.step, status.epoch, steps, settings.epochs, per_epoch, monitors, parts.later_stage
    )


def _declared(task: Task, stage: str) -> dict[str, Direction | None]:
    """Give the names that a task says it will report in a stage, with their directions."""
    declared = dict(getattr(task, "log_directions", {}))
    if stage == "valid":
        declared |= getattr(task, "metric_directions", {})
    for name, direction in declared.items():
        if direction not in ("min", "max", None):
            raise SettingError(
                f"The task gives {name!r} the direction {direction!r}. Use 'min' or 'max'."
            )
    return declared
