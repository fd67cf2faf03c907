import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import laid_out

from treadle.compile.kernels import upsampling


@pytest.mark.parametrize("operation", upsampling.COMPOSITES, ids=str)
@settings(max_examples=50)
@given(st.randoms(use_true_random=True))
def test_values_and_gradients_are_torchs(operation, random):
    name = str(operation)
    dims, nearest = int(name[name.index("d.") - 1]), "nearest" in name
    olds = [random.choice([1, 2, 5, 8]) for _ in range(dims)]
    image = laid_out(random, 2, 3, *olds).requires_grad_()
    sizes = [old * random.randint(1, 3) if nearest else random.randint(1, 20) for old in olds]
    choices = [1.0, 2.0, 3.0] if nearest else [1.0, 2.0, 2.7, 4.0]
    factors = [random.choice(choices if old < 5 or nearest else [0.3, *choices]) for old in olds]
    arguments = random.choice([[sizes, None], [None, factors]])
    if not nearest:
        arguments.insert(1, random.random() < 0.5)

    expected = operation(image, *arguments)
    found = upsampling.COMPOSITES[operation](image, *arguments)
    torch.testing.assert_close(found, expected)
    gradient = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, image, gradient) for y in (found, expected))
    )


@pytest.mark.parametrize("factor", upsampling.EXACT_FACTORS)
def test_torchs_rounding_picks_the_same_neighbours(factor):
    series = torch.arange(5_000.0)[None, None]
    expected = torch.nn.functional.interpolate(series, scale_factor=factor)
    assert torch.equal(upsampling.repeat(series, None, [float(factor)]), expected)


@pytest.mark.parametrize("arguments", [([6], None), ([2], None), (None, [1.5])])
def test_nearest_neighbours_at_other_ratios_are_left_alone(arguments):
    assert upsampling.repeat(torch.ones(1, 1, 4), *arguments) is NotImplemented


@given(st.randoms(use_true_random=True))
def test_grid_sampling_is_torchs_in_any_layout(random):
    image, grid = laid_out(random, 2, 3, 4, 5), laid_out(random, 2, 3, 4, 2)
    settings = random.randrange(3), random.randrange(3), random.random() < 0.5
    expected = torch.grid_sampler_2d(image.requires_grad_(), grid.requires_grad_(), *settings)
    torch.testing.assert_close(upsampling.grid_sample(image, grid, *settings), expected)
    gradient = laid_out(random, *expected.shape)
    found = upsampling.grid_sample_backward(gradient, image, grid, *settings, [True, True])
    torch.testing.assert_close(found, torch.autograd.grad(expected, (image, grid), gradient))
