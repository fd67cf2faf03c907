from types import SimpleNamespace

import torch

from treadle.compile.kernels.tanh import rational_tanh


def tanh(x):
    ops = SimpleNamespace(minimum=torch.minimum, maximum=torch.maximum)
    ops.constant = lambda value, dtype: torch.tensor(value, dtype=dtype)
    return rational_tanh(x, ops)


def test_it_is_within_a_few_ulps_from_tiny_to_huge():
    x = torch.cat([torch.logspace(-30, 30, 10_000), torch.linspace(0, 10, 100_000)])
    x = torch.cat([x, -x])
    torch.testing.assert_close(tanh(x).double(), x.double().tanh(), rtol=4e-7, atol=0)
    assert tanh(x).abs().max() == 1


def test_it_saturates_and_keeps_a_nan():
    x = torch.tensor([-torch.inf, -20, 20, torch.inf, torch.nan])
    torch.testing.assert_close(tanh(x), x.tanh(), rtol=0, atol=0, equal_nan=True)
