import math

import torch

from treadle.compile import cost_model


def test_a_worked_example():
    weight = torch.ones(1000, 100, requires_grad=True)
    loss = weight.exp().view(100, 1000).T.sum()  # Five nodes, of which two are views.
    compiling = 7 + 5 * 0.06 + 0.3
    saved = 5 * 9e-6 + 100_001 * 8e-10 + 100_000 * 2.5e-10
    assert cost_model.break_even(loss, 1) == math.ceil(compiling / saved)
    assert cost_model.break_even(loss, 4) == math.ceil(compiling / saved / 4)


def test_a_loss_without_a_graph_is_as_one_operation():
    assert cost_model.break_even(torch.ones(()), 1) == math.ceil(7.06 / 9e-6)
