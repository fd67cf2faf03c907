"""The learning rate finder: raise it at each step, and suggest one from the loss curve."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle.checkpoint.files import PathLike
from treadle.diagnose.trial import Subject, scratch
from treadle.engine.parts import Parts
from treadle.errors import ModelError, SettingError
from treadle.optim import checks
from treadle.protocols import Callback, TrainerView

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

Scale = Literal["exponential", "linear"]

SMOOTHING = 0.8
# The first few losses are too few to average, so none of them counts as the best or the top.
SETTLING = 0.05
# A descent must be this many standard errors of the smoothed loss, and this share of the loss.
LEAST_ERRORS = 6.0
LEAST_SHARE = 0.01
# A stretch is over when the loss wins back this share of its whole range.
REBOUND = 0.25
# With one update at each learning rate, a sweep bears one this many times higher than a fit does.
CAUTION = 3
MOST_FAILURES = 3


class Descent(NamedTuple):
    """Indices: where a falling stretch begins, where it leaves its plateau, and where it ends."""

    top: int
    edge: int
    low: int


class RateSweep:
    """The result of `Trainer.find_lr`: the loss at each learning rate, and the suggested ones.

    A curve with no usable descent can still be plotted, but its suggestions raise `ModelError`.

    Args:
        rates: The learning rate of each update, rising.
        losses: The loss of each update.
        smoothing: The decay of the loss's exponential moving average, from 0 to below 1.
        scale: `"exponential"` for a logarithmic axis in the plot, or `"linear"`.

    Attributes:
        rates, losses, smoothed: Arrays with a number for each update.

    >>> rates = np.logspace(-6, 0, 61)
    >>> sweep = RateSweep(rates, np.interp(np.log10(rates), [-4, -1, 0], [2, 1, 9]), smoothing=0)
    >>> f"{sweep.minimum:.2g}", f"{sweep.valley:.1g}"
    ('0.01', '0.001')
    """

    def __init__(
        self,
        rates: ArrayLike,
        losses: ArrayLike,
        smoothing: float = SMOOTHING,
        scale: Scale = "exponential",
    ) -> None:
        self.rates = np.asarray(rates, np.float64)
        self.losses = np.asarray(losses, np.float64)
        self.smoothed = np.fromiter(map(_smoother(smoothing), self.losses.tolist()), np.float64)
        self._smoothing, self._scale = smoothing, scale
        self._stretch = _longest_descent(self.losses, self.smoothed, smoothing)

    @property
    def suggestion(self) -> float:
        """The learning rate to try first, which is `valley`."""
        return self.valley

    @property
    def valley(self) -> float:
        """A third of the learning rate half-way down the longest falling stretch of the loss."""
        top, edge, low = self._descent()
        halfway = (self.smoothed[edge] + self.smoothed[low]) / 2
        index = np.flatnonzero(self.smoothed[:low] > halfway)[-1] + 1
        return float(max(self.rates[index] / CAUTION, self.rates[top]))

    @property
    def steepest(self) -> float:
        """The learning rate at which that stretch falls fastest."""
        _, edge, low = self._descent()
        rates, losses = self.rates[edge : low + 1], self.smoothed[edge : low + 1]
        span = min(5, len(losses) - 1)  # From one update to the next, noise would decide.
        return float(rates[np.argmin(losses[span:] - losses[:-span]) + (span + 1) // 2])

    @property
    def minimum(self) -> float:
        """A tenth of the learning rate at the lowest smoothed loss."""
        self._descent()
        first = _settled(len(self.rates))
        return float(self.rates[first + self.smoothed[first:].argmin()] / 10)

    @property
    def frame(self) -> "DataFrame":
        """A row for each update: `lr`, `loss` and `smoothed`."""
        import pandas as pd

        return pd.DataFrame({"lr": self.rates, "loss": self.losses, "smoothed": self.smoothed})

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Return a figure of the loss against the learning rate, and save it to any `path`."""
        from treadle.diagnose.figures import plot_sweep

        scale = "log" if self._scale == "exponential" else "linear"
        return plot_sweep(self.rates, self.losses, self.smoothed, self._marks(), scale, path)

    def __repr__(self) -> str:
        marks = ", ".join(f"{name}={rate:.2g}" for name, rate in self._marks().items())
        return f"RateSweep({marks or self._no_descent()})"

    def _repr_png_(self) -> bytes:
        return self.plot()._repr_png_()  # type: ignore[attr-defined]

    def _marks(self) -> dict[str, float]:
        names = ("valley", "steepest", "minimum") if self._stretch else ()
        return {name: getattr(self, name) for name in names}

    def _descent(self) -> Descent:
        if self._stretch is None:
            raise ModelError(self._no_descent())
        return self._stretch

    def _no_descent(self) -> str:
        return (
            f"No usable descent: in {len(self.rates)} updates at learning rates from "
            f"{self.rates[0]:.2g} to {self.rates[-1]:.2g}, the loss never fell by more than its "
            "noise. Look at plot(), and try another range, more steps or a larger batch. If the "
            "model is untrained, check that "
            "the targets belong to the inputs and that both are scaled."
        )


