"""Small graphs, really compiled: their buffers are on the stack, and their results are not."""

import pytest
import torch
from compiling import compiled
from torch import nn


def stage(table, rows, odd, narrow):
    """It has a library call, thin products, and results that are views, joined, or reused."""
    hidden = (table[rows] @ odd).tanh()
    scaled = hidden / hidden.sum(1, keepdim=True).abs().add(1)
    centred = scaled - scaled.mean(0)
    thin = torch.addmm(narrow[0], centred, narrow)
    joined = torch.cat([thin.exp(), (thin @ narrow.T).sum(1, keepdim=True)], 1)
    return (
        centred * centred.amax(),
        joined.T,
        joined[1:, 1],
        thin.square().mean(),
        table[rows].sum(),
        table[1:].clone() @ odd[:, :2],  # Inductor drops these copies of a part.
        table[3:].clone().view(-1, 3) @ odd[:3],
    )


def test_results_are_right_and_outlive_the_next_call():
    program = compiled(stage)
    calls = [
        (torch.randn(9, 7), torch.randint(-9, 9, (11,)), torch.randn(7, 13), torch.randn(13, 2))
        for _ in range(3)
    ]
    results = [program(*arguments) for arguments in calls]
    torch.testing.assert_close(results, [stage(*arguments) for arguments in calls])
    with pytest.raises(RuntimeError, match="out of bounds"):
        program(calls[0][0], torch.full((11,), 9), *calls[0][2:])


@pytest.mark.slow
def test_a_negative_index_of_an_embedding_is_not_wrapped_round():
    layer = nn.Embedding(5, 3).requires_grad_(False)
    program = compiled(layer)
    rows = torch.tensor([4, 0, 2], dtype=torch.int32)
    assert torch.equal(program(rows), layer.weight[rows])
    with pytest.raises(RuntimeError, match="out of bounds"):
        program(rows - 1)
