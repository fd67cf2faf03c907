"""Small graphs, really compiled: their buffers are on the stack, and their results are not."""

import pytest
import torch
from torch import nn

from treadle.engine.program import Program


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
    program = Program(torch.device("cpu"), trace_gradients=True)
    calls = [
        (torch.randn(9, 7), torch.randint(-9, 9, (11,)), torch.randn(7, 13), torch.randn(13, 2))
        for _ in range(3)
    ]
    results = [program(stage, *arguments) for arguments in calls]
    torch.testing.assert_close(results, [stage(*arguments) for arguments in calls])
    with pytest.raises(RuntimeError, match="out of bounds"):
        program(stage, calls[0][0], torch.full((11,), 9), *calls[0][2:])


def test_every_call_marks_what_it_changes_and_keeps_a_view_a_view():
    def change(total, step):
        return (total.add_(step) * 2,)

    def view(total, step):
        return total.add_(step)[1:]

    for stage in (change, view):
        program, total = Program(torch.device("cpu"), True), torch.zeros(3)
        for count in (1, 2, 3):
            stale = (torch.ones(3, requires_grad=True) * total).sum()
            result = program(stage, total, torch.ones(3))
            assert total.tolist() == [count] * 3
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                stale.backward()
        assert torch.is_grad_enabled()
    total += 1
    assert result.tolist() == [4, 4]


def test_a_rebound_tensor_owns_its_memory():
    def shrink(weight, inputs):
        weight.data = torch.renorm(weight.data, 2, 0, 0.3)
        return (inputs @ weight.T).square().mean()

    program, weight = Program(torch.device("cpu"), True), torch.randn(1, 4)
    twin = weight.clone()
    for inputs in torch.randn(3, 8, 4):
        torch.testing.assert_close(program(shrink, weight, inputs), shrink(twin, inputs))
        torch.testing.assert_close(weight.add_(1), twin.add_(1))


def test_a_negative_index_of_an_embedding_is_not_wrapped_round():
    program, layer = Program(torch.device("cpu"), True), nn.Embedding(5, 3).requires_grad_(False)
    rows = torch.tensor([4, 0, 2], dtype=torch.int32)
    assert torch.equal(program(layer.forward, rows), layer.weight[rows])
    with pytest.raises(RuntimeError, match="out of bounds"):
        program(layer.forward, rows - 1)
