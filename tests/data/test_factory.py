import numpy as np
import pytest
import torch
from data.sources import Noisy, NoisyStream, opened
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from treadle.data import Batches, batch_length, is_batched
from treadle.errors import DataError, SettingError

X, Y = torch.ones(4, 3), torch.ones(4)


@pytest.mark.parametrize("data", [np.ones(100), Noisy(100), NoisyStream(100)])
def test_auto_is_64_and_none_the_whole_set(data):
    assert not is_batched(data)
    assert [batch_length(batch) for batch in opened(data).epoch(0)] == [64, 36]
    assert [batch_length(batch) for batch in opened(data, batch_size=None).epoch(0)] == [100]


class Centred(TensorDataset):
    def __getitems__(self, rows):
        return [(row,) for row in X[rows] - X[rows].mean(0)]


@pytest.mark.parametrize(
    ("data", "stacks"),
    [
        ((X, Y), True),
        (Noisy(), True),
        (NoisyStream(), True),
        (DataLoader(Subset(TensorDataset(X), [0, 1]), 2), True),
        (DataLoader(Subset(Centred(X), [0, 1]), 2), False),
        (Centred(X), False),
        (DataLoader(Noisy(), 2, collate_fn=lambda samples: default_collate(samples)), False),
        (Batches(NoisyStream(), collate=default_collate), False),
        (DataLoader([(X, Y)], batch_size=None), False),
        ([(X, Y)], False),
    ],
)
def test_only_batches_that_no_user_code_assembles_are_known_to_stack(data, stacks):
    assert opened(data).stacks is stacks


@pytest.mark.parametrize("size", [0, -1, 2.5, True, "all"])
def test_bad_batch_sizes(size):
    with pytest.raises(SettingError, match=f"batch_size={size!r} must be a whole number"):
        opened(X, batch_size=size)


@pytest.mark.parametrize(
    "data", [DataLoader(Noisy()), [(X, Y)], iter([X]), Batches(Noisy(), batch_sampler=[[0]])]
)
def test_batched_data_takes_no_size(data):
    with pytest.raises(SettingError, match="`train` is already batched"):
        opened(data, batch_size=8)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([X, Y], "list of 2 bare arrays"),
        ([], "empty list"),
        (list(zip(X, Y, strict=True)), "single samples"),
        (list(zip(X, Y[:, None], strict=True)), "single samples"),
        ([(torch.ones(3, 8, 8), 1)], "single samples"),
        ([{"ids": Y, "mask": Y, "label": 1}], "single samples"),
        ([([1.0, 2.0], 0)], "single samples"),
        ("train.csv", "Load the data"),
        (None, "`train` is None"),
        (Noisy(0), "`train` is empty"),
    ],
)
def test_what_is_not_data_is_refused(data, message):
    with pytest.raises(DataError, match=message):
        opened(data)


@pytest.mark.parametrize(
    "batch", [(X, Y), [X, Y], (X,), (X, Y, 0.5), (X, [0, 1, 0, 1]), {"x": X}, (X.T, Y)]
)
def test_lists_of_batches(batch):
    assert opened([batch] * 3).batches == 3


def test_batch_length():
    packed = pack_sequence([torch.ones(5), torch.ones(2)])
    batches = [X, ({"scale": torch.tensor(1), "x": X}, Y), (packed, Y), (["a", "b", "c"],)]
    assert [batch_length(batch) for batch in batches] == [4, 4, 2, 3]
    with pytest.raises(DataError, match="Cannot count the samples"):
        batch_length(3)


def test_batch_length_traces():
    scale = torch.compile(lambda b: b[1] * batch_length(b), backend="eager", fullgraph=True)
    assert scale((X, Y))[0] == scale(({"x": X}, Y))[0] == 4
