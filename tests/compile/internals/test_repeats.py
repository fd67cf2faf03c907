"""Repeated blocks and loops over parameters, compiled once."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle as td
from treadle.compile.internals import compile_time, flat_loops, repeats, shared_blocks
from treadle.internals.for_each import ForEach

CHANGE = ForEach(lambda row, flags: None)
pytestmark = pytest.mark.skipif(not compile_time.may_patch(), reason="needs a tested torch")


class Block(nn.Module):
    def __init__(self, scale=0.5, swapped=False, drop=0.0):
        super().__init__()
        self.scale, self.swapped, self.drop = scale, swapped, drop
        self.up, self.down = nn.Linear(4, 1100), nn.Linear(1100, 4, bias=False)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        y = self.down(F.dropout(self.up(x).tanh(), self.drop))
        y = self.norm(y.view(x.shape[0] * x.shape[1], 4)).view(x.shape)
        left, right = (x, y) if self.swapped else (y, x)
        return left * self.scale - right.sin()


class Twin(Block):
    """Another class, with the same graph."""


class Pauses(Block):
    def forward(self, x):
        with torch.no_grad():
            shift = x.mean()
        return super().forward(x) - shift


def shared(*blocks):
    """Return the sizes of the groups of blocks that would be compiled once."""
    found = []

    def backend(module, _):
        found.extend(map(len, repeats.repeated_blocks(module.graph).values()))
        return module

    model = nn.Sequential(nn.Linear(4, 4), *blocks)
    torch.compiler.reset()
    torch.compile(lambda x: model(x), backend=backend, fullgraph=True)(torch.ones(2, 3, 4))
    return sorted(found)


def test_blocks_are_the_same_by_their_graphs_and_not_by_their_class():
    others = [Block(scale=0.25), Block(swapped=True), Block().eval(), Block(drop=0.1)]
    assert shared(Block(), *others[:2], Twin(), *others[2:], Block()) == [3]


def test_each_call_of_one_module_is_a_block():
    assert shared(*[Block()] * 4) == [4]


def test_a_block_that_changes_a_mode_is_not_shared():
    assert shared(Pauses(), Pauses(), Pauses()) == []


def test_a_column_is_private_only_if_nothing_else_can_see_it():
    def step(rows, applied):
        before = rows[1]["read"] * 2
        CHANGE(rows, {"applied": applied})
        return before

    def backend(module, _):
        loops = repeats._outlined(module.graph).find_nodes(
            op="call_function", target=flat_loops.flat_loop
        )
        found.extend(loops[0].kwargs["private"])
        return module

    keys, found = ("own", "read", "twice", "aliased"), []
    rows = [{key: torch.ones(2) for key in keys} for _ in range(2)]
    rows[1]["twice"], rows[1]["aliased"] = rows[0]["twice"], rows[0]["aliased"].detach()
    torch.compile(step, backend=backend, fullgraph=True)(rows, torch.ones(()))
    assert found == ["own"]


class Deep(nn.Module):
    """Has tied blocks, an output that is changed in place, and parameters of odd kinds."""

    def __init__(self):
        super().__init__()
        first = Block()
        self.blocks = nn.ModuleList([first, Block(), first, Block()])
        self.transposed = nn.Parameter(torch.randn(4, 4).T)
        self.scalar, self.single = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.ones(1))

    def forward(self, x):
        x = x @ self.transposed
        for block in self.blocks:
            x = block(x).mul_(0.9)
        return x.mean((1, 2)) * self.scalar + self.single


@torch._functorch.config.patch(enable_autograd_cache=False)
def test_a_step_of_subroutines_trains_as_a_plain_loop(monkeypatch, caplog):
    traced, trace = [], shared_blocks._trace
    monkeypatch.setattr(shared_blocks, "_trace", lambda *a: traced.append(trace(*a)) or traced[-1])
    monkeypatch.setattr(flat_loops, "MOST_ROWS", 4)
    model = Deep().double()
    twin = copy.deepcopy(model)
    lengths = [5, 6, 7, 5, 9, 6, 8, 7]
    batches = [(torch.randn(8, n, 4).double(), torch.randn(8).double()) for n in lengths]
    batches[5][0][0, 0, 0] = torch.nan
    ours, theirs = (torch.optim.AdamW(m.parameters(), 0.01, eps=1e-4) for m in (model, twin))
    ema = td.EMA(0.5)
    callbacks = [ema, td.SkipNonFinite()]
    options = {"optimizer": ours, "clip": 0.1, "compile": True, "callbacks": callbacks}
    trainer = td.Trainer(model, F.mse_loss, **options)
    with caplog.at_level(logging.INFO, "treadle"):
        trainer.fit(batches, epochs=1, progress=False)

    average = {name: 0 for name, _ in twin.named_parameters()}
    for x, y in batches[:5] + batches[6:]:
        theirs.zero_grad()
        F.mse_loss(twin(x), y).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        theirs.step()
        average = {name: (average[name] + p.detach()) / 2 for name, p in twin.named_parameters()}

    assert trainer.explain().startswith("whole step")
    assert "compiling again" not in caplog.text
    assert 0 < len(traced) < len(model.blocks)
    assert all(each.changed for each in traced)  # They hold BatchNorm's statistics.
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
    for name, total in average.items():
        torch.testing.assert_close(ema.weights()[name], total / (1 - 0.5**7))
    tensors = [*model.parameters(), *(t for each in ours.state.values() for t in each.values())]
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in tensors)
