"""Base classes of learning rate schedules.

To add a schedule that is a function of the step, subclass `FixedSchedule` in `shapes.py`, next to
`Cosine` and `OneCycle`, and export it. For one that follows a metric, see `plateau.py`.
"""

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
    """A schedule bound to one fit. It holds whatever state the schedule needs.

    Attributes:
        needs_length: Whether its values depend on the length of the fit.
        momentum: The momentum for the latest update, if the schedule cycles it.
    """

    needs_length = False
    momentum: float | None = None

    @abstractmethod
    def at(self, step: int, epoch: int) -> float:
        """Return the value for this update, as a multiple of the peak."""

    def observe(self, metrics: Mapping[str, float]) -> None:
        """Receive the metrics of a new row of the history."""

    def begin_epoch(self, step: int, updates: int | None) -> None:
        """Receive the length in `updates` of the epoch that begins at `step`."""


@dataclass(frozen=True, repr=False)
class Schedule(ABC):
    """The base class of schedules, for `fit(schedule=...)`.

    A schedule's values are multiples of a peak, which for the learning rate is `lr`. It holds no
    state, so one object can be used for many fits. Its lengths are an int of steps (`100`), a float
    for a fraction of the fit (`0.1`), or a string of epochs (`"2 epochs"`).

    When a fit ends, whatever its schedules changed is restored. In a dict of schedules, a string
    names a number in the optimizer's groups, and each group's own value is its peak, so a group
    without weight decay stays without. `"momentum"` also means Adam's first beta. All scheduled
    values but that appear in the history.

    With data of unknown length, give no length in epochs. In a fit by `epochs`, if an epoch's
    length changes, the schedule is stretched so that each epoch keeps its part, with one warning.
    That includes its lengths in steps, so to count updates exactly, fit by `steps` and give no
    length in epochs. torch's schedulers are never stretched.

    >>> import torch, treadle as td
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), lr=0.5)
    >>> data = torch.ones(4, 1), torch.ones(4)
    >>> trainer.fit(data, steps=4, schedule=td.Linear(), progress=False).steps["lr"].tolist()
    [0.5, 0.375, 0.25, 0.125]
    """

    def __repr__(self) -> str:
        changed = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in sorted(dataclasses.fields(self), key=lambda field: bool(field.kw_only))
            if repr(getattr(self, field.name)) != repr(field.default)  # 1 is not 1.0 here.
        ]
        return f"{type(self).__name__}({', '.join(changed)})"

    @abstractmethod
    def curve(self, plan: Plan) -> Curve:
        """Return the schedule bound to the fit that `plan` describes."""

    def values(
        self,
        steps: int | None = None,
        *,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        lr: float = 1.0,
    ) -> list[float]:
        """Return the value at each update of a fit, without training.

        Args:
            steps: The number of updates.
            epochs: In position of `steps`, the number of epochs.
            steps_per_epoch: Needed with `epochs`, and by a schedule that counts epochs.
            lr: The peak.

        >>> from treadle.optim import Linear
        >>> Linear().values(4, lr=2.0)
        [2.0, 1.5, 1.0, 0.5]
        """
        if steps_per_epoch is not None:
            steps_per_epoch = checks.count("steps_per_epoch", steps_per_epoch, 1)
        if steps is None and epochs is not None and steps_per_epoch is not None:
            steps = checks.count("epochs", epochs, 1) * steps_per_epoch
        elif steps is None or epochs is not None:
            raise SettingError("Pass either steps, or both epochs and steps_per_epoch.")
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
        """Plot `values`, whose arguments it takes, and return the matplotlib figure.

        Args:
            path: A file to save the figure to.

        >>> from treadle.optim import Cosine
        >>> figure = Cosine(warmup=10).plot(100, lr=0.01)
        """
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
        """Validate fields, and make them plain Python values so that the repr is stable."""
        for name in names:
            value = check(f"{type(self).__name__}'s {name}", getattr(self, name), **limits)
            object.__setattr__(self, name, value)


@dataclass(frozen=True, repr=False)
class FixedSchedule(Schedule):
    """A schedule that is a function of the step alone.

    Args:
        per_epoch: Hold the value of an epoch's first step until the epoch ends.
    """

    per_epoch: bool = dataclasses.field(default=False, kw_only=True)

    @abstractmethod
    def shape(self, lengths: LengthConverter) -> Shape:
        """Return the function from a step to a multiple of the peak."""

    def momentum_shape(self, lengths: LengthConverter) -> Shape | None:
        """Return the function from a step to the momentum, if the schedule cycles it."""
        return None

    def curve(self, plan: Plan) -> Curve:
        return _FixedCurve(self, plan)

    def _preview(self, plan: Plan, points: list[tuple[int, int]], lr: float) -> list[float]:
        if self.per_epoch and plan.steps_per_epoch is None:
            raise SettingError(f"{self!r} counts epochs: pass steps_per_epoch too.")
        return super()._preview(plan, points, lr)


class _FixedCurve(Curve):
    def __init__(self, schedule: FixedSchedule, plan: Plan) -> None:
        lengths = LengthConverter(plan, schedule)
        self._shape = schedule.shape(lengths)
        self._momentum_shape = schedule.momentum_shape(lengths)
        self.needs_length = lengths.needs_length
        # A loader can yield more batches than its length; the last value is then held.
        self._last = lengths.total() - 1 if lengths.needs_length else None
        self._per_epoch = schedule.per_epoch
        self._epoch = self._epoch_start = 0
        # The planned updates per epoch, if any length depends on that; else 0.
        by_epochs = plan.epochs is not None if lengths.needs_length else lengths.counts_epochs
        self._planned = (plan.steps_per_epoch or 0) if by_epochs else 0
        # Once an epoch has had another length: the step at which the length last changed, the
        # planned step that this stands for, and the new length.
        self._stretch: tuple[int, float, int] | None = None
        self._schedule = schedule

    def begin_epoch(self, step: int, updates: int | None) -> None:
        first, position, length = self._stretch or (0, 0, self._planned)
        if not self._planned or not updates or updates == length:
            return
        if self._stretch is None:
            warnings.warn(
                f"{self._schedule!r} was sized for epochs of {length} updates, but this one has "
                f"the length {updates}. It is stretched so that each epoch keeps its part of the "
                "schedule. To count updates instead, pass steps= to fit, and lengths in steps.",
                TreadleWarning,
                stacklevel=2,
            )
        self._stretch = step, position + (step - first) * self._planned / length, updates

    def at(self, step: int, epoch: int) -> float:
        if self._per_epoch:
            if epoch != self._epoch:
                self._epoch, self._epoch_start = epoch, step
            step = self._epoch_start
        position = step if self._stretch is None else self._planned_step(step, *self._stretch)
        if self._last is not None and position > self._last:
            position = self._last
        if self._momentum_shape is not None:
            self.momentum = self._momentum_shape(position)
        return self._shape(position)

    def _planned_step(self, step: int, first: int, position: float, length: int) -> float:
        """Map a step to a planned step, so that each epoch begins and ends as planned."""
        epochs, updates = divmod(step - first, length)
        return (
            position + epochs * self._planned + updates * (self._planned - 1) / max(length - 1, 1)
        )

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "epoch_start": self._epoch_start, "stretch": self._stretch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._epoch_start = state["epoch"], state["epoch_start"]
        self._stretch = state.get("stretch")
