import numpy as np
import pandas as pd
import pytest
import torch
from data.sources import Noisy, NoisyStream, whole
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from treadle.data import Batches, RowView, split
from treadle.errors import DataError, SettingError


def test_parts_keep_structure_types_and_pairing():
    rows = np.arange(10)
    data = ({"a": pd.DataFrame({"v": rows}), "b": torch.arange(10)}, rows.tolist())
    (_, y_train), (x_valid, y_valid) = split(data, 0.3)
    assert (len(y_valid), sorted(y_train + y_valid)) == (3, rows.tolist())
    assert x_valid["a"]["v"].tolist() == x_valid["b"].tolist() == y_valid == sorted(y_valid)
    assert split(data, 3)[1][1] == y_valid != split(data, 3, seed=1)[1][1]


@given(st.lists(st.integers(0, 3), min_size=5, max_size=60), st.integers(0, 9))
def test_each_class_keeps_its_share(labels, seed):
    y = np.array(labels)
    _, (_, held) = split((y, y), 0.25, seed=seed, stratify=True)
    assert len(held) == round(len(y) / 4)
    exact = np.bincount(y, minlength=4) * len(held) / len(y)
    assert np.abs(np.bincount(held, minlength=4) - exact).max() <= 1


@pytest.mark.parametrize("labels", [["a"] * 15 + ["b"] * 5, np.eye(2)[[0] * 15 + [1] * 5]])
def test_labels_of_any_kind(labels):
    assert (split(np.arange(20), stratify=labels)[1] >= 15).sum() == 1


def test_a_memory_map_is_not_read(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(20).reshape(10, 2))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    train, _ = split((x, np.arange(10)))
    _, (view, y) = split(train)
    assert isinstance(view, RowView)
    assert np.asarray(view)[:, 0].tolist() == whole(view)[:, 0].tolist() == (2 * y).tolist()


def test_datasets():
    y = torch.tensor([0] * 15 + [1] * 5)
    for dataset in (TensorDataset(y, y), Batches(list(zip(y, y.tolist(), strict=True)))):
        assert whole(split(dataset, stratify=True)[1])[1].tolist() == [0, 0, 0, 1]
    assert [len(part) for part in split(Noisy(10))] == [8, 2]


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (np.ones(5), {"valid": 1.0}, SettingError, "valid=1.0 must be a fraction"),
        (np.ones(5), {"valid": 5}, DataError, "holds out 5 of 5"),
        (np.ones(5), {"stratify": True}, SettingError, "stratify=labels"),
        (Noisy(5), {"stratify": [0, 1]}, DataError, "has 5 samples"),
        ((np.ones(9), np.linspace(0, 1, 9)), {"stratify": True}, DataError, "Bin a continuous"),
        ((np.ones(5), np.ones(4)), {}, DataError, "different lengths"),
        ([np.ones(5), np.ones(5)], {}, DataError, "bare arrays"),
        (NoisyStream(), {}, DataError, "needs arrays or a map-style Dataset"),
    ],
)
def test_bad_splits(data, options, error, message):
    with pytest.raises(error, match=message):
        split(data, **options)
