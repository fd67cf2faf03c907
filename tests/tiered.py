"""Models and checks for the tests of the compiled tiers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle as td
from treadle.compile.kernels import dropout

WHOLE, MODEL, EAGER = "whole step compiled", "model and loss compiled", "eager"
REGIONS = "compiled between graph breaks"
NO_REGION = "no part of the model is worth compiling"
quick = pytest.mark.usefixtures("quick_compiler")


def without_building(graph, inputs, *_, **__):
    """Stand in for Inductor: functionalise, draw the same masks, and generate no C++."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.backends.debugging import boxed_nop

    options = {"decompositions": dropout.DECOMPOSITIONS, "keep_inference_input_mutations": True}
    return aot_autograd(fw_compiler=boxed_nop, **options)(graph, inputs)


class OwnAdamW(torch.optim.AdamW):
    """treadle cannot know that a subclass updates as its parent does."""


class Mixed(nn.Module):
    """Reaches each of the CPU rewrites."""

    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.head = nn.Linear(72, 3)

    def forward(self, x):
        tokens = self.image(x).view(len(x), 8, 9).reshape(-1, 18, 4)
        return self.head((torch.softmax(tokens @ tokens.mT, -1) @ tokens).flatten(1))


def small():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3)).double()


def rows(count=24, shape=(4,)):
    return torch.randn(count, *shape, dtype=torch.float64), torch.randint(3, (count,))


def fit(model, data, *, steps=12, callbacks=(), loss=F.cross_entropy, **settings):
    trainer = td.Trainer(model, loss, lr=0.01, seed=0, **settings)
    size = 4 if isinstance(data, tuple) else "auto"
    trainer.fit(data, steps=steps, batch_size=size, callbacks=callbacks, progress=False)
    return trainer


def assert_same(one, other, tolerance=1e-8):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=tolerance)


def assert_compiled_means_the_same(model, tier, data=None, callbacks=tuple, **settings):
    data, twin = data or rows(), copy.deepcopy(model)
    trainer = fit(model, data, compile=True, callbacks=callbacks(), **settings)
    fit(twin, data, compile=False, callbacks=callbacks(), **settings)
    explained = trainer.explain()
    assert explained.startswith(tier) or (tier == REGIONS and NO_REGION in explained), explained
    assert_same(model, twin)
    return twin
