"""Code that torch's compiler gets wrong only on values that no early verification sees."""

import pytest
import torch
from tiered import REGIONS, assert_compiled_means_the_same, quick, rows
from torch import nn

from treadle.compile.backends.cpu import BACKEND


def compiled(function, tuned):
    def backend(graph, examples):
        return BACKEND.build(graph, examples, whole=False, tuned=tuned)

    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


@pytest.mark.parametrize("tuned", [False, True])
def test_extremes_of_bytes_and_a_softmax_over_queries(tuned):
    def function(pixels, signed, query, key, value):
        weights = torch.matmul(query, key.transpose(-2, -1)).div(2.0).softmax(dim=-2)
        extremes = pixels.amin(1), pixels.min(), *pixels.min(1), signed.amax(1), signed.argmax(1)
        return [each * 0.5 for each in extremes], weights @ value

    pixels = torch.randint(20, 120, (4, 100), dtype=torch.uint8)
    inputs = pixels, -pixels.to(torch.int8), *torch.randn(3, 2, 8, 8, 8).unbind()
    torch.testing.assert_close(compiled(function, tuned)(*inputs), function(*inputs))


@pytest.mark.parametrize("tuned", [False, True])
def test_a_write_does_not_reach_the_values_that_it_is_writing(tuned):
    def function(x, order):
        rows, columns, shifted, summed = (x @ x * n @ x for n in range(1, 5))
        moved, late = rows.clone(), shifted.clone()
        moved[order], late[1:] = rows, shifted[:-1]
        spread = columns.scatter(1, order.expand(4, 4), columns.T)
        return [each @ x for each in (moved, spread, late, summed.index_add(0, order, summed))]

    inputs = torch.randn(4, 4, dtype=torch.float64), torch.tensor([3, 1, 0, 2])
    torch.testing.assert_close(compiled(function, tuned)(*inputs), function(*inputs))


@quick
def test_an_except_around_a_factorization_runs():
    class Jittered(nn.Linear):
        def forward(self, x):
            self.diagonal -= 0.15
            matrix = torch.eye(3).double() * self.diagonal
            try:
                factor = torch.linalg.cholesky(matrix)
            except torch.linalg.LinAlgError:
                factor = torch.linalg.cholesky(matrix + 2 * torch.eye(3))
            return super().forward(x) @ factor

    model = Jittered(4, 3)
    model.register_buffer("diagonal", torch.ones(()))
    assert assert_compiled_means_the_same(model.double(), REGIONS, rows()).diagonal < 0
