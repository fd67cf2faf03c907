import pytest
import torch
import torch.nn.functional as F

from treadle.compile.kernels.gelu import gelu, gelu_backward

aten = torch.ops.aten


@pytest.mark.parametrize(("form", "slope_error"), [("none", 4e-7), ("tanh", 2e-6)])
def test_gelu_and_its_slope_are_near_the_truth(form, slope_error):
    far = torch.logspace(-30, 30, 601)
    x = torch.cat([torch.linspace(-8, 8, 200_001), far, -far])
    value = F.gelu(x.double(), approximate=form)
    assert ((gelu(x, approximate=form) - value).abs() <= 4e-7 * x.abs()).all()
    x = x if form == "none" else x.clamp(-1e19, 1e19)  # Beyond that, torch's slope is NaN too.
    upstream = torch.full_like(x, 2)
    slope = aten.gelu_backward(upstream.double(), x.double(), approximate=form)
    assert (gelu_backward(upstream, x, approximate=form) - slope).abs().max() < 2 * slope_error


def test_what_is_not_finite_stays_so():
    x = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert not gelu(x).isfinite().any()
    assert gelu_backward(torch.ones(3), x)[0].isnan()


def test_other_types_are_left_alone():
    x = torch.ones(3, dtype=torch.float64)
    assert gelu(x) is NotImplemented
    assert gelu_backward(x, x) is NotImplemented
