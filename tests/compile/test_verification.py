"""No compiled result is used before it has agreed with eager code."""

import copy
import logging
import operator
import random
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiered import (
    EAGER,
    MODEL,
    WHOLE,
    OwnAdamW,
    assert_compiled_means_the_same,
    assert_same,
    fit,
    rows,
    without_building,
)
from torch import nn
from toys import Wrapped

import treadle as td
from treadle import undo
from treadle.compile import graph as graphs
from treadle.compile.backends import cpu, cuda
from treadle.compile.errors import Mismatch
from treadle.compile.internals import compiler
from treadle.compile.kernels import dropout
from treadle.compile.verification import verify

pytestmark = pytest.mark.usefixtures("quick_compiler")


def network(drop=0.3):
    layers = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(drop), nn.Linear(16, 3)
    return nn.Sequential(*layers)


def data(count=24):
    x, y = rows(count)
    return x.float(), y


def find(graph, target):
    return [node for node in graph.nodes if node.target is target]


def scale_gradient(factor):
    """Scale the gradient of the last layer's weight, and nothing else."""

    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, weight: weight.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * factor)

    def linear(x, weight, bias):
        return F.linear(x, Scale.apply(weight), bias)

    def fault(graph):
        for node in find(graph, F.linear)[-1:]:
            node.target = linear

    return fault


def wrong_rate(graph):
    for node in find(graph, F.dropout):
        node.update_arg(1, 0.35)


def stale_buffer(graph):
    for node in find(graph, F.batch_norm):
        with graph.inserting_before(node):
            node.update_arg(1, graph.call_function(torch.clone, (node.args[1],)))


def frozen_rate(graph):
    for node in find(graph, operator.getitem):
        if getattr(node.args[0], "target", None) == "unbind" and node.args[1] == 0:
            node.target, node.args, node.kwargs = torch.full, ((), 0.01), {"dtype": torch.float64}


@pytest.fixture
def plant(monkeypatch):
    def plant(fault):
        def faulty(module, inputs, *_, **__):
            fault(module.graph)
            module.recompile()
            return without_building(module, inputs)

        monkeypatch.setattr(compiler, "inductor", faulty)

    return plant


def lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "treadle"]


@pytest.mark.parametrize(
    ("fault", "settings", "named"),
    [
        (scale_gradient(0), {"precision": "bf16"}, "'4.weight'"),
        (scale_gradient(1.01), {}, "'4.weight'"),
        (scale_gradient(1.01), {"optimizer": "sgd", "accumulate": 2}, "gradient of '4.weight'"),
        (scale_gradient(1.01), {"optimizer": OwnAdamW}, "gradient of '4.weight'"),
        (wrong_rate, {}, "differed from eager's"),
        (stale_buffer, {}, "'1.running_mean'"),
    ],
    ids=["zeroed", "1% off", "accumulated", "model tier", "dropout rate", "stale buffer"],
)
def test_a_planted_fault_never_reaches_the_weights(fault, settings, named, plant, caplog):
    plant(fault)
    model, batches = network(), data()
    twin = copy.deepcopy(model)
    trainer = fit(model, batches, steps=4, compile=True, **settings)
    fit(twin, batches, steps=4, compile=False, **settings)
    assert_same(model, twin, 0)
    (line,) = lines(caplog)
    assert named in line
    assert line == f"treadle: {trainer.explain()}"
    assert trainer.explain().startswith(EAGER)


def test_a_frozen_number_shows_at_the_second_batch(plant, caplog):
    plant(frozen_rate)
    model, batches = network(0).double(), rows()
    twin = copy.deepcopy(model)
    for trained, compile in ((twin, False), (model, True)):
        trainer = td.Trainer(
            trained, F.cross_entropy, optimizer="sgd", lr=0.01, compile=compile, seed=0
        )
        schedule = lambda progress: 1 if progress < 0.3 else 0.5  # noqa: E731
        trainer.fit(batches, batch_size=4, schedule=schedule, progress=False)
    assert trainer.explain().startswith(MODEL)
    assert len(lines(caplog)) == 1
    assert_same(model, twin)


