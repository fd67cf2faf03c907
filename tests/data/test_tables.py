from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
from data.sources import opened, whole

from treadle.errors import DataError

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.Series([1, 2], dtype="Int64"), [1, 2]),
        (pd.Series([1, 2], dtype="category"), [1, 2]),
        (pd.Series([1, 2], dtype=object), [1, 2]),
        (pd.Series([0, 2], dtype="Sparse[int]"), [0, 2]),
        (pd.Series([True, False], dtype="boolean"), [True, False]),
        (pd.Series([1.5, None], dtype="Float64"), [1.5, np.nan]),
        (pd.Series([1.5, None], dtype="category"), [1.5, np.nan]),
        (pd.Series([1.5, pd.NA], dtype=object), [1.5, np.nan]),
        (pd.Series([Decimal("1.5"), 2]), [1.5, 2.0]),
    ],
)
def test_pandas_types(column, expected):
    x, y = whole((column.to_frame(), column))
    torch.testing.assert_close(y, torch.tensor(expected), equal_nan=True)
    torch.testing.assert_close(x[:, 0], y, equal_nan=True)


def test_a_frame_takes_the_type_that_holds_all_columns():
    frame = pd.DataFrame({"a": [1, 2], "b": [True, False], "c": np.array([3, 4], np.uint64)})
    torch.testing.assert_close(whole(frame), torch.tensor([[1, 1, 3], [2, 0, 4]]))
    expected = torch.tensor([[1, 1, 3, 0.5], [2, 0, 4, 0.5]])
    torch.testing.assert_close(whole(frame.assign(d=0.5)), expected)
    assert opened(frame).columns == {"0": ("a", "b", "c")}


def test_columns_keep_their_order_when_reordered():
    frame = pd.DataFrame(np.arange(6).reshape(2, 3), columns=list("abc"))
    assert whole(frame[["c", "a", "b"]]).tolist() == [[2, 0, 1], [5, 3, 4]]
    assert whole(frame.iloc[::-1, ::-1]).tolist() == [[5, 4, 3], [2, 1, 0]]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["north", "south"], "holds 'north'"),
        (pd.Categorical(["north", "south"]), "holds 'north'"),
        ([1.0, "?"], r"holds '\?'"),
        (pd.to_datetime(["2020-01-01"] * 2), "holds '2020-01-01"),
        (pd.to_datetime(["2020-01-01"] * 2, utc=True), "holds .*2020-01-01"),
        ([np.ones(2), np.ones(2)], "holds array.*np.stack"),
        (pd.array([1, None], dtype="Int64"), "holds integers or booleans, with 1 missing"),
    ],
)
def test_a_bad_column_is_named(column, message):
    with pytest.raises(DataError, match=f"Column 'bad' of `train` {message}"):
        opened(pd.DataFrame({"good": [1.0, 2.0], "bad": column}))


def test_the_same_labels_in_another_order_are_ambiguous():
    frame = pd.DataFrame({"x": [1.0, 2.0, 3.0], "y": [0, 1, 2]})
    with pytest.raises(DataError, match="same index labels in a different order"):
        opened((frame[["x"]], frame["y"][::-1]))
    assert whole((frame[["x"]], frame["y"].set_axis([7, 8, 9])))[1].tolist() == [0, 1, 2]
