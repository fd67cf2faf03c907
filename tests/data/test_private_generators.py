"""A resume puts back the generators that the training data holds."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from data.sources import opened
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

import treadle as td


class Jittered(Dataset):
    def __init__(self):
        self.rng, self.shared = np.random.default_rng(0), np.random.random_sample.__self__
        self.others = [random.Random(0), np.random.RandomState(0), torch.Generator().manual_seed(0)]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        python, legacy, tensors = self.others
        draws = self.rng.normal(), python.random(), legacy.randn(), self.shared.rand()
        return torch.tensor(draws) + torch.rand(4, generator=tensors), torch.tensor([index / 8])


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in range(8))


class Pairs:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return (self.rng.choice(8, 2).tolist() for _ in range(4))


FORMS = {
    "dataset": lambda rows: (rows, 2),
    "workers": lambda rows: (td.Batches(rows, workers=2), 2),
    "sampler": lambda rows: (td.Batches(rows, batch_sampler=Pairs()), "auto"),
    "loader": lambda rows: (DataLoader(Subset(rows, range(8)), 2, shuffle=True), "auto"),
    "stream": lambda rows: (Stream(rows), 2),
}


@pytest.mark.filterwarnings("ignore:.*batch 4 came out differently")  # By validation's first look.
@pytest.mark.parametrize("stop", [4, 6])
@pytest.mark.parametrize("form", FORMS)
def test_a_resume_equals_the_unbroken_run(form, stop, tmp_path):
    def train(folder, stop=None):
        torch.manual_seed(0)
        data, size = FORMS[form](rows := Jittered())
        run = td.Run(tmp_path / folder, resume=True)
        trainer = td.Trainer(torch.nn.Linear(4, 1), F.mse_loss, seed=0, run=run)
        valid = Subset(rows, [0, 1])  # It draws from the same generators.
        for state in trainer.steps(data, valid, epochs=3, batch_size=size, progress=False):
            if state.step == stop:
                break
        return trainer.model.weight, trainer.state.metrics.get("valid_loss")

    train("broken", stop)
    torch.testing.assert_close(train("broken"), train("whole"), rtol=0, atol=0)


def test_a_process_does_not_take_the_generators_of_another():
    source = opened(Jittered(), training=True)
    list(source.epoch(0))
    other = opened(rows := Jittered(), training=True)
    other.load_state_dict(source.state_dict() | {"borrowed": True})
    assert rows.rng.normal() == np.random.default_rng(0).normal()
