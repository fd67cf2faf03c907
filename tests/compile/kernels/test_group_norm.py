import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from layouts import assert_same, laid_out

from treadle.compile.kernels import group_norm

aten = torch.ops.aten
places = st.lists(st.integers(2, 4), min_size=1, max_size=3)


@given(places, st.sampled_from([1, 2, 6]), st.booleans(), st.randoms(use_true_random=True))
def test_values_statistics_and_gradients_are_torchs(places, groups, affine, random):
    inputs = laid_out(random, 3, 6, *places)
    weight, bias = torch.randn(2, 6, dtype=torch.float64) if affine else (None, None)
    sizes = (3, 6, math.prod(places), groups)
    expected = aten.native_group_norm(inputs.contiguous(), weight, bias, *sizes, 1e-5)
    torch.testing.assert_close(group_norm.group_norm(inputs, weight, bias, *sizes, 1e-5), expected)

    gradient = laid_out(random, *inputs.shape)
    rest = (*expected[1:], weight, *sizes, [True, affine, affine])
    torch.testing.assert_close(
        group_norm.group_norm_backward(gradient, inputs, *rest),
        aten.native_group_norm_backward(gradient.contiguous(), inputs.contiguous(), *rest),
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_variance_is_accurate_far_from_zero_and_the_layout_is_kept(layout):
    images = (torch.randn(2, 4, 16, 16) + 1_000).contiguous(memory_format=layout)
    output, _, inverse = group_norm.group_norm(images, None, None, 2, 4, 256, 2, 0.0)
    expected = images.double().reshape(2, 2, -1).var(2, correction=0).rsqrt()
    torch.testing.assert_close(inverse.double(), expected, rtol=1e-4, atol=0)
    assert output.stride() == images.stride()


def test_instance_norm_is_torchs_unless_it_has_running_statistics():
    images = torch.randn(2, 3, 4, 5, dtype=torch.float64)
    weight, bias = torch.rand(2, 3, dtype=torch.float64)
    settings = (True, 0.1, 1e-5, False)
    found = group_norm.instance_norm(images, weight, bias, None, None, *settings)
    assert_same(found, F.instance_norm(images, weight=weight, bias=bias))
    assert group_norm.instance_norm(images, None, None, bias, weight, *settings) is NotImplemented
