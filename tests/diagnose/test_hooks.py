import pytest
import torch
from torch import nn
from toys import mlp

import treadle as td
from treadle.diagnose.hooks import choose
from treadle.distributed import options
from treadle.internals import has_forward_hooks


def test_choices():
    model = nn.Sequential(mlp(), nn.ReLU())
    assert list(choose(model, None)) == ["0.0", "0.1", "0.2", "1"]
    assert list(choose(model, "0")) == ["0"]
    assert list(choose(model, ["1", nn.Linear])) == ["0.0", "0.2", "1"]
    assert list(choose(model, model[0])) == ["0"]
    assert list(choose(model, lambda module: getattr(module, "out_features", 0) == 8)) == ["0.0"]
    assert list(choose(nn.Linear(1, 1), None)) == ["model"]


def test_attention_and_parametrised_layers_are_layers():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    assert list(choose(nn.Sequential(normed, nn.MultiheadAttention(4, 1)), None)) == ["0", "1"]


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("head", r"'head' matches.*'0', '1', '2'"),
        (nn.GRU, "GRU"),
        (0, "got 0"),
        ([], "is empty"),
    ],
)
def test_bad_choices(choice, message):
    with pytest.raises(td.SettingError, match=message):
        choose(mlp(), choice)


def test_hooks_can_replace_outputs_and_go_after_an_error():
    model = mlp()
    with td.forward_hooks(model, lambda name, module, inputs, output: output * 0, "2"):
        assert not model(torch.ones(4)).any()
    with pytest.raises(ZeroDivisionError), td.forward_hooks(model, lambda *_: 1 / 0):
        model(torch.ones(4))
    assert not any(map(has_forward_hooks, model.modules()))


def test_recompute_takes_the_same_choices_and_keeps_the_outermost():
    model = nn.Sequential(nn.Sequential(nn.ReLU()), nn.Tanh(), nn.ELU())
    choices = [model[0], nn.ReLU, lambda module: hasattr(module, "alpha")]
    assert options.choose(model, choices, "recompute") == [model[0], model[2]]
