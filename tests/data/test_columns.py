"""Tables whose columns or rows do not line up are refused."""

import datetime

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import toys
from data.sources import opened, whole

import treadle as td

X, Y = toys.classes()
FRAME, LABELS = pd.DataFrame(X.numpy(), columns=list("abcd")), pd.Series(Y.numpy())


@pytest.fixture(params=["pandas", "polars"])
def frame(request):
    return pytest.importorskip(request.param).DataFrame(FRAME.to_dict("list"))


def fitted(data, model=None):
    trainer = toys.trainer(model)
    toys.fit(trainer, data)
    return trainer


def joining():
    return toys.Wrapped(lambda net, u, v: net(torch.column_stack([u, v])))


@pytest.mark.parametrize("form", [lambda *data: data, lambda *data: [data]])
def test_columns_keep_their_order_in_memory_and_in_batches(frame, form):
    trainer, other = fitted(form(frame, Y)), frame[["b", "a", "c", "d"]]
    np.testing.assert_array_equal(trainer.predict(frame), trainer.predict(X))
    for use in (lambda: trainer.predict(other), lambda: trainer.evaluate(form(other, Y))):
        with pytest.raises(td.DataError, match=r"columns \['b', 'a'.*trained on \['a', 'b'"):
            use()
    with pytest.raises(td.DataError, match="same order"):
        fitted([(frame, Y), (other, Y)])


def test_tables_in_a_dict_go_by_their_keys(frame):
    left, right = frame[["a", "b"]], frame[["c", "d"]]
    trainer = toys.trainer(joining())
    trainer.load_state_dict(fitted(({"u": left, "v": right}, Y), joining()).state_dict())
    wanted = trainer.model.net(X).detach()
    np.testing.assert_allclose(trainer.predict({"v": right, "u": left}), wanted, atol=1e-6)
    for wrong in ({"v": frame[["d", "c"]], "u": left}, {"u": right, "v": left}):
        with pytest.raises(td.DataError, match="same columns"):
            trainer.predict(wrong)


def test_series_that_swap_places_are_refused(frame):
    model = toys.Wrapped(lambda net, u, v: net(torch.column_stack([u, v, u, v])))
    trainer = fitted((frame["a"], frame["b"], Y), model)
    with pytest.raises(td.DataError, match="same columns"):
        trainer.predict((frame["b"], frame["a"]))


def test_one_row_as_a_series_has_its_labels_checked():
    trainer = fitted((FRAME, LABELS))
    np.testing.assert_allclose(trainer.predict(FRAME.iloc[0]), trainer.predict(X)[0], atol=1e-6)
    with pytest.raises(td.DataError, match="same order"):
        trainer.predict(FRAME.iloc[0, ::-1])


def test_rows_that_match_in_part_are_refused_unless_one_table_has_no_labels():
    with pytest.raises(td.DataError, match="only in part: row 3 is 4 in one and 3 in the other"):
        opened(({"plain": FRAME[:-1], "x": FRAME.drop(3)}, LABELS.drop(9)))
    kept = LABELS.drop(3)
    assert whole((FRAME.drop(3).reset_index(drop=True), kept))[1].tolist() == kept.tolist()


def test_columns_of_no_numbers_are_named():
    with pytest.raises(td.DataError, match=r"Column 'd'.*Interval"):
        opened(FRAME.assign(d=pd.cut(FRAME.d, 3)))
    polars = pytest.importorskip("polars")
    with pytest.raises(td.DataError, match="Column 'day'"):
        opened(polars.DataFrame({"a": [1.0], "day": [datetime.date(2020, 1, 1)]}))


@pytest.mark.parametrize("kind", [scipy.sparse.dok_matrix, scipy.sparse.dok_array])
def test_a_sparse_matrix_that_is_a_dict_is_one_array(kind):
    assert torch.equal(whole((kind(X.numpy()), Y))[0], X)
    assert td.split(kind(X.numpy()), 2)[1].shape == (2, 4)
