import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layouts import assert_same, laid_out

from treadle.compile.kernels import pooling

aten = torch.ops.aten


@pytest.mark.parametrize("tiled", [True, False])
@pytest.mark.parametrize("dims", [2, 3])
@given(st.randoms(use_true_random=True))
def test_max_pooling_with_ties_and_nans(dims, tiled, random):
    def each(*choices):
        return [random.choice(choices) for _ in range(dims)]

    image = laid_out(random, 2, 3, *each(6, 7)).round()
    image[0, 0, 1, 1], image[1, 1] = torch.nan, -torch.inf if dims == 2 else 0
    geometry = (each(1, 2, 2, 3), [], [0], [1], False)
    if not tiled:
        geometry = (each(2, 3), each(1, 2), each(0, 1), each(1, 2), random.random() < 0.5)
    forward = getattr(aten, f"max_pool{dims}d_with_indices").default
    values, indices = forward(image, *geometry)
    found = pooling.DECOMPOSITIONS[forward](image, *geometry)
    assert_same(found[0], values)
    assert_same(found[1], indices)

    backward = getattr(aten, f"max_pool{dims}d_with_indices_backward").default
    arguments = (laid_out(random, *values.shape), image, *geometry, indices)
    assert_same(pooling.DECOMPOSITIONS[backward](*arguments), backward(*arguments))


@given(st.randoms(use_true_random=True))
def test_the_gradient_of_a_maximum_over_one_dimension(random):
    values = laid_out(random, *[random.choice([1, 3]) for _ in range(random.randint(2, 3))]).round()
    dim, keepdim = random.randrange(-values.ndim, values.ndim), random.random() < 0.5
    best, indices = values.max(dim, keepdim)
    arguments = torch.randn_like(best), dim, indices, values.shape, keepdim
    expected = aten.value_selecting_reduction_backward(*arguments)
    torch.testing.assert_close(pooling.selection_backward(*arguments), expected)
