import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.errors import SettingError, TreadleWarning
from treadle.optim import (
    Cosine,
    Exponential,
    FunctionSchedule,
    Linear,
    OneCycle,
    ReduceOnPlateau,
    StepDecay,
    WarmupStableDecay,
)


@given(st.integers(0, 20), st.integers(1, 50), st.floats(0, 1), st.floats(0, 1))
def test_cosine_follows_its_formula(warmup, rest, start, floor):
    expected = [start + (1 - start) * t / warmup for t in range(warmup)]
    expected += [floor + (1 - floor) * (1 + math.cos(math.pi * t / rest)) / 2 for t in range(rest)]
    assert Cosine(warmup, start=start, floor=floor).values(warmup + rest) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (StepDecay(), [1, 1, 1, 1, 0.1, 0.1, 0.01, 0.01]),
        (StepDecay("3 epochs", 0.5, warmup=2), [0, 0.5, 1, 1, 1, 1, 0.5, 0.5]),
        (Linear(1, 0.5, warmup=2, length=4), [0, 0.5, 1, 0.75, 0.5, 0.5, 0.5, 0.5]),
        (Linear(per_epoch=True), [1, 1, 0.75, 0.75, 0.5, 0.5, 0.25, 0.25]),
        (Exponential(0.25, floor=0.1), [1, 0.5, 0.25, 0.125, 0.1, 0.1, 0.1, 0.1]),
        (WarmupStableDecay(0.25, "2 epochs", floor=0.2), [0, 0.5, 1, 1, 1, 0.8, 0.6, 0.4]),
        (FunctionSchedule(lambda progress: 8 * progress), list(range(8))),
    ],
    ids=repr,
)
def test_worked_values(schedule, expected):
    assert schedule.values(epochs=4, steps_per_epoch=2) == pytest.approx(expected)


@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("share", [0.0, 1 / 3, 0.5, 1.0])
def test_tiny_fits_have_sound_values(steps, share):
    for schedule in (OneCycle(share), Cosine(share), WarmupStableDecay(share, share)):
        assert all(0 <= value <= 1 for value in schedule.values(steps))


def test_the_repr_tells_schedules_apart_and_nothing_else():
    assert repr(Cosine(np.int64(1), per_epoch=True)) == "Cosine(warmup=1, per_epoch=True)"
    assert repr(Cosine(length=1)) != repr(Cosine(length=1.0))
    assert repr(FunctionSchedule(lambda p: 1 - p)) == repr(FunctionSchedule(lambda q: 1 - q))
    assert repr(FunctionSchedule(lambda p: 1 - p)) != repr(FunctionSchedule(lambda p: p))


def test_plot():
    (line,) = Linear().plot(steps=2, lr=0.5).axes[0].lines
    assert list(line.get_ydata()) == [0.5, 0.25]


def test_a_warm_up_longer_than_the_fit_warns():
    with pytest.warns(TreadleWarning, match="warms up for 100 steps, but the fit has only 10"):
        Cosine(100).values(10)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: Cosine(1e3), r"warmup must be an int of steps.*1000\.0"),
        (lambda: Cosine("2 days"), "'2 epochs'"),
        (lambda: Cosine(floor=2), "from 0 to 1"),
        (lambda: StepDecay([0.5, -1]), "but it is -1"),
        (lambda: OneCycle(div_factor=0), "above 0"),
        (lambda: Cosine("1 epoch").values(10), "steps in an epoch is not known"),
        (lambda: Cosine().values(epochs=2), "both epochs and steps_per_epoch"),
        (lambda: ReduceOnPlateau().values(10), "not known in advance"),
    ],
)
def test_errors(act, message):
    with pytest.raises(SettingError, match=message):
        act()
