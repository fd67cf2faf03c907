import math

import pytest
import torch

from treadle.engine.gradients import SMALL_GRADIENT, host_norm


@pytest.mark.parametrize("sizes", [[3], [0, 5, 7], [SMALL_GRADIENT + 1, 2], [SMALL_GRADIENT * 9]])
@pytest.mark.parametrize("odd", [1.0, math.nan, -math.inf, 1e20])
def test_the_hosts_norm_is_torchs(sizes, odd):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(size, 1, generator=generator) for size in sizes]
    tensors[-1][-1] = odd
    expected = torch.cat(tensors).square().sum().sqrt().item()
    assert host_norm(tensors) == pytest.approx(expected, rel=1e-5, nan_ok=True)


@pytest.mark.parametrize("rows", [5, SMALL_GRADIENT])
def test_the_hosts_norm_takes_any_strides(rows):
    assert host_norm([torch.full((rows, 8), 3.0).T[::2]]) == pytest.approx(6 * rows**0.5, rel=1e-5)
