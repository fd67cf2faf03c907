"""Keep the rate, and whatever else is scheduled, right for each update of one fit."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from treadle.errors import SettingError
from treadle.optim import checks
from treadle.optim.learning_rates import base_lr, leading_group, set_base_lr
from treadle.optim.scalar import Scalar
from treadle.optim.schedule import Schedule
from treadle.optim.scheduled_values import (
    ScheduledLR,
    ScheduledOption,
    ScheduledScalar,
    ScheduledValue,
)
from treadle.optim.shapes import FunctionSchedule
from treadle.optim.torch_schedule import TorchSchedule, TorchScheduledLR
from treadle.protocols import Plan, Stateful

OneSchedule = Schedule | LRScheduler | Callable[[float], float]
ScheduleSpec = OneSchedule | Mapping[Any, OneSchedule | None] | None

_COLUMNS = ("lr", "loss", "step", "epoch", "seconds", "momentum")


class Schedulers(Stateful):
    """Applies a fit's schedules. Make one at the start of each fit, and close it at the end.

    To resume, make it, load the optimizer's state, and then load its own.

    Args:
        optimizer: The optimizer whose groups it writes to.
        schedule: A schedule for the rate; or schedules by `"lr"`, by the name of any other number
            in the groups, and by `Scalar`; or `None`.
        rate: The base rate, which is the peak of its schedule.
        plan: The fit that the schedules size themselves from.

    Attributes:
        logs: The present scheduled values, other than the rate and the momentum.
        needs_length: Whether any value depends on `plan.steps`.
        calls_user_code: Whether a schedule may change more than a compiled step's tensors.
        can_go_back: Whether `apply` also serves an earlier step of the same epoch.

    >>> import torch
    >>> from treadle.optim import Linear, build_optimizer
    >>> optimizer = build_optimizer("sgd", torch.nn.Linear(2, 1))
    >>> schedulers = Schedulers(optimizer, Linear(), 0.5, Plan(0, 0, 4, None, None, {}))
    >>> [schedulers.apply(step, 0) for step in range(4)]
    [0.5, 0.375, 0.25, 0.125]
    """

    def __init__(self, optimizer: Optimizer, schedule: ScheduleSpec, rate: float, plan: Plan):
        self._optimizer = optimizer
        self._rate = checks.number("lr", rate)
        self._rate_driver: ScheduledLR | None = None
        self._others: dict[str, ScheduledOption | ScheduledScalar] = {}
        self._descriptions: dict[str, str] = {}
        self.calls_user_code = False
        self.can_go_back = True
        for key, spec in (schedule if isinstance(schedule, Mapping) else {"lr": schedule}).items():
            if spec is not None:
                self._add(key, _as_schedule(spec), plan)
        self._drivers: dict[str, ScheduledValue] = dict(self._others)
        if self._rate_driver is not None:
            self._drivers["lr"] = self._rate_driver
        self.needs_length = any(driver.curve.needs_length for driver in self._drivers.values())
        self.logs = {
            name: driver.peak * driver.curve.at(0, 0)
            for name, driver in self._others.items()
            if name != "momentum"
        }

        # Everything is checked: only now does anything change.
        for driver in self._others.values():
            if isinstance(driver, ScheduledScalar):
                driver.match_model()
        set_base_lr(optimizer, self._rate)
        self._leader = leading_group(optimizer.param_groups)
        self._leader_rate = optimizer.param_groups[self._leader]["lr"]

    def apply(self, step: int, epoch: int) -> float:
        """Set everything for an update, and give its base rate. A repeated call changes nothing.

        `step` and `epoch` count from the start of this fit.
        """
        if self._rate_driver is not None:
            rate = self._rate_driver.apply(step, epoch)
        else:
            found = self._optimizer.param_groups[self._leader]["lr"]
            if found != self._leader_rate:  # Someone has written to the groups.
                self._leader_rate, self._rate = found, base_lr(self._optimizer)
            rate = self._rate
        if self._others:  # After the rate, so that a momentum schedule overrides one cycle's.
            for name, driver in self._others.items():
                value = driver.apply(step, epoch)
                if name in self.logs:
                    self.logs[name] = value
        return rate

    def begin_epoch(self, step: int, batches: int | None, accumulate: int) -> None:
        """Tell the schedules that an epoch of so many `batches` begins at the fit's `step`."""
        for driver in self._drivers.values():
            driver.curve.begin_epoch(step, batches and math.ceil(batches / accumulate))

    def set_lr(self, rate: float) -> None:
        """Use exactly `rate` for the next update, and scale the rest of any schedule to match."""
        set_base_lr(self._optimizer, rate)
        self._rate = float(rate)
        self._leader_rate = self._optimizer.param_groups[self._leader]["lr"]
        if self._rate_driver is not None:
            self._rate_driver.set_lr(self._rate)

    def observe(self, metrics: Mapping[str, float]) -> None:
        """Show a new row of the history to the schedules that follow a metric."""
        for driver in self._drivers.values():
            driver.curve.observe(metrics)

    def close(self) -> None:
        """Put back whatever the schedules drove. A rate without a schedule stays as it is."""
        for driver in self._drivers.values():
            driver.close()

    def describe(self) -> str:
        """Give text that is the same for the same schedules, in any process."""
        described = sorted(self._descriptions.items())
        return ", ".join(f"{name}: {text}" for name, text in described) or "none"

    def state_dict(self) -> dict[str, Any]:
        drivers = {name: driver.state_dict() for name, driver in self._drivers.items()}
        return {"drivers": drivers, "schedules": dict(self._descriptions), "logs": dict(self.logs)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, driver in self._drivers.items():
            # Where a resume was allowed to change a schedule, the new one starts afresh.
            if state["schedules"].get(name) == self._descriptions[name]:
                driver.load_state_dict(state["drivers"][name])
                if name in self.logs:
                    self.logs[name] = state["logs"][name]

    def _add(self, key: object, schedule: Schedule, plan: Plan) -> None:
        name = key.name if isinstance(key, Scalar) else key
        if not isinstance(name, str):
            raise SettingError(
                "The keys of schedule are 'lr', the name of another number in the optimizer's "
                f"groups, or a td.Scalar, but one is {key!r}."
            )
        if name in self._descriptions or (isinstance(key, Scalar) and name in _COLUMNS):
            raise SettingError(
                f"The name {name!r} is already taken in the history. Give each scheduled Scalar "
                "a name of its own: td.Scalar(value, name=...)."
            )
        self._descriptions[name] = repr(schedule)
        self.calls_user_code |= isinstance(schedule, FunctionSchedule | TorchSchedule)
        self.calls_user_code |= not type(schedule).__module__.startswith("treadle.")
        in_tensors = isinstance(key, Scalar) or name in ("lr", "momentum", "weight_decay")
        self.calls_user_code |= not in_tensors
        self.can_go_back &= not isinstance(schedule, TorchSchedule) or schedule.every == "epoch"
        if isinstance(key, Scalar):
            self._others[name] = ScheduledScalar(self._optimizer, schedule.curve(plan), key)
        elif name != "lr":
            self._others[name] = ScheduledOption(self._optimizer, schedule.curve(plan), name)
        elif isinstance(schedule, TorchSchedule):
            self._rate_driver = TorchScheduledLR(self._optimizer, schedule, self._rate, plan)
            self._descriptions[name] = repr(self._rate_driver.curve)
        else:
            self._rate_driver = ScheduledLR(self._optimizer, schedule.curve(plan), self._rate)


def _as_schedule(spec: object) -> Schedule:
    if isinstance(spec, Schedule):
        return spec
    if isinstance(spec, LRScheduler):
        return TorchSchedule(spec)
    if isinstance(spec, type) and issubclass(spec, Schedule):
        raise SettingError(f"schedule is the class {spec.__name__}. Call it: {spec.__name__}().")
    if callable(spec):
        return FunctionSchedule(spec)
    raise SettingError(
        "A schedule is an object such as td.Cosine(), a function of progress or a torch "
        f"scheduler, but got {spec!r}."
    )
