"""`TorchSchedule`: run any of torch's learning rate schedulers."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from treadle.errors import SettingError
from treadle.optim.groups import members_of
from treadle.optim.improvement import Improvement
from treadle.optim.learning_rates import leading_group
from treadle.optim.schedule import Curve, Schedule
from treadle.optim.scheduled_values import ScheduledLR, read_option, write_option
from treadle.protocols import Plan


@dataclass(frozen=True, repr=False)
class TorchSchedule(Schedule):
    """Use a `torch.optim.lr_scheduler.LRScheduler` as the schedule of the learning rate.

    Args:
        scheduler: A factory `optimizer -> scheduler`, which is called for each fit; or an instance,
            which keeps its own learning rates and continues from one fit to the next.
        every: When to call its `step()`: each `"step"` or `"epoch"`. Not needed for `OneCycleLR`,
            `CyclicLR` and `ReduceLROnPlateau`.
        monitor: The metric that `ReduceLROnPlateau` receives.

    A factory gets an optimizer whose groups are all at the base learning rate. `lr_scale` applies
    to the result, unless the scheduler starts the groups at different learning rates. An instance
    needs the trainer to have its optimizer, and refuses a different `lr`.

    `OneCycleLR` and `CyclicLR` step after each update, and `ReduceLROnPlateau` after each
    evaluation. Instances of these three can be passed to `fit` unwrapped.

    >>> from torch.optim.lr_scheduler import StepLR
    >>> schedule = TorchSchedule(lambda optimizer: StepLR(optimizer, 1, gamma=0.5), every="epoch")
    >>> schedule.values(epochs=3, steps_per_epoch=2)
    [1.0, 1.0, 0.5, 0.5, 0.25, 0.25]
    """

    scheduler: LRScheduler | Callable[[Optimizer], LRScheduler]
    every: Literal["step", "epoch"] | None = None
    _: KW_ONLY
    monitor: str = "valid_loss"

    def __post_init__(self) -> None:
        if not (isinstance(self.scheduler, LRScheduler) or callable(self.scheduler)):
            raise SettingError(
                "TorchSchedule takes a torch scheduler or a function optimizer -> scheduler, "
                f"but got {self.scheduler!r}."
            )
        if self.every not in ("step", "epoch", None):
            raise SettingError(f"every must be 'step' or 'epoch', but it is {self.every!r}.")

    def __repr__(self) -> str:
        name = getattr(self.scheduler, "__name__", type(self.scheduler).__name__)
        return f"TorchSchedule({name}, every={self.every!r})"

    def curve(self, plan: Plan) -> Curve:
        raise SettingError(f"{self!r} can set only the learning rate: pass it under the key 'lr'.")

    def _preview(self, plan: Plan, points: list[tuple[int, int]], lr: float) -> list[float]:
        if isinstance(self.scheduler, LRScheduler):
            raise SettingError(
                "A preview would use up a built scheduler. Pass TorchSchedule a function "
                "optimizer -> scheduler."
            )
        if self.every == "epoch" and plan.steps_per_epoch is None:
            raise SettingError(f"{self!r} counts epochs: pass steps_per_epoch too.")
        scheduled = TorchScheduledLR(torch.optim.AdamW([torch.zeros(1)], lr=lr), self, lr, plan)
        return [scheduled.apply(*point) for point in points]


class TorchCurve(Curve):
    """A torch scheduler within one fit. Its values are learning rates, not multiples.

    The scheduler works on copies of the groups. So the real ones gain no keys, and `set_lr` does
    not leak into a scheduler that computes each value from its last.

    Attributes:
        groups: The copies.
        scaled: Whether `lr_scale` still has to be applied to their learning rates.
    """

    def __init__(self, optimizer: Optimizer, schedule: TorchSchedule, lr: float, plan: Plan):
        self._optimizer = optimizer
        self.groups = [dict(group) for group in optimizer.param_groups]
        self.built = isinstance(schedule.scheduler, LRScheduler)
        self._scheduler = self._adopt(schedule, lr) if self.built else self._make(schedule, lr)
        # Groups that the scheduler starts at different learning rates have their ratios already.
        keys = ("initial_lr", "lr") if self.built else ("initial_lr",)
        self.scaled = all(len({group.get(key) for group in self.groups}) == 1 for key in keys)
        self._leader = leading_group(self.groups)
        self._every = self._interval(schedule, plan)
        self._position = 0
        self._finished = False
        self._planned = plan.steps
        # The compiled step never calls optimizer.step(), which torch takes for a mistake.
        warnings.filterwarnings(
            "ignore",
            r"Detected call of `lr_scheduler\.step\(\)` before",
            module=r"treadle\.|torch\.optim\.lr_scheduler",
        )

    def __repr__(self) -> str:
        kind = type(self._scheduler)
        settings = [
            f"{name}={value!r}"
            for name in inspect.signature(kind).parameters
            if isinstance(value := getattr(self._scheduler, name, None), (int, float, str, dict))
            and name != "last_epoch"
        ]
        return f"{kind.__name__}({', '.join(settings)}) every {self._every}"

    def at(self, step: int, epoch: int) -> float:
        if self._every in ("step", "epoch"):
            while self._position < (step if self._every == "step" else epoch):
                self._step()
        self._finished = step + 1 == self._planned
        return self.lr

    @property
    def lr(self) -> float:
        """The scheduler's current base learning rate."""
        leader = self.groups[self._leader]
        return float(leader["lr"]) / (1.0 if self.scaled else leader.get("lr_scale") or 1.0)

    def observe(self, metrics: Mapping[str, float]) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau) and self._every in metrics:
            self._step(metrics[self._every])

    def finish(self) -> None:
        """Take the step after a fit's last update, so that the next fit continues from it."""
        if self._finished and self._every in ("step", "epoch"):
            self._finished = False
            self._step()

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": self._position,
            "scaled": self.scaled,
            "groups": [_plain({k: g[k] for k in g if k != "params"}) for g in self.groups],
            "scheduler": _plain(self._scheduler.state_dict()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position, self.scaled = state["position"], state["scaled"]
        for group, saved in zip(self.groups, state["groups"], strict=True):
            group.update(saved)
        self._scheduler.load_state_dict(copy.deepcopy(state["scheduler"]))

    def _step(self, *metric: Any) -> None:
        real, self._optimizer.param_groups = self._optimizer.param_groups, self.groups
        try:
            self._scheduler.step(*metric)
        finally:
            self._optimizer.param_groups = real
        self._position += 1

    def _make(self, schedule: TorchSchedule, lr: float) -> Any:
        for group in self.groups:
            group["lr"] = lr
            group.pop("initial_lr", None)
        # A scheduler wraps the `step` of its optimizer, so it gets a shallow copy.
        self._optimizer = copy.copy(self._optimizer)
        self._optimizer.param_groups = self.groups
        make: Any = schedule.scheduler
        try:
            scheduler = make(self._optimizer)
        except (TypeError, ValueError) as error:
            raise SettingError(f"{schedule!r} could not make its scheduler: {error}") from error
        if getattr(scheduler, "optimizer", None) is not self._optimizer:
            raise SettingError(
                f"The function in {schedule!r} must return a scheduler for the optimizer that it "
                f"is given, but the {type(scheduler).__name__} that it returned is not one."
            )
        return scheduler

    def _adopt(self, schedule: TorchSchedule, lr: float) -> Any:
        scheduler: Any = schedule.scheduler
        name = type(scheduler).__name__
        remedy = f"schedule=td.TorchSchedule(lambda optimizer: {name}(optimizer, ...), every=...)"
        members = members_of(self._optimizer)
        if len(members) > 1 and scheduler.optimizer in members:
            raise SettingError(
                f"The {name} was built on one of several optimizers, but a schedule drives them "
                f"all, keeping the ratios of their learning rates. Pass {remedy}."
            )
        if scheduler.optimizer is not self._optimizer:
            raise SettingError(
                f"The {name} was built on another optimizer than the one that trains. Pass that "
                f"optimizer to the Trainer, or pass {remedy}."
            )
        if isinstance(scheduler, ReduceLROnPlateau):  # It starts from the groups' current `lr`.
            for group in self.groups:
                group["lr"] = lr
            return scheduler
        for group, last in zip(self.groups, scheduler.get_last_lr(), strict=True):
            group["lr"] = float(last)
        own = [g[key] for g in self.groups for key in ("lr", "initial_lr", "max_lr") if key in g]
        if not any(math.isclose(lr, value) for value in own):
            raise SettingError(
                f"lr={lr} cannot be used: the {name} was built with learning rates of its own. "
                f"Leave lr out, or pass {remedy}."
            )
        return scheduler

    def _interval(self, schedule: TorchSchedule, plan: Plan) -> str:
        """Return "step", "epoch", or the name of the metric that the scheduler steps on."""
        scheduler, every = self._scheduler, schedule.every
        if isinstance(scheduler, ReduceLROnPlateau):
            improvement = Improvement(schedule.monitor, scheduler.mode)
            improvement.check(plan.monitors)
            if plan.monitors[improvement.name] not in (None, scheduler.mode):
                raise SettingError(
                    f"ReduceLROnPlateau has mode={scheduler.mode!r}, the wrong way for "
                    f"{improvement.name}. Change it, or pass td.TorchSchedule(..., monitor=...)."
                )
            return improvement.name
        if every is None and not isinstance(scheduler, (OneCycleLR, CyclicLR)):
            raise SettingError(
                f"A {type(scheduler).__name__} may count steps or epochs. Say which: "
                "td.TorchSchedule(scheduler, every='step') or every='epoch'."
            )
        planned = plan.epochs if every == "epoch" else plan.steps
        if isinstance(scheduler, OneCycleLR) and planned is not None:
            left = scheduler.total_steps - scheduler.last_epoch
            if planned > left:
                raise SettingError(
                    f"The OneCycleLR has {left} steps left, but this fit needs {planned}. "
                    "td.OneCycle() sizes itself from the fit."
                )
        return every or "step"


class TorchScheduledLR(ScheduledLR):
    """Copies a torch scheduler's learning rates, and any momentum, to the real groups."""

    curve: TorchCurve

    def __init__(self, optimizer: Optimizer, schedule: TorchSchedule, lr: float, plan: Plan):
        super().__init__(optimizer, TorchCurve(optimizer, schedule, lr, plan), lr)
        self._peak = 1.0

    def close(self) -> None:
        if self.curve.built:  # It outlives the fit, so the groups keep its values.
            self.curve.finish()
            self._peak = 1.0
            self._write(self.curve.lr)
        else:
            super().close()

    def _write(self, lr: float) -> None:
        curve = self.curve
        for group, source in zip(self.optimizer.param_groups, curve.groups, strict=False):
            scale = group.get("lr_scale", 1.0)
            if source["lr"] == curve.lr and curve.scaled:
                group["lr"] = lr * scale
            else:  # The scheduler treats this group differently.
                group["lr"] = self._peak * float(source["lr"]) * (scale if curve.scaled else 1.0)
            if "max_momentum" in source:
                self._cycled = True
                write_option(group, "momentum", read_option(source, "momentum") or 0.0)


def _plain(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return only the plain data. Functions are configuration, which a new scheduler has too."""

    def is_plain(value: Any) -> bool:
        if type(value) in (list, tuple):
            return all(map(is_plain, value))
        return value is None or type(value) is dict or isinstance(value, (int, float, str))

    def clean(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(clean, value))
        if isinstance(value, float):
            return float(value)
        return _plain(value) if isinstance(value, dict) else value

    return {key: clean(value) for key, value in state.items() if is_plain(value)}