def test_a_fault_that_begins_later_is_found_while_the_guards_are_skipped(monkeypatch):
    def decaying(module, inputs, *_, **__):
        compiled = without_building(module, inputs)

        def run(*tensors):
            outputs = compiled(*tensors)
            if trainer.state.step >= 32 and not trainer.explain().startswith(MODEL):
                model.bias.data.add_(0.1)
            return outputs

        return run

    monkeypatch.setattr(compiler, "inductor", decaying)
    model, batches = nn.Linear(4, 3).double(), rows(160)
    twin = copy.deepcopy(model)
    td.Trainer(twin, F.cross_entropy, compile=False, seed=0).fit(
        batches, batch_size=4, progress=False
    )
    trainer = td.Trainer(model, F.cross_entropy, compile=True, seed=0)
    with pytest.warns(td.TreadleWarning, match="may have been wrong too"):
        trainer.fit(batches, batch_size=4, progress=False)
    assert trainer.explain().startswith(MODEL)
    assert "'bias'" in trainer.explain()
    assert_same(model, twin)


def test_a_faulty_prediction_falls_back_with_one_line(plant, caplog):
    def leaky(graph):
        for node in find(graph, F.relu):
            node.target = F.leaky_relu

    plant(leaky)
    model, (x, _) = network().eval(), data(64)
    with caplog.at_level(logging.WARNING):
        found = td.Trainer(model, compile=True).predict(x, batch_size=4)
    np.testing.assert_allclose(found, model(x).detach(), atol=1e-6)
    (line,) = lines(caplog)
    assert line.startswith("treadle: predict runs eagerly: in verification")


def test_a_batch_that_the_model_changes_is_put_back_in_inference_mode():
    model, (x, _) = Wrapped(lambda net, x: net(x.mul_(2))), data(64)
    with torch.inference_mode():
        batches = [(batch.clone(),) for batch in x.split(4)]
        found = td.Trainer(model, compile=True).predict(batches)
        np.testing.assert_allclose(found, model(x.clone()), atol=1e-6)


@pytest.mark.parametrize("faulty", [False, True])
def test_an_ensemble_is_verified(faulty, plant):
    if faulty:
        plant(wrong_rate)
    ensemble = td.Ensemble([network(), network()], F.cross_entropy, optimizer="sgd", compile=True)
    ensemble.fit(data(), batch_size=4, progress=False)
    assert ("eager: cannot compile: in verif" if faulty else "was verified") in ensemble.explain()


class Restless(nn.Module):
    """Changes Python state, its batch and a rebound buffer, and draws from two generators."""

    def __init__(self):
        super().__init__()
        self.net, self.calls = network(), 0
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.calls += 1
        self.mean = 0.9 * self.mean + 0.1 * x.mul_(0.5).mean(0)
        return self.net(x - self.mean + torch.randn_like(x)) * random.uniform(0.9, 1.1)


