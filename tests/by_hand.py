"""A small float64 problem, and the plain torch loop that updates are compared with."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import treadle as td

BATCH = 4


def problem(samples=16, norm=False):
    """Return a model, its twin for the reference, and data."""
    middle = [nn.BatchNorm1d(5)] if norm else []
    model = nn.Sequential(nn.Linear(3, 5, bias=not norm), *middle, nn.Tanh(), nn.Linear(5, 1))
    data = torch.randn(samples, 3).double(), torch.randn(samples, 1).double()
    return model.double(), copy.deepcopy(model), data


def batches(data, size=BATCH):
    return list(zip(*(part.split(size) for part in data), strict=True))


def updates(model, optimizer, data, epochs=1, clip=None, loss=F.mse_loss):
    """Train by hand, yielding the loss after each update."""
    for x, y in batches(data) * epochs:
        optimizer.zero_grad()
        value = loss(model(x), y)
        value.backward()
        if clip is not None:
            clip(model.parameters())
        optimizer.step()
        yield value.item()


def fit(trainer, data, valid=None, **arguments):
    """Fit on the batches that `updates` takes."""
    settings = {"batch_size": BATCH, "shuffle": False, "progress": False} | arguments
    return trainer.fit(data, valid, **settings)


def trainer_for(model, loss=F.mse_loss, **arguments):
    return td.Trainer(model, loss, **{"lr": 0.05, "compile": False} | arguments)


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def assert_close(found, expected, tolerance=1e-9):
    """Compare two models, or dicts of tensors."""
    found, expected = (v.state_dict() if isinstance(v, nn.Module) else v for v in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def assert_tier(trainer, compiled, tier="whole step"):
    assert trainer.explain().startswith(tier if compiled else "eager"), trainer.explain()
