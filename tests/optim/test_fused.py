"""Fused kernels, called directly, against `optimizer.step()`."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from treadle.optim.fused import EagerOptimizer


def reload(model, optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def replace_a_moment(model, optimizer):
    state = optimizer.state[model.bias]
    key = "exp_avg" if "exp_avg" in state else "momentum_buffer"
    state[key] = torch.ones_like(state[key])


CHANGES = {
    "reload": reload,
    "new moment": replace_a_moment,
    "no state": lambda model, optimizer: optimizer.state.clear(),
    "frozen": lambda model, optimizer: model.weight.requires_grad_(False),
    "dropped": lambda model, optimizer: optimizer.param_groups[0]["params"].pop(),
    "unfused": lambda model, optimizer: optimizer.param_groups[0].update(fused=False),
    "no momentum": lambda model, optimizer: optimizer.param_groups[0].update(momentum=0),
    "maximize": lambda model, optimizer: optimizer.param_groups[0].update(maximize=True),
    "hook": lambda model, optimizer: optimizer.register_step_pre_hook(
        lambda *_: optimizer.param_groups[0].update(lr=0.5)
    ),
}


OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "nesterov": partial(torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampened": partial(torch.optim.SGD, momentum=0.9, dampening=0.3),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_optimizer_is_followed(change, kind):
    def train(directly):
        torch.manual_seed(0)
        model = nn.Linear(3, 2)
        optimizer = OPTIMIZERS[kind](model.parameters(), 0.1, fused=True)
        eager, named = EagerOptimizer(optimizer), dict(model.named_parameters())
        for step in range(6):
            if step == 3:
                CHANGES[change](model, optimizer)
            gradients = {name: torch.randn_like(p) for name, p in named.items() if p.requires_grad}
            if directly:
                eager.prepare(named, gradients)()
            else:
                for name, parameter in named.items():
                    parameter.grad = gradients.get(name)
                optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)
