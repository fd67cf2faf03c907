import weakref
from collections import namedtuple
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import torch
import toys
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from toys import Wrapped, classes

import treadle as td
from treadle.predict.concat_outputs import Concatenator

X, Y = classes(9)
Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Result:
    value: Any
    extra: Any = None


def predict(function, batch_size, x=X):
    return toys.trainer(Wrapped(lambda _, x: function(x))).predict(x, batch_size=batch_size)


@pytest.fixture(params=[1, 2, 3, 4, None])
def batch_size(request):
    return request.param


def test_predictions_keep_the_structure_of_the_output(batch_size):
    result = predict(lambda x: {"a": Pair(x, [x[:, 0], x.numpy()]), "b": Result(x)}, batch_size)
    for array in (result["a"].first, result["a"].second[1], result["b"].value):
        assert isinstance(array, np.ndarray)
        np.testing.assert_array_equal(array, X)
    np.testing.assert_array_equal(result["a"].second[0], X[:, 0])
    assert result["b"].extra is None


def test_a_model_may_squeeze_its_output(batch_size):
    np.testing.assert_array_equal(predict(lambda x: x.squeeze(), batch_size), X)
    np.testing.assert_array_equal(predict(lambda x: x[:, :1].squeeze(), batch_size), X[:, 0])


def test_lists_with_an_item_for_each_sample_are_chained(batch_size):
    assert predict(lambda x: [str(row) for row in x], batch_size) == [str(row) for row in X]
    found = predict(lambda x: [{"boxes": row[row > 0]} for row in x], batch_size)
    assert [item["boxes"].tolist() for item in found] == [row[row > 0].tolist() for row in X]


@pytest.mark.parametrize("batch_size", [3, 4, None])
def test_a_recurrent_state_is_joined_along_its_samples(batch_size):
    gru, x = nn.GRU(4, 5, num_layers=2, batch_first=True), torch.randn(9, 6, 4)
    for found, expected in zip(predict(gru, batch_size, x), gru(x), strict=True):
        np.testing.assert_allclose(found, expected.detach(), atol=1e-6)


def test_half_precision_comes_back_as_float32():
    assert predict(lambda x: x.bfloat16(), 4).dtype == np.float32


def test_outputs_that_make_no_array_are_refused():
    with pytest.raises(td.ModelError, match=r"several shapes.*Pad them"):
        predict(lambda x: x @ x.T, 5)
    with pytest.raises(td.ModelError, match="one structure"):
        predict(lambda x: {len(x): x}, 5)


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: {"rows": rows}])
def test_a_model_may_fill_the_same_memory_for_every_batch(wrap):
    memory, x = torch.zeros(3, 4), torch.randn(12, 4)
    trainer = toys.trainer(toys.Wrapped(lambda _, rows: wrap(memory.copy_(rows))))
    np.testing.assert_equal(trainer.predict(x, batch_size=3), wrap(x.numpy()))


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: (rows, rows)])
def test_a_prediction_does_not_keep_what_it_is_a_view_of(wrap):
    made = []

    def last_state(_, x):
        assert not any(alive() is not None for alive in made[:-1])
        states = x.numpy().repeat(100, 1)
        made.append(weakref.ref(states))
        return wrap(torch.from_numpy(states)[:, -1])

    x = torch.randn(20, 4)
    predictions = toys.trainer(toys.Wrapped(last_state)).predict(x, batch_size=4)
    np.testing.assert_equal(predictions, wrap(x[:, -1].numpy()))


@given(
    st.lists(st.tuples(st.integers(1, 3), st.sampled_from([2, 2, 2, 5])), min_size=1, max_size=5),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]),
)
def test_rows_come_back_as_they_went_in(shapes, dtype):
    parts, concatenator = (
        [torch.randint(2, shape[::-1]).to(dtype).T for shape in shapes],
        Concatenator(),
    )
    for part in parts:
        concatenator.add(part, len(part))
    assume(any(rows != width for rows, width in shapes))  # Else it may be a table of pairs.
    joined = concatenator.join()
    assert [row.tolist() for row in joined] == [row for part in parts for row in part.tolist()]
    assert joined[0].flags.writeable


def test_a_conjugate_view_is_given_as_its_values():
    predictions = predict(lambda x: torch.complex(x, x).conj(), 4)
    np.testing.assert_array_equal(predictions, X.numpy() * (1 - 1j))
