import copy
from functools import partial

import pytest
import torch
from torch import nn

import treadle as td
from treadle.errors import SettingError
from treadle.optim import Optimizer, base_lr, build_optimizer, needs_closure, set_base_lr
from treadle.optim.groups import norms_and_biases

NAMES = "Adafactor Adadelta Adagrad Adam Adamax AdamW ASGD LBFGS Muon NAdam RAdam RMSprop Rprop SGD"


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 2))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.zeros(1, 4))
        self.embed, self.position = nn.Embedding(5, 4), nn.Embedding(5, 4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in "ab")
        self.norm = nn.LayerNorm((2, 4))
        self.head = nn.Linear(4, 5)


def options(spec, model, key):
    optimizer = build_optimizer(spec, model, 1.0)
    found = {p: group[key] for group in optimizer.param_groups for p in group["params"]}
    return {name: found[parameter] for name, parameter in model.named_parameters()}


def train(model, optimizer, x, steps=3):
    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)


@pytest.mark.parametrize("name", NAMES.split())
def test_a_name_trains_as_torch_does_by_default(name):
    model, x = nn.Linear(8, 2, bias=False).double(), torch.randn(4, 8).double()
    twin = copy.deepcopy(model)
    optimizer = build_optimizer(name.upper(), model, None)
    train(model, optimizer, x)
    train(twin, getattr(torch.optim, name)(twin.parameters()), x)
    torch.testing.assert_close(model.weight, twin.weight)
    assert needs_closure(optimizer) == (name == "LBFGS")


@pytest.mark.parametrize("spec", ["adamw", "sgd", "adagrad", Optimizer("sgd", momentum=0.9)])
def test_frozen_parameters_train_once_unfrozen(spec):
    model, x = mlp(), torch.randn(4, 8)
    before = model[0].requires_grad_(False).weight.clone()
    optimizer = build_optimizer(spec, model, 0.1)
    train(model, optimizer, x)
    assert torch.equal(model[0].weight, before)
    train(model.requires_grad_(), optimizer, x)
    assert not torch.equal(model[0].weight, before)


def test_fused_only_where_it_is_right_and_the_user_did_not_choose():
    def fused(spec, model):
        return build_optimizer(spec, model, None).defaults["fused"]

    sliced = nn.ParameterList([torch.zeros(4, 4)[:, ::2]])
    assert fused("adamw", mlp())
    assert fused("adamw", nn.Conv2d(2, 2, 3).to(memory_format=torch.channels_last))
    assert fused(Optimizer(decay_norms_and_biases=False), nn.LazyLinear(2))
    assert not fused(Optimizer(fused=False), mlp())
    assert not fused(Optimizer(foreach=True), mlp())
    assert not fused("adamw", nn.Linear(2, 2, dtype=torch.complex64))
    assert not fused("adamw", sliced)
    assert not fused("sgd", mlp().bfloat16())
    assert not fused("sgd", nn.Embedding(3, 2, sparse=True))


@pytest.mark.parametrize(
    ("first", "second", "base", "rates"),
    [
        ({"lr": 0.25}, {}, 0.5, [1.0, 2.0]),
        ({"lr": 1.0}, {}, 0.5, [4.0, 2.0]),
        ({"lr": 1.0}, {"lr": 4.0}, 4.0, [0.5, 2.0]),
        ({"lr_scale": 0.25}, {}, 0.5, [0.5, 2.0]),
        ({"lr_scale": 0.25}, {"lr_scale": 0.5}, 0.5, [0.5, 1.0]),
        ({"lr": 0.0}, {}, 0.5, [0.0, 2.0]),
    ],
)
def test_the_groups_of_a_built_optimizer_keep_their_ratios(first, second, base, rates):
    model = mlp()
    groups = [{"params": model[0].parameters(), **first}, {"params": model[2].weight, **second}]
    optimizer = torch.optim.SGD(groups, lr=0.5)
    for _ in range(2):  # A second trainer may be given the same optimizer.
        assert base_lr(build_optimizer(optimizer, model, None)) == base
    build_optimizer(optimizer, model, 2.0)
    assert [group["lr"] for group in optimizer.param_groups] == rates


def test_a_group_added_later_keeps_its_ratio():
    optimizer = build_optimizer(partial(torch.optim.SGD, lr=0.5), mlp(), None)
    optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 2.0})
    set_base_lr(optimizer, 1.0)
    assert [group["lr"] for group in optimizer.param_groups] == [1.0, 4.0]


