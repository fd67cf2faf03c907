import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layouts import laid_out

from treadle.compile.kernels import padding


@pytest.mark.parametrize("operation", padding.DECOMPOSITIONS, ids=str)
@given(st.randoms(use_true_random=True))
def test_the_gradient_is_torchs(operation, random):
    name = operation.__name__.partition("_backward")[0]
    dims = int(name[-2])
    image = laid_out(random, *random.choice([(2, 3), (3,)]), *(4, 5, 6)[:dims])
    widths = [random.randint(-1, 3) for _ in range(2 * dims)]
    gradient = laid_out(random, *getattr(torch.ops.aten, name)(image, widths).shape)
    found = padding.DECOMPOSITIONS[operation](gradient, image, widths)
    torch.testing.assert_close(found, operation(gradient, image, widths))


@given(st.integers(1, 3), st.randoms(use_true_random=True))
def test_circular_padding_is_torchs(dims, random):
    image = laid_out(random, 2, 3, *(3, 4, 5)[:dims])
    widths = [random.randint(0, 3) for _ in range(2 * dims)]
    expected = torch.nn.functional.pad(image, widths, "circular")
    assert torch.equal(padding.wrap(image, widths), expected)
