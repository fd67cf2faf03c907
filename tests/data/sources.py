"""Small helpers that the tests of the data package share."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from treadle.data import open_source
from treadle.nested import map_leaves


def opened(data, **options):
    defaults = {"name": "train", "device": torch.device("cpu"), "dtype": torch.float32}
    return open_source(data, **defaults | options)


def whole(data, **options):
    (batch,) = opened(data, batch_size=None, **options).epoch(0)
    return batch


def plain(batches):
    return [map_leaves(torch.Tensor.tolist, batch) for batch in batches]


def noise():
    return torch.tensor([torch.rand(()), np.random.randn(), random.random()])


class Noisy(Dataset):
    """Draws from every global generator, as augmentation does."""

    def __init__(self, rows=20):
        self.rows, self.loads = rows, 0

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        self.loads += 1
        return noise(), index


class NoisyStream(IterableDataset):
    def __init__(self, rows=20):
        self.rows = rows

    def __iter__(self):
        return ((noise(), index) for index in range(self.rows))
