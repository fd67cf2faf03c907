"""What models, optimizers and callbacks do, besides the obvious."""

import math
from functools import partial

import loralib
import torch
from differential.forms import dense
from schedulefree import AdamWScheduleFree
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import treadle as td

LR = 0.02


class Net(nn.Module):
    """Three layers. It returns its own loss if it has a `criterion` and is given labels."""

    def __init__(self, shape):
        super().__init__()
        self.first, self.middle = nn.Linear(4, 5), nn.Linear(5, 5)
        self.grown, self.head = nn.Identity(), nn.Linear(5, math.prod(shape))
        self.shape, self.gain, self.temperature = shape, 1.0, td.Scalar(1.0, "temperature")
        self.setup()

    def setup(self):
        pass

    def features(self, x):
        return self.middle(self.first(x).tanh()).tanh()

    def forward(self, x, rest=None, labels=None):
        scores = self.head(self.grown(self.features(dense(x, rest)))).unflatten(1, self.shape)
        scores = scores * self.gain / self.temperature.tensor
        if labels is None:
            return scores
        return {"loss": self.criterion(scores, labels), "logits": scores}


class Counter(Net):
    calls = 0

    def features(self, x):
        self.calls += self.training
        return super().features(x) * (1 + self.calls / 10)


class SamplesSeen(Net):
    def setup(self):
        self.register_buffer("seen", torch.tensor(0))

    def features(self, x):
        self.seen += len(x) * self.training
        return super().features(x)


class LateLayer(Net):
    def features(self, x):
        if not hasattr(self, "late"):
            self.late = nn.Linear(5, 5, bias=False, dtype=x.dtype)
            self.late.weight.data.copy_(torch.arange(25).view(5, 5).cos() / 2)
        return self.late(super().features(x))


class MergesInEval(Net):
    def setup(self):
        self.middle = loralib.Linear(5, 5, r=2, lora_alpha=4)
        nn.init.normal_(self.middle.lora_B, std=0.3)


class InPlace(Net):
    def features(self, x):
        return super().features(x.mul_(0.5)).clone().add_(0.5).relu_()


class WritesData(Net):
    def features(self, x):
        if self.training:
            self.middle.weight.data.clamp_(-0.3, 0.3)
        return super().features(x)


class Tied(Net):
    def setup(self):
        self.middle = nn.Sequential(self.middle, nn.Tanh(), nn.Linear(5, 5))
        self.middle[2].weight = self.middle[0].weight


class Hooks(Net):
    def setup(self):
        self.first.register_forward_hook(lambda module, inputs, output: output * 1.5)
        self.middle.weight.register_hook(lambda gradient: gradient.tril())


class Auxiliary(Net):
    """It leaves a mean over the samples for the loss to add."""

    def features(self, x):
        features = super().features(x)
        self.auxiliary = features.square().mean()
        return features


class WeightNorm(Net):
    def setup(self):
        nn.utils.weight_norm(self.middle)


class SpectralNorm(Net):
    def setup(self):
        nn.utils.parametrizations.spectral_norm(self.middle)


class BatchNorm(Net):
    def setup(self):
        self.first = nn.Sequential(nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5))


class IdleWeights(Net):
    def setup(self):
        self.unused = nn.Linear(2, 2)
        self.middle.requires_grad_(False)


class Recomputes(Net):
    def features(self, x):
        return checkpoint(super().features, x, use_reentrant=False)


class Differentiates(Net):
    def features(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            features = super().features(x)
            slopes = torch.autograd.grad(features.sum(), x, create_graph=True)[0]
        return features + slopes.mean(1, keepdim=True)


MODELS = {model.__name__: model for model in (Net, *Net.__subclasses__())}


def two_groups(parameters, lr):
    groups = [{"params": parameters[:2], "lr": lr / 2}, {"params": parameters[2:]}]
    return optim.SGD(groups, lr, momentum=0.5)


# How the plain loop builds each, and what treadle is given: `None` for one that is built so.
# Most are SGD, since Adam hides a gradient that is wrong by a factor.
MOMENTUM = {"momentum": 0.9, "weight_decay": 0.1}
OPTIMIZERS = {
    "sgd": (optim.SGD, "sgd"),
    "sgd_class": (optim.SGD, optim.SGD),
    "momentum": (partial(optim.SGD, **MOMENTUM), td.Optimizer("sgd", **MOMENTUM)),
    "built": (two_groups, None),
    "adamw": (optim.AdamW, "adamw"),
    "radam": (optim.RAdam, lambda parameters: optim.RAdam(parameters, LR)),
    "schedule_free": (AdamWScheduleFree, lambda parameters: AdamWScheduleFree(parameters, LR)),
    "lbfgs": (partial(optim.LBFGS, max_iter=2), td.Optimizer("lbfgs", max_iter=2)),
}


def backward(kit, count):
    kit.net(kit.x[:4].clone()).square().sum().backward()


def set_scalar(kit, epoch):
    kit.net.temperature.value = 1 + epoch / 2


def set_attribute(kit, epoch):
    kit.net.gain = 1 + epoch / 2


def decay_attribute(kit, step):
    kit.net.gain *= 0.9


def grow(kit, epoch):
    if epoch == 1:
        kit.net.grown = kit.spare


# The event, and what happens at it, given the run's parts and the epochs or updates so far.
CALLBACKS = {
    "quiet": ("after_step", lambda kit, step: None),
    "backward_before": ("before_step", backward),
    "backward_after": ("after_step", backward),
    "evaluates": ("after_step", lambda kit, step: step % 2 and kit.evaluate()),
    "predicts": ("after_step", lambda kit, step: step % 2 and kit.predict()),
    "sets_scalar": ("before_epoch", set_scalar),
    "sets_attribute": ("before_epoch", set_attribute),
    "decays_attribute": ("after_step", decay_attribute),
    "sets_lr": ("after_step", lambda kit, step: step == 2 and kit.halve_lr()),
    "clamps": ("after_step", lambda kit, step: kit.net.head.weight.data.clamp_(-0.3, 0.3)),
    "freezes": ("before_epoch", lambda kit, epoch: kit.net.first.requires_grad_(epoch == 0)),
    "grows": ("before_epoch", grow),
}
