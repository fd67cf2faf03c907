import random

import numpy as np
import pytest
import torch
from torch import nn

import treadle as td

DATA = torch.linspace(-1, 1, 24).view(12, 2), torch.ones(12, 1)


class Secretive(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(2, 1)
        self.torch, self.python = torch.Generator().manual_seed(1), random.Random(2)
        self.numpy, self.legacy = np.random.default_rng(3), np.random.RandomState(4)
        self.register_buffer("mean", torch.zeros(2), persistent=False)
        self.register_buffer("carried", None, persistent=False)

    def forward(self, x):
        noise = self.python.random() + self.numpy.normal() + self.legacy.normal()
        x = x + torch.rand(x.shape, generator=self.torch) + noise
        self.mean.lerp_(x.mean(0), 0.5)
        self.carried = x.mean() if self.carried is None else self.carried / 2 + x.mean()
        return super().forward(x - self.mean + self.carried)


def fit(run=None, leave_at=None):
    trainer = td.Trainer(Secretive(), nn.MSELoss(), lr=0.1, seed=0, run=run)
    for state in trainer.steps(DATA, steps=7, batch_size=4, progress=False):
        if state.step == leave_at:
            break
    return trainer


def test_a_resume_has_the_models_own_generators_and_unsaved_buffers(tmp_path):
    fit(tmp_path, leave_at=4)
    resumed = fit(td.Run(tmp_path, resume=True))
    assert torch.equal(resumed.model.weight, fit().model.weight)


@pytest.mark.parametrize("name", ["saved", "saved.pt"])
def test_a_load_brings_the_unsaved_buffers_that_the_fit_changed(tmp_path, name):
    trained = fit()
    path = trained.save(tmp_path / name)
    other = td.Trainer(Secretive(), nn.MSELoss())
    td.load_weights(other.model, path)
    assert other.model.mean.tolist() == [0, 0]
    other.load(path)
    assert other.model.mean.equal(trained.model.mean)


def test_a_resume_does_not_try_the_validation_data_again(tmp_path):
    def weight(run=None, leave_at=None):
        trainer = td.Trainer(Secretive(), nn.MSELoss(), lr=0.1, seed=0, run=run, compile=False)
        unlike = DATA[0], DATA[1][:, 0]  # So the model is called on it before the first update.
        states = trainer.steps(DATA, unlike, steps=7, batch_size=4, progress=False)
        any(state.step == leave_at for state in states)
        states.close()
        return trainer.model.weight

    weight(tmp_path, leave_at=4)
    assert torch.equal(weight(td.Run(tmp_path, resume=True)), weight())
