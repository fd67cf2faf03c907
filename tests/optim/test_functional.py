import copy

import pytest
import torch
from tiered import WHOLE, assert_compiled_means_the_same
from torch import nn, optim

import treadle as td
from treadle.optim.functional import RULES, TraceableOptimizer

SETTINGS = [
    (optim.SGD, {"weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.2, "maximize": True}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (optim.Adam, {"weight_decay": 0.1, "amsgrad": True}),
    (optim.Adam, {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}),
    (optim.AdamW, {"betas": (0.8, 0.9), "eps": 1e-3}),
    (optim.NAdam, {"weight_decay": 0.1}),
    (optim.NAdam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    (optim.RMSprop, {}),
    (optim.RMSprop, {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    (optim.Adadelta, {"rho": 0.8, "weight_decay": 0.1}),
]


def test_every_rule_is_covered():
    assert {kind for kind, _ in SETTINGS} == set(RULES)


@pytest.mark.parametrize(("kind", "options"), SETTINGS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_rule_matches_its_optimizer_while_the_settings_move(kind, options, dtype):
    model = nn.Linear(3, 2, dtype=dtype)
    twin = copy.deepcopy(model)
    ours, theirs = (
        kind([{"params": [m.weight]}, {"params": [m.bias], "lr": 0.03}], lr=0.01, **options)
        for m in (model, twin)
    )
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    traceable = TraceableOptimizer(ours, torch.device("cpu"))

    for step in range(20):
        for group in ours.param_groups + theirs.param_groups:
            group["lr"] *= 0.9
            group["weight_decay"] *= 1.1
            if "momentum" in group:
                group["momentum"] *= 0.95
            if "betas" in group:
                group["betas"] = (group["betas"][0] * 0.95, group["betas"][1])
        gradients = {name: torch.randn_like(p) for name, p in model.named_parameters()}
        if step == 7:
            del gradients["bias"]
        for m in (model, twin):
            for name, parameter in m.named_parameters():
                parameter.grad = gradients[name].clone() if name in gradients else None
        theirs.step()
        if traceable.refresh(ours, names):
            assert step == 0
            ours.step()
        else:
            traceable.read_groups()
            with torch.no_grad():
                traceable.step(gradients, torch.tensor(True))

    # NAdam keeps a running product in float32, whatever the model's type.
    tolerance = 1e-8 if kind is optim.NAdam else 1e-12
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=tolerance)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))

    def forward(self, x):
        return x * self.scale


def test_a_float64_scalar_keeps_its_momentum_in_a_whole_step(quick_compiler):
    assert_compiled_means_the_same(Scaled(), WHOLE, optimizer=td.Optimizer("sgd", momentum=0.9))
