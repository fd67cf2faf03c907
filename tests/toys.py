"""Small models, data and callbacks for tests that go through the trainer."""

import torch
import torch.nn.functional as F
from torch import nn

import treadle as td


def mlp(outputs=3, *middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


def classes(rows=22):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(1))
    return x, x[:, :3].argmax(1)


def trainer(model=None, loss=F.cross_entropy, **arguments):
    arguments = {"seed": 0, "compile": False, "device": "cpu"} | arguments
    loss = None if "task" in arguments else loss
    return td.Trainer(mlp() if model is None else model, loss, **arguments)


def fit(trainer, *data, **arguments):
    return trainer.fit(*data, progress=False, **arguments)


def weights(model):
    return torch.cat([value.flatten().double() for value in model.state_dict().values()])


def batches(data, size):
    return list(zip(*(tensor.split(size) for tensor in data), strict=True))


def callback(**members):
    """Make a callback whose events are functions of the trainer alone."""
    wrapped = {
        name: staticmethod(item) if callable(item) else item for name, item in members.items()
    }
    return type("Custom", (td.Callback,), wrapped)()


class Wrapped(nn.Module):
    """A model whose forward is `function(net, ...)`."""

    def __init__(self, function, net=None):
        super().__init__()
        self.function, self.net = function, mlp() if net is None else net

    def forward(self, *arguments, **keywords):
        return self.function(self.net, *arguments, **keywords)


class Stream:
    """Batches with no length."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
