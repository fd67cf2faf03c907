"""What all schedules share, and the form that they take within one fit."""

import dataclasses
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

from treadle.errors import SettingError, TreadleWarning
from treadle.optim import checks
from treadle.optim.lengths import LengthConverter
from treadle.protocols import Plan, Stateful

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Shape = Callable[[float], float]


class Curve(Stateful, ABC):
    """A schedule, sized for one fit.

    Attributes:
        needs_length: Whether its values depend on the length of the fit.
        momentum: The momentum that goes with the latest multiple, if the schedule cycles it.
    """

    needs_length = False
    momentum: float | None = None

    @abstractmethod
    def at(self, step: int, epoch: int) -> float:
        """Give the multiple of the peak for this update."""

    def observe(self, metrics: Mapping[str, float]) -> None:
        """Take note of a row of the history."""

    def begin_epoch(self, step: int, updates: int | None) -> None:
        """Take note that an epoch of so many `updates` begins at `step`."""


@dataclass(frozen=True, repr=False)
class Schedule(ABC):
    """A course for a value, in multiples of its peak. It holds no state, and can be reused."""

    def __repr__(self) -> str:
        changed = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in sorted(dataclasses.fields(self), key=lambda field: bool(field.kw_only))
            if repr(getattr(self, field.name)) != repr(field.default)  # 1 is not 1.0 here.
        ]
        return f"{type(self).__name__}({', '.join(changed)})"

    @abstractmethod
    def curve(self, plan: Plan) -> Curve:
        """Size the schedule for one fit."""

    def values(
        self,
        steps: int | None = None,
        *,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        lr: float = 1.0,
    ) -> list[float]:
        """List the value at each update of a fit of `steps`, or of `epochs`, with the peak `lr`.

        >>> from treadle.optim import Linear
        >>> Linear().values(4, lr=2.0)
        [2.0, 1.5, 1.0, 0.5]
        """
        if steps_per_epoch is not None:
            steps_per_epoch = checks.count("steps_per_epoch", steps_per_epoch, 1)
        if steps is None and epochs is not None and steps_per_epoch is not None:
            steps = checks.count("epochs", epochs, 1) * steps_per_epoch
        elif steps is None or epochs is not None:
            raise SettingError("Give either steps, or both epochs and steps_per_epoch.")
        steps = checks.count("steps", steps, 1)
        plan = Plan(0, 0, steps, epochs, steps_per_epoch, {})
        points = [(step, step // (steps_per_epoch or steps)) for step in range(steps)]
        return self._preview(plan, points, checks.number("lr", lr))

    def plot(
        self,
        steps: int | None = None,
        *,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        lr: float = 1.0,
        path: str | PathLike[str] | None = None,
    ) -> "Figure":
        """Draw `values` on a matplotlib figure, and save it if `path` is given."""
        from treadle.plots import panels, save

        figure, (axes,) = panels(1)
        axes.plot(self.values(steps, epochs=epochs, steps_per_epoch=steps_per_epoch, lr=lr))
        axes.set(xlabel="step", ylabel="value")
        axes.set_title(repr(self), fontsize="small", wrap=True)
        return save(figure, path)

    def _preview(self, plan: Plan, points: list[tuple[int, int]], lr: float) -> list[float]:
        curve = self.curve(plan)
        return [lr * curve.at(*point) for point in points]

    def _check(self, check: Callable[..., Any], *names: str, **limits: Any) -> None:
        """Check fields, and make them plain Python values so that the repr is stable."""
        for name in names:
            value = check(f"{type(self).__name__}'s {name}", getattr(self, name), **limits)
            object.__setattr__(self, name, value)


@dataclass(frozen=True, repr=False)
class FixedSchedule(Schedule):
    """A schedule whose value follows from the step alone.

    Attributes:
        per_epoch: Hold the value of an epoch's first step until the epoch ends.
    """

    per_epoch: bool = dataclasses.field(default=False, kw_only=True)

    @abstractmethod
    def shape(self, ruler: LengthConverter) -> Shape:
        """Give the function from a step to the multiple of the peak."""

    def momentum_shape(self, ruler: LengthConverter) -> Shape | None:
        """Give the function from a step to the momentum, if the schedule cycles it."""
        return None

    def curve(self, plan: Plan) -> Curve:
        return _FixedCurve(self, plan)

    def _preview(self, plan: Plan, points: list[tuple[int, int]], lr: float) -> list[float]:
        if self.per_epoch and plan.steps_per_epoch is None:
            raise SettingError(f"{self!r} goes by epochs: give steps_per_epoch too.")
        return super()._preview(plan, points, lr)


class _FixedCurve(Curve):
    def __init__(self, schedule: FixedSchedule, plan: Plan) -> None:
        ruler = LengthConverter(plan, schedule)
        self._shape = schedule.shape(ruler)
        self._momentum_shape = schedule.momentum_shape(ruler)
        self.needs_length = ruler.needs_length
        # Data can hold more batches than its length said; the last value then stays.
        self._last = ruler.total() - 1 if ruler.needs_length else None
        self._per_epoch = schedule.per_epoch
        self._epoch = self._epoch_start = 0
        # If the lengths were worked out from that of an epoch, its updates; else 0.
        by_epochs = plan.epochs is not None if ruler.needs_length else ruler.counts_epochs
        self._planned = (plan.steps_per_epoch or 0) if by_epochs else 0
        # Once an epoch has had another length: the step at which the length last changed, the
        # planned step that this stands for, and the new length.
        self._stretch: tuple[int, float, int] | None = None
        self._schedule = schedule

    def begin_epoch(self, step: int, updates: int | None) -> None:
        first, place, length = self._stretch or (0, 0, self._planned)
        if not self._planned or not updates or updates == length:
            return
        if self._stretch is None:
            warnings.warn(
                f"{self._schedule!r} was sized for epochs of {length} updates, but this one has "
                f"the length {updates}. It is stretched so that each epoch keeps its part of the "
                "schedule. To count updates instead, give fit steps=, and lengths in steps.",
                TreadleWarning,
                stacklevel=2,
            )
        self._stretch = step, place + (step - first) * self._planned / length, updates

    def at(self, step: int, epoch: int) -> float:
        if self._per_epoch:
            if epoch != self._epoch:
                self._epoch, self._epoch_start = epoch, step
            step = self._epoch_start
        place = step if self._stretch is None else self._place(step, *self._stretch)
        if self._last is not None and place > self._last:
            place = self._last
        if self._momentum_shape is not None:
            self.momentum = self._momentum_shape(place)
        return self._shape(place)

    def _place(self, step: int, first: int, place: float, length: int) -> float:
        """Map a step to the plan, so that each epoch's first and last updates are as planned."""
        epochs, updates = divmod(step - first, length)
        return place + epochs * self._planned + updates * (self._planned - 1) / max(length - 1, 1)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "epoch_start": self._epoch_start, "stretch": self._stretch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._epoch_start = state["epoch"], state["epoch_start"]
        self._stretch = state.get("stretch")
