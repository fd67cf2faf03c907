"""A small fit with two optimizers, in a module that other ranks can import."""

import torch
import torch.nn.functional as F
from torch import nn

import treadle as td

GENERATOR = torch.Generator().manual_seed(0)
X, Y = (torch.randn(24, width, generator=GENERATOR).double() for width in (3, 2))
SGD = td.Optimizer("sgd", parameters="0", momentum=0.9, lr=0.1)
ADAM = td.Optimizer("adam", lr=0.01)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()


def make(optimizer=(SGD, ADAM), model=None, **arguments):
    model = mlp() if model is None else model
    return td.Trainer(model, F.mse_loss, optimizer=optimizer, seed=0, **arguments)


def fit(trainer, **arguments):
    settings = {"epochs": 2, "batch_size": 8, "shuffle": False, "progress": False}
    trainer.fit((X, Y), **settings | arguments)
    return trainer.model


def on_a_rank(parallel, folder):
    fit(trainer := make(parallel=parallel, clip=0.1))
    return trainer.predict(X)
