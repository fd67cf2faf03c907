"""A sampler that changes itself as it is read resumes exactly, and a diagnosis leaves it alone."""

import random

import numpy as np
import pytest
import runs_by_trainer as runs
import torch
import torch.nn.functional as F
import toys
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle as td

pytestmark = pytest.mark.filterwarnings("error::treadle.TreadleWarning")
X = torch.linspace(-1, 1, 48).view(16, 3).sin()


class Buckets:
    def __init__(self):
        self.buckets, self.passes = [list(range(8)), np.arange(8, 16)], 0

    def __len__(self):
        return 16

    def __iter__(self):
        self.passes += 1
        for bucket in self.buckets:
            random.shuffle(bucket)
        return iter(np.roll(np.concatenate(self.buckets), self.passes).tolist())


def script(*callbacks, run=None, diagnose=False):
    torch.manual_seed(0)
    trainer = td.Trainer(nn.Linear(3, 1), F.mse_loss, lr=0.1, seed=0, compile=False, run=run)
    loader = DataLoader(TensorDataset(X, X[:, :1]), 4, sampler=Buckets())
    if diagnose:
        trainer.find_lr(loader, steps=12, divergence=None, end=1e-3)
        trainer.summary(loader)
    toys.fit(trainer, loader, epochs=3, callbacks=callbacks)
    return runs.outcome(trainer)


@pytest.mark.parametrize("every", [6, "1 epoch"])
def test_a_resume_goes_on_from_the_samplers_state(tmp_path, every):
    run = td.Run(tmp_path, resume=True, save_every=every)
    with pytest.raises(runs.Crash):
        script(runs.at_step(7, runs.crash), run=run)
    assert script(run=run) == script()


def test_a_diagnosis_leaves_the_sampler_as_it_was():
    assert script(diagnose=True) == script()
