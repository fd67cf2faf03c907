import itertools
import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from treadle.undo import Undo

CALLS = 0


class Habits(nn.Module):
    instances_called = 0

    def __init__(self):
        super().__init__()
        self.norm, self.wide = nn.BatchNorm1d(2), nn.Linear(1000, 1000)
        self.register_buffer("grown", torch.zeros(0))
        self.recent, self.options = deque(maxlen=2), SimpleNamespace(seen=set())
        self.rng, self.counts = np.random.default_rng(0), np.zeros(2)

    def forward(self, x):
        global CALLS
        CALLS += 1
        Habits.instances_called += 1
        self.wide.weight.data.mul_(0.5)
        self.wide.bias.data = self.wide.bias.data + 1
        self.grown.resize_(len(self.grown) + 1).fill_(1)
        self.recent.append(len(self.recent))
        self.options.seen.add(len(self.options.seen))
        self.counts += 1
        self.last = self.norm(x)
        draws = self.rng.random(), random.random(), np.random.rand(), torch.rand(()).item()
        return (
            CALLS, Habits.instances_called, self.wide.weight.sum().item(), len(self.grown),
            self.wide.bias.sum().item(), [*self.recent], len(self.options.seen), self.counts[0],
            self.norm.running_mean.tolist(), draws,
        )  # fmt: skip


def test_a_call_after_a_trial_gives_what_the_trial_gave():
    model, x = Habits(), torch.randn(4, 2)
    undo = Undo([model])
    for _ in range(2):
        with undo.trial():
            tried = model(x)
            assert undo.changed()
            assert undo.drew()
    assert not undo.changed()
    assert not undo.drew()
    assert not hasattr(model, "last")
    assert model(x) == tried


def test_a_closure_and_what_a_hook_collects_come_back():
    calls, seen, model = 0, [], nn.Identity()
    model.register_forward_hook(lambda module, inputs, output: seen.append(output))

    def task():
        nonlocal calls
        calls += 1
        model(calls)

    with Undo([task]).trial():
        task()
    assert (calls, seen) == (0, [])


def test_a_graph_that_saved_a_tensor_outlives_a_trial_that_writes_to_it():
    scale, weight = torch.full((), 3.0), torch.ones((), requires_grad=True)
    loss = weight * scale
    with Undo([scale]).trial():
        scale += 1
    loss.backward()
    assert weight.grad == 3


@pytest.mark.parametrize("held", [itertools.count(), (n for n in range(3))])
def test_an_iterator_cannot_be_put_back(held):
    assert not Undo([lambda: next(held)]).complete


def test_slots_defaults_and_class_attributes_that_a_trial_creates_are_removed():
    class Slotted:
        __slots__ = ("made",)

        def __call__(self, scale=1):
            self.made = Slotted.cache = scale
            Slotted.__call__.__defaults__ = (2,)

    with Undo([held := Slotted()]).trial():
        held()
    assert not hasattr(held, "made")
    assert not hasattr(Slotted, "cache")
    assert Slotted.__call__.__defaults__ == (1,)
