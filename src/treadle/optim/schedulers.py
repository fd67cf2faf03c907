"""`Schedulers`: apply all of a fit's schedules before each update, and restore the values after."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from treadle.errors import SettingError
from treadle.introspection import is_treadles
from treadle.optim import checks
from treadle.optim.groups import held_by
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
    """Applies a fit's schedules. Create one at the start of each fit, and close it at the end.

    To resume, create it, load the optimizer's state, and then load its own.

    Args:
        optimizer: The optimizer whose groups it writes to.
        schedule: A schedule for the learning rate; or a dict of schedules whose keys are `"lr"`,
            other options of the groups, or `Scalar`s; or `None`.
        lr: The base learning rate, which is the peak of its schedule.
        plan: The fit, from which the schedules take their lengths.

    Attributes:
        logs: The current scheduled values, other than the learning rate and the momentum.
        needs_length: Whether any value depends on `plan.steps`.
        calls_user_code: Whether a schedule may change more than a compiled step's tensors.
        can_go_back: Whether `apply` also accepts an earlier step of the same epoch.

    >>> from treadle.optim import Linear, build_optimizer
    >>> optimizer = build_optimizer("sgd", torch.nn.Linear(2, 1))
    >>> schedulers = Schedulers(optimizer, Linear(), 0.5, Plan(0, 0, 4, None, None, {}))
    >>> [schedulers.apply(step, 0) for step in range(4)]
    [0.5, 0.375, 0.25, 0.125]
    """

    def __init__(self, optimizer: Optimizer, schedule: ScheduleSpec, lr: float, plan: Plan):
        self._optimizer = optimizer
        self._lr = checks.number("lr", lr)
        self._scheduled_lr: ScheduledLR | None = None
        self._others: dict[str, ScheduledOption | ScheduledScalar] = {}
        self._descriptions: dict[str, str] = {}
        self.calls_user_code = False
        self.can_go_back = True
        for key, spec in (schedule if isinstance(schedule, Mapping) else {"lr": schedule}).items():
            if spec is not None:
                self._add(key, _as_schedule(spec), plan)
        self._all: dict[str, ScheduledValue] = dict(self._others)
        if self._scheduled_lr is not None:
            self._all["lr"] = self._scheduled_lr
        self.needs_length = any(value.curve.needs_length for value in self._all.values())
        self.logs = {
            name: value.peak * value.curve.at(0, 0)
            for name, value in self._others.items()
            if name != "momentum"
        }

        # Nothing has been changed so far, in case an argument was invalid.
        for value in self._others.values():
            if isinstance(value, ScheduledScalar):  # Neither round the model's maths nor widen it.
                wide = {p.dtype for p in held_by(optimizer)} & {torch.float64, torch.complex128}
                value.scalar.cast(torch.float64 if wide else torch.float32)
        set_base_lr(optimizer, self._lr)
        self._leader = leading_group(optimizer.param_groups)
        self._leader_lr = optimizer.param_groups[self._leader]["lr"]

    def apply(self, step: int, epoch: int) -> float:
        """Set all values for an update, and return its base learning rate. It is idempotent.

        `step` and `epoch` count from the start of this fit.
        """
        if self._scheduled_lr is not None:
            lr = self._scheduled_lr.apply(step, epoch)
        else:
            found = self._optimizer.param_groups[self._leader]["lr"]
            if found != self._leader_lr:  # The user has written to the groups.
                self._leader_lr, self._lr = found, base_lr(self._optimizer)
            lr = self._lr
        # After the learning rate, so that a momentum schedule overrides OneCycle's.
        for name, scheduled in self._others.items():
            value = scheduled.apply(step, epoch)
            if name in self.logs:
                self.logs[name] = value
        return lr

    def begin_epoch(self, step: int, batches: int | None, accumulate: int) -> None:
        """Notify the schedules that an epoch of so many `batches` begins at the fit's `step`."""
        for value in self._all.values():
            value.curve.begin_epoch(step, batches and math.ceil(batches / accumulate))

    def set_lr(self, lr: float) -> None:
        """Use exactly `lr` for the next update, and scale the rest of any schedule to match."""
        set_base_lr(self._optimizer, lr)
        self._lr = float(lr)
        self._leader_lr = self._optimizer.param_groups[self._leader]["lr"]
        if self._scheduled_lr is not None:
            self._scheduled_lr.set_lr(self._lr)

    def observe(self, metrics: Mapping[str, float]) -> None:
        """Pass a new row of the history to the schedules that follow a metric."""
        for value in self._all.values():
            value.curve.observe(metrics)

    def close(self) -> None:
        """Restore every scheduled value. A learning rate without a schedule stays as it is."""
        for value in self._all.values():
            value.close()

    def describe(self) -> str:
        """Return text that is the same for the same schedules, in any process."""
        described = sorted(self._descriptions.items())
        return ", ".join(f"{name}: {text}" for name, text in described) or "none"

    def state_dict(self) -> dict[str, Any]:
        states = {name: value.state_dict() for name, value in self._all.items()}
        return {"drivers": states, "schedules": dict(self._descriptions), "logs": dict(self.logs)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in self._all.items():
            # If a resume was allowed to change a schedule, the new one starts without state.
            if state["schedules"].get(name) == self._descriptions[name]:
                value.load_state_dict(state["drivers"][name])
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
        self.calls_user_code |= (
            isinstance(schedule, FunctionSchedule | TorchSchedule)
            or not is_treadles(type(schedule))
            or not (isinstance(key, Scalar) or name in ("lr", "momentum", "weight_decay"))
        )
        self.can_go_back &= not isinstance(schedule, TorchSchedule) or schedule.every == "epoch"
        if isinstance(key, Scalar):
            self._others[name] = ScheduledScalar(schedule.curve(plan), key)
        elif name != "lr":
            self._others[name] = ScheduledOption(self._optimizer, schedule.curve(plan), name)
        elif isinstance(schedule, TorchSchedule):
            self._scheduled_lr = TorchScheduledLR(self._optimizer, schedule, self._lr, plan)
            self._descriptions[name] = repr(self._scheduled_lr.curve)
        else:
            self._scheduled_lr = ScheduledLR(self._optimizer, schedule.curve(plan), self._lr)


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
