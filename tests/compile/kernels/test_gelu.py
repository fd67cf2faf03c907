import pytest
import torch
import torch.nn.functional as F

from treadle.compile.kernels.gelu import gelu, gelu_backward

aten = torch.ops.aten


def test_gelu_and_its_slope_are_as_near_the_truth_as_torchs_own():
    far = torch.logspace(-30, 30, 601)
    x = torch.cat([torch.linspace(-8, 8, 200_001), far, -far])
    assert ((gelu(x) - F.gelu(x.double())).abs() <= 4e-7 * x.abs()).all()
    upstream = torch.full_like(x, 2)
    slope = aten.gelu_backward(upstream.double(), x.double())
    assert (gelu_backward(upstream, x) - slope).abs().max() < 2 * 4e-7


def test_what_is_not_finite_stays_so():
    x = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert not gelu(x).isfinite().any()
    assert gelu_backward(torch.ones(3), x)[0].isnan()


@pytest.mark.parametrize(("dtype", "form"), [(torch.float64, "none"), (torch.float32, "tanh")])
def test_other_types_and_forms_are_left_alone(dtype, form):
    x = torch.ones(3, dtype=dtype)
    assert gelu(x, approximate=form) is NotImplemented
    assert gelu_backward(x, x, approximate=form) is NotImplemented
