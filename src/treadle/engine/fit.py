"""What one fit is asked to do, what it works on, and how far it has come."""

import math
import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from numbers import Integral
from typing import Any

from treadle.data import Source
from treadle.engine.evaluation import column_prefix
from treadle.engine.events import LogBuffer
from treadle.engine.forward import Forward
from treadle.engine.logged_values import LoggedValues
from treadle.engine.parts import Parts
from treadle.engine.runner import StepRunner
from treadle.engine.status import Position
from treadle.engine.throughput import Throughput
from treadle.engine.validation import Validation
from treadle.engine.validation_sets import validation_sets
from treadle.errors import SettingError
from treadle.intervals import parse_interval
from treadle.metrics import ModelMetric
from treadle.metrics.loss_meter import LossMeter
from treadle.metrics.registry import NAMED, named_metrics
from treadle.optim import Schedulers, ScheduleSpec
from treadle.optim.monitors import Monitors
from treadle.protocols import Plan, Stateful


@dataclass
class FitSettings:
    """The arguments of one `fit`.

    Attributes:
        row_steps, row_epochs: The updates, or else the epochs, from one validation to the next.
    """

    train: Any
    valid: Any
    epochs: int | None
    steps: int | None
    batch_size: Any
    shuffle: bool
    lr: float | None
    schedule: ScheduleSpec
    valid_every: int | str | None
    train_metrics: bool
    model_kwargs: Mapping[str, Any] | None
    drop_last: bool = False

    def __post_init__(self) -> None:
        self.row_epochs = 1
        if isinstance(self.valid_every, str):
            self._parse_valid_every()
        counts = {"epochs": 0, "steps": 0} | ({"valid_every": 1} if self.row_epochs == 1 else {})
        for name, least in counts.items():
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
        self.row_steps = self.valid_every if isinstance(self.valid_every, int) else None

    def _parse_valid_every(self) -> None:
        """Give each interval one spelling, since a resume compares it."""
        wanted = 'a number of updates, or text such as "2 epochs"'
        every = parse_interval(self.valid_every, "valid_every", wanted)
        if every.unit == "seconds":  # A resumed run would validate at other steps.
            raise SettingError(f"valid_every must be {wanted}, not {self.valid_every!r}.")
        self.valid_every = int(every.amount)
        if every.unit == "epochs":
            self.row_epochs = self.valid_every
            self.valid_every = None if self.row_epochs == 1 else f"{self.row_epochs} epochs"

    def validations(self, plan: Plan) -> int:
        """Count the validations that are sure to be due, if the fit runs to its end."""
        period = self.row_steps or (plan.steps_per_epoch or 0) * self.row_epochs
        if plan.steps and period:
            return math.ceil(plan.steps / period)
        return math.ceil((self.epochs or 1) / self.row_epochs)


class FitState(Stateful):
    """A fit's data, plan, position and running sums. Making it checks the settings.

    The schedulers, the forward pass and the runner exist once the fit has begun.

    Attributes:
        arrays: The matrices that metrics gave for the latest row. A checkpoint stores them.
        reloaded: Whether weights were loaded, as by a callback that keeps the best.
    """

    schedulers: Schedulers
    forward: Forward
    runner: StepRunner

    def __init__(self, parts: Parts, settings: FitSettings) -> None:
        self.parts, self.settings = parts, settings
        self.source = parts.shard(
            settings.train,
            "train",
            settings.batch_size,
            settings.shuffle,
            drop_last=settings.drop_last,
        )
        sets = validation_sets(settings.valid, settings.train)
        self.validation = Validation(parts, sets, settings.batch_size, self.source)
        metrics = named_metrics(parts.metrics if settings.train_metrics else ())
        self.train_metrics = parts.metric_set(
            {name: each for name, each in metrics.items() if not isinstance(each, ModelMetric)}
        )
        self.monitors = Monitors(NAMED)
        self.monitors.add_stage("train_", self.train_metrics.directions, parts.task)
        for name, each in self.validation.metrics.items():
            self.monitors.add_stage(column_prefix("valid", name), each.directions, parts.task)
        self.plan = _make_plan(settings, parts, self.source, self.monitors)
        if settings.validations(self.plan) > 1:
            self.validation.require_reusable()
        self.logged = LoggedValues(self.monitors, parts.group)
        self.arrays: dict[str, Any] = {}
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

    def declare_logs(self) -> None:
        """Make the names in the callbacks' `log_directions` monitors, on every rank."""
        own = [dict(getattr(each, "log_directions", {})) for each in self.parts.events.callbacks]
        for directions in chain.from_iterable(self.parts.group.all_gather(own)):
            self.monitors.declare(directions)
            self.monitors.logged.update(directions)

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
            "logged": self.logged,
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "first_step": self.plan.first_step,
            "first_epoch": self.plan.first_epoch,
            "position": vars(self.position) | {"seconds": self._seconds()},
            "epoch_length": self.source.batches,
            "resting_options": self._resting_options,
            "arrays": self.arrays,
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
        if self.meter.weight:
            self.train_metrics.expect_batches()
        self.arrays = dict(state.get("arrays", {}))
        self.runner.load_state_dict(state)
        if self.forward.step is not None:
            self.forward.step.fill_(self.parts.status.step)
        self._unchecked &= self.runner.tier == "eager"
        self._row_started = time.perf_counter()
        self.refresh_parameters()
        self.disturb()


def _make_plan(settings: FitSettings, parts: Parts, source: Source, monitors: Monitors) -> Plan:
    """Work out the length of a fit on `source`."""
    batches, steps, status = source.batches, settings.steps, parts.status
    per_epoch = None if batches is None else math.ceil(batches / parts.accumulate)
    if settings.epochs is not None and per_epoch is not None:
        steps = settings.epochs * per_epoch
    return Plan(
        status.step, status.epoch, steps, settings.epochs, per_epoch, monitors, status.later_stage
    )
