import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from treadle.compile.kernels import convolutions, matmul_loops, pooling, sums

aten = torch.ops.aten
sizes = st.integers(1, 7)
layouts = st.sampled_from([torch.contiguous_format, torch.channels_last])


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


@given(st.integers(1, 3), st.integers(1, 3), st.integers(0, 2), st.integers(0, 2), st.booleans())
def test_grey_convolutions(high, wide, pad_y, pad_x, has_bias):
    image, weight = randn(2, 1, 6, 5), randn(4, 1, high, wide).requires_grad_()
    bias = randn(4).requires_grad_() if has_bias else None
    geometry = ([1, 1], [pad_y, pad_x], [1, 1], False, [0, 0], 1)
    expected = F.conv2d(image, weight, bias, padding=(pad_y, pad_x))
    torch.testing.assert_close(
        convolutions.grey_convolution(image, weight, bias, *geometry), expected, check_stride=True
    )

    upstream = torch.randn_like(expected)
    expected.backward(upstream)
    _, of_weight, of_bias = convolutions.grey_convolution_backward(
        upstream, image, weight, [4], *geometry, [False, True, has_bias]
    )
    torch.testing.assert_close(of_weight, weight.grad)
    torch.testing.assert_close(of_bias, bias.grad if has_bias else None)


@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "transposed"),
    [(3, 3, 1, False), (1, 5, 1, False), (1, 3, 2, False), (1, 3, 1, True)],
)
def test_other_convolutions_are_left_alone(channels, kernel, stride, transposed):
    image, weight = randn(2, channels, 8, 8), randn(1, channels, kernel, kernel)
    geometry = ([stride] * 2, [0, 0], [1, 1], transposed, [0, 0], 1)
    assert convolutions.grey_convolution(image, weight, None, *geometry) is NotImplemented


@given(st.integers(1, 3), st.integers(1, 3), layouts)
def test_tiled_pooling_with_ties_and_nans(high, wide, layout):
    image = randn(2, 3, 6, 12).round().contiguous(memory_format=layout)
    image[0, 0, 1, 1] = torch.nan
    geometry = ([high, wide], [], [0, 0], [1, 1], False)
    expected = aten.max_pool2d_with_indices(image, *geometry)
    found = pooling.tiled_pool(image, *geometry)
    torch.testing.assert_close(found, expected, equal_nan=True, check_stride=True)

    arguments = (torch.randn_like(expected[0]), image, *geometry, expected[1])
    torch.testing.assert_close(
        pooling.tiled_pool_backward(*arguments),
        aten.max_pool2d_with_indices_backward(*arguments),
        check_stride=True,
    )


@pytest.mark.parametrize(
    "geometry", [([3, 3], [2, 2]), ([2, 2], [], [1, 1]), ([2, 2], [], [0], [2]), ([5, 1],)]
)
def test_other_pooling_is_left_alone(geometry):
    assert pooling.tiled_pool(randn(1, 2, 6, 6), *geometry) is NotImplemented


def test_only_a_large_matrix_that_is_stored_by_rows_is_summed_by_rows():
    matrix = torch.rand(300, 500)
    assert sums.sum_by_rows(matrix).item() == pytest.approx(matrix.double().sum().item())
    for other in (matrix.T, matrix[:8], matrix.view(-1, 4), matrix.flatten(), matrix > 0.5):
        assert sums.sum_by_rows(other) is NotImplemented
