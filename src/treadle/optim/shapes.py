"""The built-in learning rate schedules that are functions of the step. Add new ones here."""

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
    """The 1cycle policy: warm up to `lr` and anneal to almost 0, with the momentum in reverse.

    The arguments and values are those of torch's `OneCycleLR` (Smith and Topin, 2017).

    Args:
        pct_start: The length of the warm-up: a fraction (`0.3`), steps (`100`) or `"2 epochs"`.
        div_factor: The initial value is the peak divided by this.
        final_div_factor: The final value is the initial one divided by this.
        anneal_strategy: `"cos"` or `"linear"`, for both phases.
        cycle_momentum: Whether to cycle the momentum (Adam's first beta) of groups that have one.
        base_momentum: The momentum at the peak.
        max_momentum: The momentum at both ends.
        per_epoch: Hold the value of an epoch's first step until the epoch ends.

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

    def shape(self, lengths: LengthConverter) -> Shape:
        first = 1 / self.div_factor
        _warn_of_long_warmup(self, lengths.steps(self.pct_start), lengths)
        return self._cycle(lengths, first, 1.0, first / self.final_div_factor)

    def momentum_shape(self, lengths: LengthConverter) -> Shape | None:
        if not self.cycle_momentum:
            return None
        return self._cycle(lengths, self.max_momentum, self.base_momentum, self.max_momentum)

    def _cycle(self, lengths: LengthConverter, first: float, middle: float, last: float) -> Shape:
        turn, end = lengths.exact(self.pct_start) - 1, lengths.total() - 1
        anneal = _cosine if self.anneal_strategy == "cos" else _linear

        def shape(step: float) -> float:
            if step < turn:
                return anneal(first, middle, step / turn)
            return middle if step == turn else anneal(middle, last, (step - turn) / (end - turn))

        return shape


@dataclass(frozen=True, repr=False)
class Cosine(FixedSchedule):
    """Linear warm-up, then cosine annealing.

    Values are multiples of `lr`. Lengths are steps (`100`), a fraction (`0.1`) or `"2 epochs"`.

    Args:
        warmup: The length of the warm-up.
        floor: The value that it anneals to.
        start: The value that the warm-up starts from.
        length: When `floor` is reached, warm-up included. The value is then held.
        per_epoch: Hold the value of an epoch's first step until the epoch ends.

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

    def shape(self, lengths: LengthConverter) -> Shape:
        warmup = lengths.steps(self.warmup)
        decay = _ramp(_cosine, 1.0, self.floor, warmup, lengths.steps(self.length))
        _warn_of_long_warmup(self, warmup, lengths)
        return _with_warmup(decay, warmup, self.start)


@dataclass(frozen=True, repr=False)
class Linear(FixedSchedule):
    """Linear decay (or growth) from `start` to `end`, which is then held.

    Values are multiples of `lr`. Lengths are steps (`100`), a fraction (`0.1`) or `"2 epochs"`.

    Args:
        start: The first value, after any warm-up.
        end: The final value.
        length: When `end` is reached, warm-up included.
        warmup: The length of a linear warm-up from 0.
        per_epoch: Hold the value of an epoch's first step until the epoch ends.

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

    def shape(self, lengths: LengthConverter) -> Shape:
        warmup = lengths.steps(self.warmup)
        line = _ramp(_linear, self.start, self.end, warmup, lengths.steps(self.length))
        _warn_of_long_warmup(self, warmup, lengths)
        return _with_warmup(line, warmup)


@dataclass(frozen=True, repr=False)
class StepDecay(FixedSchedule):
    """Multiply the learning rate by `factor` at each milestone, like torch's `MultiStepLR`.

    Args:
        at: One milestone or several: steps (`100`), a fraction of the fit (`0.5`) or `"2 epochs"`.
        factor: The multiplier at each milestone.
        warmup: The length of a linear warm-up from 0, in the same units.
        per_epoch: Hold the value of an epoch's first step until the epoch ends.

    >>> StepDecay(at=[0.5, 0.75], factor=0.5).values(4)
    [1.0, 1.0, 0.5, 0.25]
    """

    at: Length | Sequence[Length] = (0.5, 0.75)
    factor: float = 0.1
    _: KW_ONLY
    warmup: Length = 0

    def __post_init__(self) -> None:
        self._check(_check_milestones, "at")
        self._check(checks.number, "factor")
        self._check(check_length, "warmup")

    def shape(self, lengths: LengthConverter) -> Shape:
        milestones = sorted(lengths.steps(point) for point in _check_milestones("at", self.at))
        return _with_warmup(
            lambda step: self.factor ** bisect.bisect_right(milestones, step),
            lengths.steps(self.warmup),
        )


@dataclass(frozen=True, repr=False)
class Exponential(FixedSchedule):
    """Smooth exponential decay, by `factor` over each period of `every`.

    Values are multiples of `lr`. Lengths are steps (`100`), a fraction (`0.1`) or `"2 epochs"`.

    Args:
        factor: The multiplier over one period.
        every: The length of a period.
        floor: The minimum value.
        warmup: The length of a linear warm-up from 0, after which the decay begins.
        per_epoch: Hold the value of an epoch's first step until the epoch ends.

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

    def shape(self, lengths: LengthConverter) -> Shape:
        every = checks.positive("Exponential's every", lengths.exact(self.every))
        warmup = lengths.steps(self.warmup)
        return _with_warmup(
            lambda step: max(self.factor ** ((step - warmup) / every), self.floor), warmup
        )