def _smoother(smoothing: float) -> Callable[[float], float]:
    """Return a running exponential moving average, with bias correction."""
    total = weight = 0.0

    def add(loss: float) -> float:
        nonlocal total, weight
        total, weight = smoothing * total + loss, smoothing * weight + 1
        return total / weight

    return add


def find_lr(
    trainer: Subject,
    parts: Parts,
    train: Any,
    start: float,
    end: float,
    steps: int,
    scale: Scale,
    smoothing: float,
    divergence: float | None,
    **arguments: Any,
) -> RateSweep:
    """Train at rising learning rates, and undo it."""
    start, end = checks.positive("start", start), checks.positive("end", end)
    steps, smoothing = checks.count("steps", steps, 2), checks.number("smoothing", smoothing, 0, 1)
    if start >= end:
        raise SettingError(f"start={start:g} must be below end={end:g}: the sweep rises.")
    if scale not in ("exponential", "linear"):
        raise SettingError(f"scale={scale!r} is unknown. Pass 'exponential' or 'linear'.")
    if divergence is not None:
        divergence = checks.number("divergence", divergence, low=1)
    rates = (np.geomspace if scale == "exponential" else np.linspace)(start, end, steps)
    sweeper = _Sweeper(rates, smoothing, divergence)
    with scratch(trainer, parts, "find_lr", {"train": train}):
        trainer.fit(train, steps=steps, lr=start, callbacks=[sweeper], progress=False, **arguments)
    return RateSweep(rates[: len(sweeper.losses)], sweeper.losses, smoothing, scale)


class _Sweeper(Callback):
    """Sets each update's learning rate, records its loss, and stops once that has diverged."""

    def __init__(self, rates: NDArray[Any], smoothing: float, divergence: float | None) -> None:
        self.losses: list[float] = []
        self._rates, self._smooth, self._divergence = rates, _smoother(smoothing), divergence
        self._settled: list[float] = []
        self._failures = 0

    def before_step(self, trainer: TrainerView) -> None:
        trainer.set_lr(float(self._rates[len(self.losses)]))

    def after_step(self, trainer: TrainerView) -> None:
        self._failures = 0
        self.losses.append(trainer.state.loss)
        smoothed, settled = self._smooth(self.losses[-1]), self._settled
        if self._divergence is not None and len(self.losses) > _settled(len(self._rates)):
            settled.append(smoothed)
            best = min(settled)
            # A multiple of a loss below zero means nothing, so there the fall sets the scale.
            size = best if best >= 0 else max(-best, settled[0] - best)
            if settled[-1] > best + (self._divergence - 1) * size:
                trainer.stop("the loss diverged")

    def on_non_finite(self, trainer: TrainerView) -> None:
        self._failures += 1  # One may be a bad batch. Several in a row are bad weights.
        if self._failures < MOST_FAILURES:
            trainer.skip_step()
        elif self.losses:  # Otherwise the sweep is not to blame, and the error says what is.
            trainer.skip_step()
            trainer.stop("the loss is not finite")


def _settled(steps: int) -> int:
    return int(SETTLING * steps)


def _longest_descent(
    losses: NDArray[np.float64], smoothed: NDArray[np.float64], smoothing: float
) -> Descent | None:
    """Find the longest stretch over which the smoothed loss falls by more than its noise."""
    first = _settled(len(losses))
    bottom = first + int(smoothed[first:].argmin())
    if bottom == first:
        return None
    # Second differences cancel a trend. For normal noise, their median size is 1.65 deviations.
    bends = np.abs(np.diff(losses[: bottom + 1], 2))
    noise = np.median(bends) / 1.65 if len(bends) else 0.0
    error = noise * math.sqrt(max((1 - smoothing) / (1 + smoothing), 1 / len(losses)))
    least = max(LEAST_ERRORS * error, LEAST_SHARE * abs(smoothed[first]))
    rebound = max(least, REBOUND * (smoothed[first] - smoothed[bottom]))

    stretches = []
    top = low = first
    for index in range(first + 1, len(smoothed) + 1):
        if index == len(smoothed) or smoothed[index] > smoothed[low] + rebound:
            # The median keeps one high batch on the plateau from passing for a fall.
            plateau = np.median(smoothed[top : (top + low) // 2 + 1])
            # The way down from a spike is no descent unless it gets below all that came before.
            fall = min(plateau, smoothed[first : top + 1].min()) - smoothed[low]
            if plateau - smoothed[low] > least and (top == first or fall > least):
                level = plateau - 0.05 * (plateau - smoothed[low])
                edge = top + int(np.flatnonzero(smoothed[top:low] >= level)[-1])
                stretches.append(Descent(top, edge, low))
            top = low = index
        elif smoothed[index] < smoothed[low]:
            low = index
    return max(stretches, key=lambda stretch: stretch.low - stretch.edge, default=None)
