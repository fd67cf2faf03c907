import numpy as np
import pytest
import scipy.sparse
import torch
from data.sources import opened, whole

from treadle.data import RowView
from treadle.errors import DataError

VALUES = np.arange(12.0).reshape(4, 3)
pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    "x",
    [
        np.broadcast_to(VALUES, (4, 3)),
        VALUES[::-1, ::-1].copy()[::-1, ::-1],
        VALUES.astype(">f8"),
        VALUES.astype(np.float16),
        VALUES.astype(np.longdouble),
        VALUES.astype(object),
        np.asfortranarray(VALUES),
        np.ma.masked_array(VALUES),
        VALUES.tolist(),
        scipy.sparse.coo_matrix(VALUES),
        scipy.sparse.csc_array(VALUES),
        torch.tensor(VALUES, requires_grad=True),
        torch.tensor(VALUES.T.copy()).T,
        torch.tensor(VALUES).to_sparse(),
        RowView(VALUES[::-1], [3, 2, 1, 0]),
    ],
)
@pytest.mark.parametrize("size", [1, 3])
def test_every_kind_of_array_gives_the_same_batches(x, size):
    batches = list(opened(x, batch_size=size).epoch(0))
    assert all(batch.is_contiguous() and not batch.requires_grad for batch in batches)
    torch.testing.assert_close(torch.cat(batches), torch.tensor(VALUES).float(), rtol=0, atol=0)


def test_a_read_only_memory_map(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    batch = whole(np.load(tmp_path / "x.npy", mmap_mode="r"), dtype=torch.float64)
    assert torch.equal(batch, torch.tensor(VALUES))


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("bool", torch.bool),
        ("uint8", torch.uint8),
        ("int32", torch.int32),
        ("uint16", torch.int32),
        ("uint32", torch.int64),
        ("uint64", torch.int64),
    ],
)
def test_integers_stay_integers(make, given, expected):
    torch.testing.assert_close(whole(make(np.ones(3, given))), torch.ones(3, dtype=expected))


def test_masked_values_are_nan():
    assert whole(np.ma.masked_array([1.0, 2.0], [True, False])).isnan().tolist() == [True, False]


def test_values_that_do_not_fit_are_refused():
    with pytest.raises(DataError, match=f"uint64 value {2**63}"):
        whole(np.array([2**63], np.uint64))
    with pytest.raises(DataError, match=r"`train\[1\]` holds 'cat'"):
        opened((np.ones(2), ["cat", "dog"]))


@pytest.mark.parametrize(
    "key", [1, slice(1, None), (slice(None), 0), (1, 2), (..., 0), [True, False, True], ([0], [1])]
)
def test_a_row_view_indexes_like_the_rows(key):
    np.testing.assert_array_equal(RowView(VALUES, [3, 0, 2])[key], VALUES[[3, 0, 2]][key])
