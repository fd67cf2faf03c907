"""A Function's own backward is used, even where it matters only after the first verifications."""

import pytest
import torch
from tiered import quick
from torch import nn

import treadle as td


class Sign(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return (x > 0).to(x.dtype)

    @staticmethod
    def setup_context(context, inputs, output):
        pass

    @staticmethod
    def backward(context, gradient):
        return gradient


def directly(weight, x):
    return Sign.apply(weight * x) + Sign.apply(x)


def written_through_a_view(weight, x):
    filled = torch.zeros_like(x)
    filled[:4].add_(weight * x[:4])
    return Sign.apply(filled)


def under_vmap(weight, x):
    return torch.vmap(lambda row: Sign.apply(row))(weight * x)


def under_grad(weight, x):
    return weight * torch.func.grad(lambda z: (Sign.apply(z) + z).sum())(x)


@quick
@pytest.mark.parametrize("term", [directly, written_through_a_view, under_vmap, under_grad])
def test_a_late_term_trains_as_in_eager_mode(term):
    def task(model, x, *, step):
        return (model(x) + (step > 5) * term(model.weight[0], x) - 3).square().mean()

    def train(compile):
        torch.manual_seed(0)
        trainer = td.Trainer(nn.Linear(1, 1), task=task, optimizer="sgd", lr=0.05, compile=compile)
        trainer.fit(torch.ones(96, 1), batch_size=8, progress=False)
        return trainer

    compiled = train(True)
    torch.testing.assert_close(compiled.model.weight, train(False).model.weight)
    assert ("whole step" if term is directly else "backward") in compiled.explain()