@pytest.mark.parametrize("settings", [{}, {"optimizer": OwnAdamW}], ids=["step", "model"])
def test_verifying_changes_no_bits_and_leaves_no_trace(settings, monkeypatch):
    def run():
        torch.manual_seed(0)
        model, hooked = Restless(), []
        if settings:
            model.net[0].weight.register_hook(hooked.append)
        explanation = fit(model, data(), steps=5, compile=True, **settings).explain()
        assert explanation.startswith(MODEL if settings else WHOLE)
        assert (model.calls, len(hooked)) == (5, 5 * bool(settings))
        return model, explanation

    monkeypatch.setattr(undo, "COPIED_VALUES", 20)  # Some tensors then count as large.
    verified, explanation = run()
    assert "was verified against eager on" in explanation
    monkeypatch.setattr(graphs.Graph, "admit", lambda *_: None)
    unverified, explanation = run()
    assert "verified" not in explanation
    assert_same(verified, unverified, 0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_healthy_model_passes_in_half_precision(precision):
    trainer = fit(network(), data(), steps=34, compile=True, precision=precision)
    assert trainer.explain().startswith(WHOLE), trainer.explain()


def test_a_bad_batch_at_a_verification_costs_no_tier():
    batches = [data(4) for _ in range(6)]
    batches[1][0][0, 0] = torch.nan
    batches[2][1].fill_(-100)
    trainer = fit(network(), batches, steps=5, compile=True, callbacks=[td.SkipNonFinite()])
    assert trainer.explain().startswith(WHOLE), trainer.explain()
    batches[1] = batches[0][0], torch.full((4,), 7)
    trainer = td.Trainer(network(), F.cross_entropy, compile=True)
    with pytest.raises(td.DataError, match="holds 7"):
        trainer.fit(batches, progress=False)
    assert trainer.explain().startswith(WHOLE)


def test_state_that_only_the_trace_reaches_is_put_back():
    class Slotted:
        __slots__ = ("calls",)

    def loss(scores, target):
        slotted.calls += 1
        trainer.calls += 1
        space.calls += 1
        return F.cross_entropy(scores, target)

    def counts(compile):
        nonlocal trainer
        trainer = td.Trainer(nn.Linear(4, 3), loss, optimizer="sgd", compile=compile)
        slotted.calls = trainer.calls = space.calls = 0
        trainer.fit(data(), batch_size=4, progress=False)
        return slotted.calls, trainer.calls, space.calls

    slotted, space, trainer = Slotted(), ModuleType("settings"), None
    assert counts(False) == counts(True)
    assert trainer.explain().startswith(WHOLE)


def test_a_side_effect_that_the_compiler_drops_is_found():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += not torch.compiler.is_dynamo_compiling()
            return super().forward(x)

    trainer = fit(Counting(4, 3), data(), steps=4, compile=True)
    assert "'calls'" in trainer.explain()
    assert trainer.model.calls == 4


def test_eager_code_can_draw_the_masks_of_a_compiled_step():
    torch.manual_seed(1)
    wanted = dropout.keep_mask((8, 16), 0.7)
    torch.manual_seed(1)
    with dropout.hashed_masks():
        assert torch.equal(F.dropout(torch.ones(16, 8).T, 0.3) > 0, wanted)


@pytest.mark.parametrize("faulty", [False, True])
def test_a_cuda_graph_is_verified_before_a_replay_is_used(faulty, monkeypatch):
    """The device is simulated. A faulty replay reads the batch that it was recorded with."""
    replays = []

    def record(self, inputs):
        fixed = [each.clone() if at in self._moving else each for at, each in enumerate(inputs)]
        targets = [fixed[at].clone() if faulty else fixed[at] for at in self._moving]
        self._copies, self._changed = targets, []
        self._graph = SimpleNamespace(replay=lambda: replays.append(self._compiled(*fixed)))
        self._results = [lambda _: replays[-1][0]]
        self._captured, self._refused = self._latest, False

    monkeypatch.setattr(cpu.CPUBackend, "capturer", lambda *_: cuda.CUDAGraphReplay)
    monkeypatch.setattr(cuda.CUDAGraphReplay, "_capture", record)
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    tier = MODEL if faulty else WHOLE
    assert_compiled_means_the_same(nn.Linear(4, 3).double(), tier, optimizer="sgd")
    assert len(replays) > (1 if faulty else 10)


def test_results_whose_norms_underflow_are_no_mismatch():
    def check(eager, compiled):
        cpu = torch.device("cpu")
        return verify(
            lambda: torch.full([50], eager), lambda: torch.full([50], compiled), [], [], cpu
        )

    assert check(1e-24, 1e-22)
    with pytest.raises(Mismatch):
        check(1e-17, 1e-15)


def test_a_steady_rounding_error_may_vanish_but_a_small_true_result_may_not():
    weight = nn.Parameter(torch.rand(50))

    def check(result):
        return verify(result, lambda: torch.zeros(50), [], [weight], weight.device)

    assert check(lambda: 1e-5 * (1 + 0.01 * (1e7 * weight.detach()).sin()))
    with pytest.raises(Mismatch, match=r"100\.00%"):
        check(lambda: 1e-5 * weight.detach())
