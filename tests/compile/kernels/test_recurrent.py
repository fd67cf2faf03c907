import copy
import random

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils import parametrizations

import treadle as td
from treadle.compile.backends.cpu import BACKEND
from treadle.compile.internals import dynamo, loops
from treadle.compile.kernels import onednn_lstm, recurrent
from treadle.nested import leaves

pytestmark = pytest.mark.skipif(not loops.compiles(), reason="a graph break on this torch")


@pytest.mark.parametrize("seed", range(40))
def test_layers_give_torchs_outputs_and_gradients(seed):
    draw = random.Random(seed)
    cell = ["lstm", "gru", "rnn_tanh", "rnn_relu"][seed % 4]
    bias, both, first = (draw.random() < 0.5 for _ in range(3))
    layers, steps, samples = draw.randint(1, 3), draw.randint(1, 5), draw.randint(1, 3)
    projection = draw.choice([0, 2]) if cell == "lstm" else 0
    shapes = nn.RNNBase(cell.upper(), 3, 4, layers, bias, first, 0, both, projection).double()
    weights, dropout = list(shapes.parameters()), draw.choice([0, 0.3])

    def drawn(*shape):
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)

    x = drawn(samples, steps, 3) if first else drawn(steps, samples, 3)
    state = drawn(layers * (1 + both), samples, projection or 4)
    state = [state, drawn(len(state), samples, 4)] if cell == "lstm" else state

    def run(function):
        torch.manual_seed(seed)
        outputs = function(x, state, weights, bias, layers, dropout, True, both, first)
        loss = sum(each.sin().sum() for each in outputs)
        return outputs, torch.autograd.grad(loss, [x, *leaves(state), *weights])

    operation = getattr(torch.ops.aten, cell).input
    torch.testing.assert_close(run(recurrent.OVERRIDES[operation]), run(operation))


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs x86's oneDNN")
@pytest.mark.parametrize("pack", [lambda x: x, torch.clone], ids=["kept", "copied"])
def test_onednns_layer_gives_torchs_outputs_and_gradients(pack):
    weights = list(nn.LSTM(3, 48, 2, bidirectional=True).parameters())
    x = torch.randn(40, 5, 3, requires_grad=True)
    state = [torch.randn(4, 40, 48, requires_grad=True) for _ in range(2)]

    def run(function):
        outputs = function(x, state, weights, True, 2, 0.0, True, True, True)
        loss = sum(each.sin().mean() for each in outputs)
        return outputs, torch.autograd.grad(loss, [x, *state, *weights])

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        found = run(recurrent.OVERRIDES[torch.ops.aten.lstm.input])
    assert onednn_lstm.is_quicker(x.transpose(0, 1), weights[1])
    torch.testing.assert_close(found, run(torch.ops.aten.lstm.input), rtol=1e-4, atol=1e-7)


def squares(model, batch):
    return sum(each.square().mean() for each in leaves(model(*batch)))


def three_batches():
    return [(torch.randn(5, 2, 3),) for _ in range(3)]


def fit_beside_a_plain_loop(model, batches, task=squares):
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        task(twin, batch).backward()
        optimizer.step()
    trainer = td.Trainer(model, task=task, optimizer="sgd", lr=0.1, compile=True, device="cpu")
    trainer.fit(batches, epochs=1, progress=False)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-6)
    return trainer.explain()


def assert_whole(explanation):
    assert explanation.startswith("whole step"), explanation


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 20, proj_size=5, batch_first=True)
        self.gru = nn.GRU(5, 7, bidirectional=True, batch_first=True)
        self.wide = nn.LSTM(14, 160, batch_first=True)  # oneDNN takes this one.

    def forward(self, x):
        x, state = self.gru(self.lstm(x)[0])
        return self.wide(x)[0], state


def test_one_compile_serves_sequences_of_any_length():
    def results(x):
        outputs = model(x)
        loss = sum(each.sin().mean() for each in outputs)
        return [each.detach() for each in outputs], torch.autograd.grad(loss, weights)

    def backend(graph, examples):
        return BACKEND.build(graph, examples, whole=True, tuned=True)

    model, first = Stack(), torch.randn(4, 7, 3)
    weights = list(model.parameters())
    torch._dynamo.mark_dynamic(first, 1)
    compiled = torch.compile(results, backend=backend, fullgraph=True)
    with dynamo.dynamo_settings(trace_gradients=True), BACKEND.tracing():
        compiled(first)
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (first, torch.randn(4, 2, 3), torch.randn(4, 300, 3)):
            torch.testing.assert_close(compiled(x), results(x), rtol=1e-4, atol=1e-5)


def test_a_loop_keeps_apart_two_states_that_start_as_one_tensor():
    with FakeTensorMode():
        zeros = torch.zeros(3)
    body = loops.traced(lambda hidden, cell: hidden - cell, [zeros, zeros])
    assert body(torch.ones(3), torch.zeros(3)).tolist() == [1, 1, 1]


class Subclass(nn.GRU):
    def forward(self, x):
        self.flatten_parameters()
        return super().forward(x[0])[0]  # One sequence, with no batch dimension.


def test_a_subclass_stays_in_the_whole_step(quick_compiler):
    assert_whole(fit_beside_a_plain_loop(Subclass(3, 4), three_batches()))


def test_a_layer_with_weight_norm_compiles(quick_compiler):
    model = parametrizations.weight_norm(nn.LSTM(3, 4), "weight_hh_l0")
    assert "verified against eager" in fit_beside_a_plain_loop(model, three_batches())


def test_dropout_between_layers_is_verified(quick_compiler):
    trainer = td.Trainer(nn.LSTM(3, 4, 2, dropout=0.5), task=squares, compile=True, device="cpu")
    trainer.fit(three_batches(), epochs=1, progress=False)
    assert_whole(trainer.explain())


def penalised(model, batch):
    (slope,) = torch.autograd.grad(model(*batch)[0].sum(), model.weight_ih_l0, create_graph=True)
    return slope.square().mean()


def in_bfloat16(model, batch):
    with torch.autocast("cpu"):
        return model(*batch)[0].float().square().mean()


@pytest.mark.parametrize("task", [penalised, in_bfloat16])
def test_what_the_loops_cannot_do_is_left_to_torch(task, quick_compiler):
    explanation = fit_beside_a_plain_loop(nn.GRU(3, 4), three_batches(), task)
    assert not explanation.startswith("whole step")
