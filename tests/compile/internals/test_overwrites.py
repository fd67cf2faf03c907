"""A backward pass that is a graph of its own reads what the forward pass read."""

import pytest
import torch
from torch import nn

from treadle.compile.backends.cpu import BACKEND

ROWS = torch.tensor([1, 3])


def queue(x, bank):
    logits = x @ bank.clone().T
    bank[:2] = x.detach()[:2]
    return logits


def recomputed(x, bank):
    scaled = (x * (bank + 1)).sin()
    bank.data.mul_(3)
    return scaled


def part(x, bank):
    scaled = x[:2] * bank.split(2)[1].clone()
    bank.zero_()
    return scaled


def between_two_writes(x, bank):
    bank[ROWS] = x.detach()[:2]
    logits = x @ bank.clone()
    bank.mul_(3)
    return logits


def between_two_slices(x, bank):
    bank[:2] = x.detach()[:2]
    logits = x @ bank.clone()
    bank[1:3] = 0
    return logits


@pytest.mark.parametrize("tuned", [False, True])
def test_gradients_use_a_buffer_as_it_was_before_it_was_overwritten(tuned):
    functions = queue, recomputed, part, between_two_writes, between_two_slices

    def all_of_them(weights, banks):
        return sum(f(weights[at], banks[at]).square().sum() for at, f in enumerate(functions))

    def run(function):
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(4, 4)) for _ in functions]
        banks = [torch.randn(4, 4) for _ in functions]
        gradients = torch.autograd.grad(function(weights, banks), weights)
        return {f.__name__: found for f, *found in zip(functions, gradients, banks, strict=True)}

    def backend(graph, examples):
        return BACKEND.build(graph, examples, whole=False, tuned=tuned)

    compiled = torch.compile(all_of_them, backend=backend, fullgraph=True)
    torch.testing.assert_close(run(compiled), run(all_of_them))
