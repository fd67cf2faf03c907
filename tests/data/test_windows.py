import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import treadle as td
from treadle.data import open_source

VALUES = np.arange(60.0).reshape(30, 2)
DAYS = pd.date_range("2020-01-01", periods=30)
FRAME = pd.DataFrame(VALUES, columns=["a", "b"])


def opened(data):
    cpu = torch.device("cpu")
    return open_source(data, name="train", batch_size=None, device=cpu, dtype=torch.float64)


@pytest.mark.parametrize(
    ("data", "column"),
    [
        (VALUES, 1),
        (np.asfortranarray(VALUES), -1),
        (torch.tensor(VALUES), [1]),
        (VALUES.tolist(), 1),
        (FRAME.astype({"a": int}), "b"),
        (FRAME.set_index(DAYS), "b"),
        (FRAME.set_index(DAYS.to_period()), "b"),
        (FRAME.assign(day=DAYS.tz_localize("UTC")), "b"),
        (FRAME.assign(day=DAYS.astype(str)), ["b"]),
    ],
)
def test_windows_are_slices_of_any_form_of_data(data, column):
    inputs, target = opened(td.Windows(data, 5, 2, stride=3, target=column)).peek()
    starts = range(0, 24, 3)
    np.testing.assert_array_equal(inputs, [VALUES[at : at + 5] for at in starts])
    np.testing.assert_array_equal(target, [VALUES[at + 5 : at + 7, 1:] for at in starts])


@given(st.integers(1, 8), st.integers(0, 5), st.integers(1, 3), st.integers(15, 30))
def test_no_part_learns_from_rows_of_another(length, horizon, stride, cut):
    parts = td.Windows(np.arange(60), length, horizon, stride=stride).split(cut, 0.75)
    for part, first, end in zip(parts, (0, cut, 45), (cut, 45, 60), strict=True):
        learnt = torch.stack([window[1] if horizon else window for window in part])
        assert learnt.min() == (max(first, length) if horizon else first)
        assert end - stride <= learnt.max() < end


def test_the_etth1_protocol_counts_and_copies_nothing():
    table = pd.DataFrame(np.zeros((14_400, 70))).assign(day=np.arange(14_400))
    tracemalloc.start()
    parts = td.Windows(table, 336, 96, time="day").split(8_640, 11_520)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(map(len, parts)) == [8_209, 2_785, 2_785]
    assert peak < table.size * 8 / 4


def test_a_date_is_a_boundary():
    _, later = td.Windows(FRAME.set_index(DAYS), 5, 2).split("2020-01-21")
    np.testing.assert_array_equal(later[0][1], VALUES[20:22])


def test_the_fingerprint_covers_a_parts_own_rows():
    changed = VALUES.copy()
    changed[25] += 1
    one, other = (td.Windows(values, 5, 2).split(20) for values in (VALUES, changed))
    pairs = zip(one, other, strict=True)
    same = [opened(a).fingerprint() == opened(b).fingerprint() for a, b in pairs]
    assert same == [True, False]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: td.Windows(FRAME.set_index(DAYS[::-1]), 5), "index must rise.* row 1 has"),
        (lambda: td.Windows(FRAME.assign(t=DAYS[0]), 5), "Column 't' must rise"),
        (lambda: td.Windows(FRAME.assign(t=DAYS, u=DAYS), 5), "all hold dates"),
        (lambda: td.Windows(FRAME.assign(t="x"), 5), "Column 't'.* not a number"),
        (lambda: td.Windows(FRAME, 5, 1, target="c"), "target='c' must be among"),
        (lambda: td.Windows(FRAME, 0), "length=0 must"),
        (lambda: td.Windows(VALUES, 29, 2), "hold no window"),
        (lambda: td.Windows(VALUES, 5, 2).split(0.7, 0.1), "must rise"),
        (lambda: td.Windows(VALUES, 5, 2).split("2020"), "A date needs"),
        (lambda: td.split(td.Windows(VALUES, 5, 2)), "by time"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(td.TreadleError, match=message):
        make()
