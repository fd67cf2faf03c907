"""The schedules whose course is known beforehand.

Values are multiples of the peak. A length is an int of steps, a float for a fraction of the fit,
or a string such as `"2 epochs"`.
"""

import bisect
import hashlib
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from treadle.errors import SettingError, TreadleWarning
from treadle.optim import checks
from treadle.optim.lengths import Length, LengthConverter, check_length
from treadle.optim.schedule import FixedSchedule, Shape


@dataclass(frozen=True, repr=False)
class OneCycle(FixedSchedule):
    """Rise to the peak and fall to almost nothing, while the momentum does the opposite.

    The arguments and values are those of torch's `OneCycleLR` (Smith and Topin, 2017).

    Attributes:
        pct_start: The length of the rise.
        div_factor: The first value is the peak divided by this.
        final_div_factor: The last value is the first divided by this.
        anneal_strategy: The form of the rise and the fall.
        cycle_momentum: Whether to cycle the momentum (Adam's first beta) of groups that have one.
        base_momentum: The momentum at the peak.
        max_momentum: The momentum at both ends.

    >>> [round(value, 2) for value in OneCycle().values(10)]
    [0.04, 0.52, 1.0, 0.95, 0.81, 0.61, 0.39, 0.19, 0.05, 0.0]
    """

    pct_start: Length = 0.3
    _: KW_ONLY
    div_factor: float = 25.0
    final_div_factor: float = 1e4
    anneal_strategy: Literal["cos", "linear"] = "cos"
    cycle_momentum: bool = True
    base_momentum: float = 0.85
    max_momentum: float = 0.95

    def __post_init__(self) -> None:
        self._check(check_length, "pct_start")
        self._check(checks.positive, "div_factor", "final_div_factor")
        self._check(checks.positive, "base_momentum", "max_momentum", high=1.0)
        if 1 in (self.base_momentum, self.max_momentum):  # Adam would divide by zero.
            raise SettingError("OneCycle's momentum must stay below 1, as 0.95 does.")
        if self.anneal_strategy not in ("cos", "linear"):
            raise SettingError(
                f"anneal_strategy must be 'cos' or 'linear', but it is {self.anneal_strategy!r}."
            )

    def shape(self, ruler: LengthConverter) -> Shape:
        first = 1 / self.div_factor
        _warn_if_cut_short(self, ruler.steps(self.pct_start), ruler)
        return self._cycle(ruler, first, 1.0, first / self.final_div_factor)

    def momentum_shape(self, ruler: LengthConverter) -> Shape | None:
        if not self.cycle_momentum:
            return None
        return self._cycle(ruler, self.max_momentum, self.base_momentum, self.max_momentum)

    def _cycle(self, ruler: LengthConverter, first: float, middle: float, last: float) -> Shape:
        turn, end = ruler.exact(self.pct_start) - 1, ruler.total() - 1
        blend = _cosine if self.anneal_strategy == "cos" else _line

        def shape(step: float) -> float:
            if step < turn:
                return blend(first, middle, step / turn)
            return middle if step == turn else blend(middle, last, (step - turn) / (end - turn))

        return shape


@dataclass(frozen=True, repr=False)
class Cosine(FixedSchedule):
    """Warm up in a straight line, then fall along half a cosine.

    Attributes:
        warmup: The length of the warm-up.
        floor: The value that the fall leads to.
        start: The value that the warm-up begins at.
        length: Where the floor is reached, warm-up included. The value stays there afterwards.

    >>> [round(value, 2) for value in Cosine(warmup=2, floor=0.2).values(6)]
    [0.0, 0.5, 1.0, 0.88, 0.6, 0.32]
    """

    warmup: Length = 0
    _: KW_ONLY
    floor: float = 0.0
    start: float = 0.0
    length: Length = 1.0

    def __post_init__(self) -> None:
        self._check(check_length, "warmup", "length")
        self._check(checks.number, "floor", "start", high=1.0)

    def shape(self, ruler: LengthConverter) -> Shape:
        warmup = ruler.steps(self.warmup)
        fall = _ramp(_cosine, 1.0, self.floor, warmup, ruler.steps(self.length))
        _warn_if_cut_short(self, warmup, ruler)
        return _warmed(fall, warmup, self.start)


@dataclass(frozen=True, repr=False)
class Linear(FixedSchedule):
    """Go in a straight line from `start` to `end`, and stay there.

    Attributes:
        start: The first value, after any warm-up.
        end: The value that the line leads to.
        length: Where `end` is reached, warm-up included.
        warmup: The length of a rise from 0 to `start`.

    >>> Linear(0, 1, length=4).values(6)
    [0.0, 0.25, 0.5, 0.75, 1.0, 1.0]
    """

    start: float = 1.0
    end: float = 0.0
    _: KW_ONLY
    length: Length = 1.0
    warmup: Length = 0

    def __post_init__(self) -> None:
        self._check(checks.number, "start", "end")
        self._check(check_length, "length", "warmup")

    def shape(self, ruler: LengthConverter) -> Shape:
        warmup = ruler.steps(self.warmup)
        line = _ramp(_line, self.start, self.end, warmup, ruler.steps(self.length))
        _warn_if_cut_short(self, warmup, ruler)
        return _warmed(line, warmup)