@dataclass(frozen=True, repr=False)
class WarmupStableDecay(FixedSchedule):
    """Linear warm-up, a constant phase at `lr`, and linear decay at the end of the fit (WSD).

    Values are multiples of `lr`. Lengths are steps (`100`), a fraction (`0.1`) or `"2 epochs"`.

    Args:
        warmup: The length of the warm-up from 0.
        decay: The length of the decay.
        floor: The value that it decays to.
        per_epoch: Hold the value of an epoch's first step until the epoch ends.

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

    def shape(self, lengths: LengthConverter) -> Shape:
        warmup, decay = lengths.steps(self.warmup), lengths.steps(self.decay)
        if decay == 0:
            return _with_warmup(lambda step: 1.0, warmup)
        total = lengths.total()
        _warn_of_long_warmup(self, warmup, lengths)
        return _with_warmup(
            _ramp(_linear, 1.0, self.floor, max(total - decay, warmup), total), warmup
        )


@dataclass(frozen=True, repr=False)
class FunctionSchedule(FixedSchedule):
    """A schedule given by a function, like torch's `LambdaLR`.

    `fit` takes the bare function too. Wrap it to plot it, or for `per_epoch`.

    Args:
        function: Maps the fit's progress, in [0, 1), to a multiple of `lr`.
        per_epoch: Hold the value of an epoch's first step until the epoch ends.

    >>> FunctionSchedule(lambda progress: 1 - progress**2).values(4)
    [1.0, 0.9375, 0.75, 0.4375]
    """

    function: Callable[[float], float]

    def __repr__(self) -> str:
        # A resume identifies the function by its values: its name may be "<lambda>".
        values = " ".join(f"{self._call(index / 97):.9g}" for index in range(97))
        digest = hashlib.blake2b(values.encode(), digest_size=4).hexdigest()
        return f"FunctionSchedule(<{digest}>{', per_epoch=True' if self.per_epoch else ''})"

    def shape(self, lengths: LengthConverter) -> Shape:
        total = lengths.total()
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


def _linear(start: float, end: float, fraction: float) -> float:
    return start + (end - start) * fraction


def _cosine(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def _ramp(
    anneal: Callable[[float, float, float], float], start: float, end: float, first: int, last: int
) -> Shape:
    """Hold `start` until the step `first`, and reach `end` at the step `last`."""

    def shape(step: float) -> float:
        if step <= first:
            return start
        return end if step >= last else anneal(start, end, (step - first) / (last - first))

    return shape


def _with_warmup(shape: Shape, warmup: int, start: float = 0.0) -> Shape:
    if warmup == 0:
        return shape
    return lambda step: _linear(start, shape(step), step / warmup) if step < warmup else shape(step)


def _warn_of_long_warmup(schedule: FixedSchedule, warmup: int, lengths: LengthConverter) -> None:
    if lengths.needs_length and warmup > lengths.total():
        warnings.warn(
            f"{schedule!r} warms up for {warmup} steps, but the fit has only {lengths.total()}, so "
            "it never reaches its peak. A fraction such as 0.1 suits a fit of any length.",
            TreadleWarning,
            stacklevel=2,
        )


def _check_milestones(name: str, points: object) -> tuple[Length, ...]:
    many = points if isinstance(points, Iterable) and not isinstance(points, str) else [points]
    return tuple(check_length(name, point) for point in many)
