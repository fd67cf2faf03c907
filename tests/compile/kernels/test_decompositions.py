import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from treadle.compile.kernels import matmul_loops, sums

sizes = st.integers(1, 7)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@given(sizes, sizes, sizes, st.booleans(), st.booleans())
def test_thin_products(rows, inner, columns, turn_left, turn_right):
    left = randn(3, inner, rows).mT if turn_left else randn(3, rows, inner)
    right = randn(3, columns, inner).mT if turn_right else randn(3, inner, columns)
    result = matmul_loops.thin_bmm(left, right)
    if min(rows, inner, columns) > matmul_loops.THIN:
        assert result is NotImplemented
    else:
        torch.testing.assert_close(result, left @ right)
        assert result.is_contiguous()


def test_only_a_large_tensor_that_is_stored_by_rows_is_summed_by_rows():
    matrix = torch.rand(300, 500)
    for tensor in (matrix, matrix.view(-1, 4), matrix.flatten(), matrix.view(-1, 5, 3)):
        assert sums.sum_by_rows(tensor).item() == pytest.approx(matrix.double().sum().item())
    for other in (matrix.T, matrix[:8], matrix.view(2, -1), torch.rand(65_537), matrix > 0.5):
        assert sums.sum_by_rows(other) is NotImplemented
