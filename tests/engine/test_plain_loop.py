"""Habits of scripts that must train what they would in a plain loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle as td

X, Y = torch.randn(2, 12, 3, generator=torch.Generator().manual_seed(0)).double()
BATCHES = list(zip(X.split(4), Y.split(4), strict=True))


def test_gradients_that_the_body_of_steps_leaves_are_dropped():
    model = nn.Linear(3, 3).double()
    twin = copy.deepcopy(model)
    td.Trainer(twin, F.mse_loss).fit(BATCHES, progress=False)
    for _ in td.Trainer(model, F.mse_loss).steps(BATCHES, progress=False):
        model(X).sum().backward()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_zero_loss_over_no_target_still_lets_momentum_and_decay_act(accumulate):
    def loss(prediction, target):
        return ((prediction - target).abs() * (target != 0)).sum() / (target != 0).sum().clamp(1)

    model, batches = nn.Linear(3, 3).double(), [(X, Y), (X, 0 * Y), (X, Y)]
    twin = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(twin.parameters(), 0.1)
    for x, y in batches:
        optimizer.zero_grad()
        loss(twin(x), y).backward()
        optimizer.step()
    halves = [
        pair
        for x, y in batches
        for pair in zip(x.chunk(accumulate), y.chunk(accumulate), strict=True)
    ]
    td.Trainer(model, loss, lr=0.1, accumulate=accumulate).fit(halves, progress=False)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("compile", [False, True])
def test_a_layer_that_a_callback_inserts_trains_from_the_next_update(compile, quick_compiler):
    model, extra = nn.Sequential(nn.Linear(3, 3)).double(), nn.Linear(3, 3).double()
    twin, twins_extra = copy.deepcopy((model, extra))
    optimizer = torch.optim.SGD([*twin.parameters(), *twins_extra.parameters()], 0.1)
    for step, (x, y) in enumerate(BATCHES * 3):
        if step == 4:
            twin.insert(0, twins_extra)
        optimizer.zero_grad()
        F.mse_loss(twin(x), y).backward()
        optimizer.step()

    class Grow(td.Callback):
        def after_step(self, trainer):
            if trainer.state.step == 4:
                model.insert(0, extra)

    trainer = td.Trainer(model, F.mse_loss, optimizer="sgd", lr=0.1, compile=compile)
    trainer.fit(BATCHES, epochs=3, callbacks=[Grow()], progress=False)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


class Extragradient(torch.optim.Optimizer):
    """It steps with the gradient that is there, and only then finds that it needs the closure."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        weights = self.param_groups[0]["params"]
        before = [weight.clone() for weight in weights]
        for weight in weights:
            weight -= 0.1 * weight.grad
        closure()
        for weight, old in zip(weights, before, strict=True):
            weight.copy_(old - 0.1 * weight.grad)


def test_an_optimizer_that_needs_its_optional_closure_gets_it():
    model = nn.Linear(3, 3).double()
    twin = copy.deepcopy(model)
    optimizer = Extragradient(twin.parameters())
    for x, y in BATCHES:

        @torch.enable_grad()
        def closure(x=x, y=y):
            optimizer.zero_grad()
            F.mse_loss(twin(x), y).backward()

        closure()
        optimizer.step(closure)
    td.Trainer(model, F.mse_loss, optimizer=Extragradient(model.parameters())).fit(
        BATCHES, progress=False
    )
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
