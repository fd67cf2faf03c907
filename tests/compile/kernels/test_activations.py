import pytest
import torch

from treadle.compile.kernels.activations import DECOMPOSITIONS

aten = torch.ops.aten
FAR = torch.logspace(-30, 30, 601)
X = torch.cat([torch.linspace(-30, 30, 60_001), FAR, -FAR])
CALLS = [
    (aten.softplus.default, lambda x: (x,), 1e-30),
    (aten.softplus.default, lambda x: (x, 0.5, 3), 1e-30),
    (aten.softplus.default, lambda x: (x, -2), 1e-30),
    (aten.log_sigmoid_forward.default, lambda x: (x,), 1e-30),
    (aten.mish.default, lambda x: (x,), 1e-30),
    (aten.mish_backward.default, lambda x: (torch.full_like(x, 2), x), 2e-7),  # It crosses zero.
]


@pytest.mark.parametrize(("operation", "arguments", "atol"), CALLS)
def test_it_is_near_the_truth_and_shows_a_nan(operation, arguments, atol):
    x = torch.cat([X, torch.tensor([torch.nan])])
    found, truth = DECOMPOSITIONS[operation](*arguments(x)), operation(*arguments(x.double()))
    torch.testing.assert_close(
        found, truth, rtol=6e-7, atol=atol, equal_nan=True, check_dtype=False
    )
    assert DECOMPOSITIONS[operation](*arguments(x.double())) is NotImplemented
