"""What one fit is asked to do, what it works on, and how far it has come."""

import math
import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from treadle.data import Source, is_batched
from treadle.data.streams import is_one_shot
from treadle.engine.events import LogBuffer
from treadle.engine.forward import Forward
from treadle.engine.parts import Parts
from treadle.engine.runner import StepRunner
from treadle.engine.status import Position
from treadle.engine.throughput import Throughput
from treadle.errors import DataError, SettingError
from treadle.metrics import MetricSet
from treadle.metrics.loss_meter import LossMeter
from treadle.optim import Schedulers, ScheduleSpec
from treadle.protocols import Direction, Plan, Stateful, Task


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


class FitState(Stateful):
    """A fit's data, plan, position and running sums. Making it checks the settings.

    The schedulers, the forward pass and the runner exist once the fit has begun.

    Attributes:
        reloaded: Whether weights were loaded, as by a callback that keeps the best.
    """

    schedulers: Schedulers
    forward: Forward
    runner: StepRunner

    def __init__(self, parts: Parts, settings: FitSettings) -> None:
        self.parts, self.settings = parts, settings
        self.source = parts.shard(settings.train, "train", settings.batch_size, settings.shuffle)
        self.valid = None
        if settings.valid is not None:
            batch_size = "auto" if is_batched(settings.valid) else settings.batch_size
            self.valid = parts.shard(settings.valid, "valid", batch_size, like=self.source)
        self.train_metrics = parts.metric_set(parts.metrics if settings.train_metrics else ())
        self.valid_metrics = parts.metric_set(parts.metrics if self.valid else ())
        self.plan = _make_plan(settings, parts, self.source, self.train_metrics, self.valid_metrics)
        settings.check_valid(self.plan)
        self.position = Position(unprepared=True)
        self.control = parts.strategy.control(parts.status, self.position, parts.events)
        self.meter, self.log_buffer = LossMeter(), LogBuffer(parts.events)
        self.throughput = Throughput(parts, self.source)
        self.reloaded = False
        self._batches: Generator[Any, None, None] | None = None
        self._events_seen = -1
        self._unchecked = True  # The first output is yet to go through the sanity check.
        self._row_started = time.perf_counter()
        self._resting_options: list[dict[str, Any]] = []

    def disturb(self) -> None:
        """Note that the user's code has run, and may have changed anything."""
        self._events_seen = -1

    def refresh_parameters(self) -> None:
        """Have every step find its parameters and buffers again."""
        for step in self.runner.steps:
            step.refresh_parameters()

    def close_batches(self) -> None:
        """Stop reading the data. It is opened again at the fit's position."""
        if self._batches is not None:
            self._batches.close()
            self._batches = None

    def remember_options(self) -> None:
        """Keep the optimizer's unscheduled options, with which a state serves between fits."""
        self._resting_options = [
            {key: value for key, value in group.items() if type(value) in (int, float, tuple)}
            for group in self.parts.optimizer.param_groups
            if self.settings.schedule is not None or self.settings.lr is not None
        ]

    def _seconds(self) -> float:
        return self.position.seconds + time.perf_counter() - self._row_started

    def _stateful(self) -> dict[str, Stateful]:
        return {
            "source": self.source,
            "tuner": self.schedulers,
            "tally": self.meter,
            "ledger": self.log_buffer,
            "train_metrics": self.train_metrics,
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "first_step": self.plan.first_step,
            "first_epoch": self.plan.first_epoch,
            "position": vars(self.position) | {"seconds": self._seconds()},
            "epoch_length": self.source.batches,
            "resting_options": self._resting_options,
            **{name: part.state_dict() for name, part in self._stateful().items()},
            **self.runner.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close_batches()
        self.plan = replace(
            self.plan, first_step=state["first_step"], first_epoch=state["first_epoch"]
        )
        vars(self.position).update(vars(Position(**state["position"])))
        for name, part in self._stateful().items():
            if name in state:  # A resume with other settings leaves some out.
                part.load_state_dict(state[name])
        self.runner.load_state_dict(state)
        if self.forward.step is not None:
            self.forward.step.fill_(self.parts.status.step)
        self._unchecked &= self.runner.tier == "eager"
        self._row_started = time.perf_counter()
        self.refresh_parameters()
        self.disturb()


def _make_plan(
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
        status.step, status.epoch, steps, settings.epochs, per_epoch, monitors, status.later_stage
    )


def _declared(task: Task, stage: str) -> dict[str, Direction | None]:
    """Return the names that a task says it will report in a stage, with their directions."""
    declared = dict(getattr(task, "log_directions", {}))
    if stage == "valid":
        declared |= getattr(task, "metric_directions", {})
    for name, direction in declared.items():
        if direction not in ("min", "max", None):
            raise SettingError(
                f"The task gives {name!r} the direction {direction!r}. Use 'min' or 'max'."
            )
    return declared
