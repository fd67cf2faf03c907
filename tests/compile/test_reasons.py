"""A lost tier is explained by the user's line and what to change, in none of Dynamo's words."""

import copy
import subprocess
import sys

import pytest
import torch
from tiered import MODEL, REGIONS, WHOLE, assert_compiled_means_the_same, fit, rows
from torch import nn
from torch._inductor import codecache, exc
from torch.distributions import Bernoulli, Distribution

import treadle as td
from treadle.compile import regions
from treadle.compile.internals import compiler


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.norm, self.head = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)
        self.lstm = nn.utils.parametrizations.weight_norm(nn.LSTM(4, 4), "weight_hh_l0")
        self.middle = middle
        self.double()

    def forward(self, x):
        x = self.first(x).tanh()
        x = self.middle(self, x)
        return self.head(x)


def masked(model, x):
    return x + model.norm(x[x[:, 0] > -2]).square().mean()


def item(model, x):
    return x / 2 if x.sum().item() > 0 else x


def opaque(model, x):
    return x * torch.compiler.disable(torch.sin)(x)


def recurrent(model, x):
    return model.lstm(x)[0]


@pytest.mark.parametrize(
    ("middle", "advice"),
    [(masked, "multiply by the mask"), (item, "use torch.where"), (opaque, "move it to the data")],
)
def test_an_ordinary_graph_break_leaves_regions(middle, advice, quick_compiler, monkeypatch):
    monkeypatch.setattr(regions, "CALL", 0)
    explained = fit(Around(middle), rows(), steps=8, compile=True).explain()
    line = middle.__code__.co_firstlineno + 1
    assert explained.startswith(f"{REGIONS}, in ")
    assert f"regions: test_reasons.py, line {line} " in explained
    assert advice in explained


@pytest.mark.skipif(torch.__version__ < "2.13", reason="a recurrent layer is a graph break there")
def test_a_weight_normed_lstm_is_named(quick_compiler):
    explained = fit(Around(recurrent), rows(), steps=2, compile=True).explain()
    assert explained.startswith(MODEL)
    assert "(`return model.lstm(x)[0]`) makes a tensor that the model keeps" in explained


@pytest.mark.parametrize("middle", [lambda model, x: x, item])
def test_a_broken_compiler_is_tried_once(middle, monkeypatch):
    def failing(*_):
        tries.append(1)
        raise exc.CppCompileError(["g++"], "a.cpp:1: fatal error: Python.h: No such file\n")

    tries = []
    monkeypatch.setattr(regions, "CALL", 0)
    monkeypatch.setattr(compiler, "inductor", failing)
    monkeypatch.setattr(codecache.CppPythonBindingsCodeCache, "load_pybinding", failing)
    tier = "eager: the C++ compiler cannot build a kernel (Python.h: No such file); install"
    model = Around(middle)
    del model.lstm
    assert_compiled_means_the_same(model, tier, steps=8)
    assert len(tries) == 2  # The graph, and the empty kernel.


@pytest.mark.parametrize("built", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_distribution_still_refuses_a_value_outside_its_support(built, monkeypatch, request):
    if not built:
        request.getfixturevalue("quick_compiler")

    def loss(logits, y):
        return -Bernoulli(logits=logits).log_prob(y).mean()

    monkeypatch.setattr(Distribution, "_validate_args", True)
    batches = [(torch.randn(4, 2), torch.ones(4, 1)) for _ in range(5)]
    batches[4][1][0] = 0.5
    trainer = td.Trainer(nn.Linear(2, 1), loss, optimizer="sgd", compile=True)
    updates = trainer.steps(batches, progress=False)
    for _ in range(4):
        next(updates)
    before = copy.deepcopy(trainer.model.state_dict())
    with pytest.raises(ValueError, match="within the support"):
        next(updates)
    assert trainer.explain().startswith(WHOLE)
    torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
def test_the_first_compile_of_a_process_leaves_validation_on():
    script = (
        "import torch; from treadle.compile.program import Program; Program(torch.device('cpu'));"
        "torch.distributions.Normal(0.0, -1.0)"
    )
    assert (
        b"ValueError" in subprocess.run([sys.executable, "-c", script], capture_output=True).stderr
    )
