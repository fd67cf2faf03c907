import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

import treadle as td
from treadle.compile.internals import loops
from treadle.compile.kernels import packed_sequences, recurrent
from treadle.nested import leaves

pytestmark = pytest.mark.skipif(not loops.compiles(), reason="a graph break on this torch")


@pytest.mark.parametrize("seed", range(32))
def test_packing_layers_and_padding_give_torchs_outputs_and_gradients(seed, monkeypatch):
    draw = random.Random(seed)
    cell = ["lstm", "gru", "rnn_tanh", "rnn_relu"][seed % 4]
    bias, both, first, in_order, started = (draw.random() < 0.5 for _ in range(5))
    settings = {"proj_size": draw.choice([0, 2])} if cell == "lstm" else {}
    settings |= {"nonlinearity": cell[4:]} if cell.startswith("rnn") else {}
    kind = getattr(nn, cell.partition("_")[0].upper())
    layer = kind(3, 4, 2, bias=bias, dropout=0.3, bidirectional=both, **settings).double()
    lengths = [draw.randint(1, 5) for _ in range(draw.randint(1, 4))]
    lengths = sorted(lengths, reverse=True) if in_order else lengths
    total, samples = draw.choice([None, 7]), len(lengths)

    def drawn(*shape):
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)

    x = drawn(samples, 6, 3) if first else drawn(6, samples, 3)
    state = drawn(2 * (1 + both), samples, layer.proj_size or 4)
    state = (state, drawn(len(state), samples, 4)) if cell == "lstm" else state
    state = state if started else None

    def run(chosen):
        torch.manual_seed(seed)
        packed = chosen(rnn.pack_padded_sequence)(x, lengths, first, in_order)
        output, final = chosen(kind.forward)(layer, packed, state)
        padded, counts = chosen(rnn.pad_packed_sequence)(output, first, -1.0, total)
        loss = sum(each.sin().sum() for each in leaves([padded, final]))
        gradients = torch.autograd.grad(loss, [x, *leaves(state), *layer.parameters()])
        return packed, output, final, padded, counts, gradients

    expected = run(lambda function: function)
    monkeypatch.setattr(torch, cell, recurrent.OVERRIDES[getattr(torch.ops.aten, cell).data])
    torch.testing.assert_close(run(packed_sequences.SUBSTITUTES.get), expected)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(3, 4, bidirectional=True), nn.Linear(8, 2)

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.head(rnn.pad_packed_sequence(self.gru(packed)[0], batch_first=True)[0]).mT


def batch(*lengths, steps=None):
    shape = len(lengths), steps or max(lengths)
    x = torch.randn(*shape, 3)
    x[torch.arange(shape[1]) >= torch.tensor(lengths)[:, None]] = torch.nan  # Never to be read.
    return (x, torch.tensor(lengths)), torch.randint(2, shape)


def check_against_a_plain_loop(batches):
    model = Tagger()
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for inputs, target in batches:
        optimizer.zero_grad()
        F.cross_entropy(twin(*inputs), target).backward()
        optimizer.step()
    trainer = td.Trainer(model, F.cross_entropy, optimizer="sgd", lr=0.1, compile=True)
    trainer.fit(batches, epochs=1, progress=False)
    assert trainer.explain().startswith("whole step"), trainer.explain()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-6)
    return trainer


def test_packed_sequences_stay_in_the_whole_step(quick_compiler):
    check_against_a_plain_loop([batch(2, 5, 3), batch(5, 5, 1), batch(1, 4, 5), batch(5, 1, 1)])


@pytest.mark.slow
def test_one_graph_serves_any_lengths_and_refuses_those_that_torch_does(compiles):
    batches = [batch(2, 5, 3), batch(6, 6, 1), batch(1, 4, 9), batch(2, 1, 1), batch(7, 7, 7)]
    trainer = check_against_a_plain_loop(batches)
    for wrong in batch(4, 0, 2), batch(3, 2, 2, steps=4), batch(900, 2, 2, steps=4):
        with pytest.raises((RuntimeError, td.DataError)):
            trainer.fit([*batches[:3], wrong], epochs=1, progress=False)
    assert len(compiles) == 1


@pytest.mark.slow
@pytest.mark.parametrize("in_order", [False, True])
def test_a_batch_that_comes_packed_keeps_the_tuned_recipe(in_order, caplog):
    def task(model, batch):
        return model(batch[0])[1][0].square().mean()

    lengths = (5, 3, 2), (6, 6, 1), (9, 4, 1), (3, 1, 1), (7, 7, 7)
    drawn = [[torch.randn(length, 3) for length in each] for each in lengths]
    batches = [(rnn.pack_sequence(each, enforce_sorted=in_order),) for each in drawn]
    trainer = td.Trainer(nn.LSTM(3, 4), task=task, compile=True)
    with caplog.at_level("INFO", "treadle"):
        trainer.fit(batches, progress=False)
    assert trainer.explain().startswith("whole step"), trainer.explain()
    assert "compiling again" not in caplog.text
