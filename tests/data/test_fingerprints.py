import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from treadle.data import open_source


class Augmented:
    def __init__(self, values, draw=np.random.rand):
        self.values, self.draw, self.file = values, draw, None

    def __len__(self):
        return len(self.values)

    def __getitem__(self, row):
        self.file = "open"
        return self.values[row] + self.draw(), row


def fingerprint(data):
    cpu = torch.device("cpu")
    return open_source(data, name="train", device=cpu, dtype=torch.float32).fingerprint()


@pytest.mark.parametrize(
    "form",
    [
        Augmented,
        lambda values: DataLoader(Augmented(values), 4, shuffle=True),
        lambda values: DataLoader(Subset(TensorDataset(values), range(20)), 4),
    ],
)
def test_other_data_of_the_same_size_is_told_apart(form):
    values = torch.randn(30, 2)
    assert fingerprint(form(values)) == fingerprint(form(values.clone()))
    assert fingerprint(form(values)) != fingerprint(form(values + 1))


def test_samples_that_vary_by_themselves_are_not_hashed():
    counting = Augmented(torch.ones(9), itertools.count().__next__)
    private = Augmented(torch.ones(9))
    private.generator = np.random.default_rng()
    assert "content of train" not in fingerprint(counting) | fingerprint(private)


def test_a_file_opened_on_first_use_is_left_for_the_workers():
    dataset = Augmented(torch.ones(9))
    assert "content of train" in fingerprint(DataLoader(Subset(dataset, [0, 1])))
    assert dataset.file is None