def test_later_patterns_win_and_a_tied_parameter_answers_to_each_name():
    model = Transformer()
    model.head.weight = model.embed.weight
    groups = {"blocks": {"lr_scale": 2}, "blocks.1.*": {"lr_scale": 3}, "head": {"lr_scale": 4}}
    rates = options(Optimizer(groups=groups), model, "lr")
    names = ["token", "blocks.0.1.bias", "blocks.1.0.weight", "embed.weight"]
    assert [rates[name] for name in names] == [1, 2, 3, 4]


def test_layer_decay_finds_the_layers():
    rates = options(Optimizer(layer_decay=0.5), Transformer(), "lr")
    expected = {"token": 0.125, "embed": 0.125, "position": 0.125, "blocks.0": 0.25}
    expected |= {"blocks.1": 0.5, "norm": 0.5, "head": 1.0}
    for name, rate in rates.items():
        assert rate == next(value for key, value in expected.items() if name.startswith(key))
    nested = options(Optimizer(layer_decay=0.5), nn.Sequential(mlp(), nn.Linear(2, 2)), "lr")
    assert list(nested.values()) == [0.25, 0.25, 0.5, 0.5, 1.0, 1.0]


def test_layer_decay_takes_a_list_of_layers():
    recipe = Optimizer(layer_decay=0.5, layers=[["embed", "position"], "blocks", "head"])
    rates = options(recipe, Transformer(), "lr")
    names = ["position.weight", "blocks.1.1.bias", "head.bias", "token"]
    assert [rates[name] for name in names] == [0.25, 0.5, 1.0, 1.0]


def test_norms_and_biases_can_be_spared_decay():
    recipe = Optimizer(groups={"head": {"weight_decay": 0.5}}, decay_norms_and_biases=False)
    decays = options(recipe, Transformer(), "weight_decay")
    names = ["head.weight", "head.bias", "norm.weight", "embed.weight"]
    assert [decays[name] for name in names] == [0.5, 0.0, 0.0, 0.01]


@pytest.mark.parametrize("name", ["sgd", "adagrad", "sparseadam", "lbfgs"])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients_train(name):
    model = nn.Embedding(3, 2, sparse=True)
    before = model.weight.clone()
    train(model, build_optimizer(name, model, 0.1), torch.tensor([1]))
    assert (model.weight != before).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("adamw", r"0\.weight has sparse gradients.*'adagrad'"),
        ("sparseadam", r"1\.weight has dense"),
        (Optimizer("sgd", weight_decay=0.1), "rule out weight_decay"),
    ],
)
def test_sparse_gradients_are_refused_where_they_would_fail(spec, message):
    with pytest.raises(SettingError, match=message):
        build_optimizer(spec, nn.Sequential(nn.Embedding(3, 2, sparse=True), nn.Linear(2, 1)), None)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "adamww", "Did you mean 'adamw'"),
        (lambda: 3, "it produced a int"),
        (lambda: torch.optim.SGD(mlp().parameters()), "none of this model's parameters"),
        (lambda: Optimizer(weightdecay=0.1), "Did you mean 'weight_decay'"),
        (lambda: Optimizer(groups={"0": {"lrscale": 1}}), "Did you mean 'lr_scale'"),
        (lambda: Optimizer(groups={"0": {"lr": 1}}), "Set lr_scale instead"),
        (lambda: Optimizer(groups={"0": 0.1}), "groups maps patterns to options"),
        (lambda: Optimizer(groups={"body": {}}), "'body' matches no parameter.*0, 2"),
        (lambda: Optimizer(groups={"bias": {}}), r"write '\*\.bias'"),
        (lambda: Optimizer("lbfgs", layer_decay=0.5), "parameter groups"),
        (lambda: Optimizer(layers=["0"]), "goes with layer_decay"),
    ],
)
def test_bad_optimizers(make, message):
    with pytest.raises(SettingError, match=message):
        build_optimizer(make(), mlp(), None)


@pytest.mark.parametrize("lr", [-1, float("nan"), float("inf"), "1e-3", True])
def test_bad_lrs(lr):
    with pytest.raises(SettingError, match="lr must be a finite number, 0 or more"):
        build_optimizer("sgd", mlp(), lr)


def test_a_layer_with_a_matrix_is_no_norm_whatever_its_name():
    class NormedLinear(nn.Linear):
        pass

    model = nn.Sequential(NormedLinear(2, 3, bias=False), nn.LayerNorm((2, 3), bias=False))
    assert set(norms_and_biases(model)) == {model[1].weight}


def test_a_scheduler_of_the_users_that_starts_at_zero_is_obeyed():
    model, rates = nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 2)
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    trainer = td.Trainer(model, nn.MSELoss(), optimizer=optimizer, compile=False)
    for _ in trainer.steps((torch.ones(2, 1), torch.ones(2, 1)), steps=3, progress=False):
        scheduler.step()
    assert rates == [0, 0.25, 0.5]
