"""A callback that changes the loss has, on each member, the effect that it has on a lone model."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import toys
from torch import nn

import treadle as td

X = torch.linspace(-1, 1, 48, dtype=torch.float64).view(16, 3).sin()
FIT = {"train": (X, X[:, :1] * 2), "epochs": 3, "batch_size": 4, "progress": False}


class Shifted(nn.Module):
    shift = 0.0

    def forward(self, prediction, target):
        return F.mse_loss(prediction, target + self.shift)


def attribute():
    loss = Shifted()
    return loss, lambda _: setattr(loss, "shift", loss.shift + 1)


def tensor():
    loss = Shifted()
    loss.shift = shift = torch.zeros(())
    return loss, lambda _: shift.add_(1)


def keyword():
    options = {"shift": 0.0}
    loss = partial(lambda p, y, given: F.mse_loss(p, y + given["shift"]), given=options)
    return loss, lambda _: options.update(shift=options["shift"] + 1)


def closure():
    shift = 0.0

    def rise(_):
        nonlocal shift
        shift += 1

    return lambda prediction, target: F.mse_loss(prediction, target + shift), rise


def scalar():
    shift = td.Scalar(0.0)
    return lambda p, y: F.mse_loss(p, y + shift.tensor), lambda _: shift.tensor.add_(1)


@pytest.mark.parametrize("vectorize", [True, False])
@pytest.mark.parametrize("make", [attribute, tensor, keyword, closure, scalar])
def test_an_annealed_loss_trains_each_member_as_if_alone(make, vectorize):
    models = [nn.Linear(3, 1).double() for _ in range(3)]
    alone, (loss, rise) = copy.deepcopy(models), make()
    ensemble = td.Ensemble(models, loss, lr=0.1, seed=[1, 2, 3], vectorize=vectorize)
    ensemble.fit(**FIT, callbacks=[toys.callback(after_epoch=rise)])
    if make is attribute:
        assert ("vectorised" in ensemble.explain()) == vectorize
    for seed, (member, model) in enumerate(zip(models, alone, strict=True), 1):
        loss, rise = make()
        trainer = td.Trainer(model, loss, lr=0.1, seed=seed)
        trainer.fit(**FIT, callbacks=[toys.callback(after_epoch=rise)])
        torch.testing.assert_close(member.state_dict(), model.state_dict())