@dataclass(frozen=True, repr=False)
class StepDecay(FixedSchedule):
    """Multiply by `factor` at each of the points `at`.

    Attributes:
        at: Lengths from the start of the fit.
        factor: What each drop multiplies the value by.
        warmup: The length of a rise from 0.

    >>> StepDecay(at=[0.5, 0.75], factor=0.5).values(4)
    [1.0, 1.0, 0.5, 0.25]
    """

    at: Length | Sequence[Length] = (0.5, 0.75)
    factor: float = 0.1
    _: KW_ONLY
    warmup: Length = 0

    def __post_init__(self) -> None:
        self._check(_check_points, "at")
        self._check(checks.number, "factor")
        self._check(check_length, "warmup")

    def shape(self, ruler: LengthConverter) -> Shape:
        drops = sorted(ruler.steps(point) for point in _check_points("at", self.at))
        return _warmed(
            lambda step: self.factor ** bisect.bisect_right(drops, step), ruler.steps(self.warmup)
        )


@dataclass(frozen=True, repr=False)
class Exponential(FixedSchedule):
    """Fall smoothly, by `factor` over each stretch of `every`.

    Attributes:
        factor: What one stretch multiplies the value by.
        every: The length of a stretch.
        floor: The value never falls below this.
        warmup: The length of a rise from 0, after which the fall begins.

    >>> Exponential(0.25, every=2).values(4)
    [1.0, 0.5, 0.25, 0.125]
    """

    factor: float = 0.95
    every: Length = "1 epoch"
    _: KW_ONLY
    floor: float = 0.0
    warmup: Length = 0

    def __post_init__(self) -> None:
        self._check(checks.positive, "factor", high=1.0)
        self._check(checks.number, "floor", high=1.0)
        self._check(check_length, "every", "warmup")

    def shape(self, ruler: LengthConverter) -> Shape:
        every = checks.positive("Exponential's every", ruler.exact(self.every))
        warmup = ruler.steps(self.warmup)
        return _warmed(
            lambda step: max(self.factor ** ((step - warmup) / every), self.floor), warmup
        )


@dataclass(frozen=True, repr=False)
class WarmupStableDecay(FixedSchedule):
    """Warm up, hold the peak, and fall in a straight line at the end of the fit.

    Attributes:
        warmup: The length of the rise from 0.
        decay: The length of the fall.
        floor: The value that the fall leads to.

    >>> WarmupStableDecay(warmup=2, decay=2).values(6)
    [0.0, 0.5, 1.0, 1.0, 1.0, 0.5]
    """

    warmup: Length = 0
    decay: Length = 0.2
    _: KW_ONLY
    floor: float = 0.0

    def __post_init__(self) -> None:
        self._check(check_length, "warmup", "decay")
        self._check(checks.number, "floor", high=1.0)

    def shape(self, ruler: LengthConverter) -> Shape:
        warmup, decay = ruler.steps(self.warmup), ruler.steps(self.decay)
        if decay == 0:
            return _warmed(lambda step: 1.0, warmup)
        total = ruler.total()
        _warn_if_cut_short(self, warmup, ruler)
        return _warmed(_ramp(_line, 1.0, self.floor, max(total - decay, warmup), total), warmup)


@dataclass(frozen=True, repr=False)
class FunctionSchedule(FixedSchedule):
    """Follow a function from progress, in [0, 1), to a multiple of the peak.

    `fit` takes the bare function too. Wrap it to plot it, or for `per_epoch`.

    >>> FunctionSchedule(lambda progress: 1 - progress**2).values(4)
    [1.0, 0.9375, 0.75, 0.4375]
    """

    function: Callable[[float], float]

    def __repr__(self) -> str:
        # A function is told from another by its values: its name may be "<lambda>".
        values = " ".join(f"{self._call(index / 97):.9g}" for index in range(97))
        digest = hashlib.blake2b(values.encode(), digest_size=4).hexdigest()
        return f"FunctionSchedule(<{digest}>{', per_epoch=True' if self.per_epoch else ''})"

    def shape(self, ruler: LengthConverter) -> Shape:
        total = ruler.total()
        return lambda step: self._call(step / total)

    def _call(self, progress: float) -> float:
        try:
            value = self.function(progress)
        except Exception as error:
            raise SettingError(
                f"The schedule function failed at progress {progress:g}: {error!r}. It must map "
                "progress in [0, 1) to a multiple of the peak. A function that makes a torch "
                "scheduler goes in td.TorchSchedule(function, every=...)."
            ) from error
        if type(value) is float and 0 <= value < math.inf:
            return value
        return checks.number(f"The schedule function's value at progress {progress:g}", value)


def _line(start: float, end: float, share: float) -> float:
    return start + (end - start) * share


def _cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * share)) / 2


def _ramp(
    blend: Callable[[float, float, float], float], start: float, end: float, first: int, last: int
) -> Shape:
    """Hold `start` until the step `first`, and reach `end` at the step `last`."""

    def shape(step: float) -> float:
        if step <= first:
            return start
        return end if step >= last else blend(start, end, (step - first) / (last - first))

    return shape


def _warmed(shape: Shape, warmup: int, start: float = 0.0) -> Shape:
    if warmup == 0:
        return shape
    return lambda step: _line(start, shape(step), step / warmup) if step < warmup else shape(step)


def _warn_if_cut_short(schedule: FixedSchedule, warmup: int, ruler: LengthConverter) -> None:
    if ruler.needs_length and warmup > ruler.total():
        warnings.warn(
            f"{schedule!r} warms up for {warmup} steps, but the fit has only {ruler.total()}, so "
            "it never reaches its peak. A fraction such as 0.1 suits a fit of any length.",
            TreadleWarning,
            stacklevel=2,
        )


def _check_points(name: str, points: object) -> tuple[Length, ...]:
    many = points if isinstance(points, Iterable) and not isinstance(points, str) else [points]
    return tuple(check_length(name, point) for point in many)
