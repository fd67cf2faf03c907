import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from treadle.compile.kernels import batch_norm

aten = torch.ops.aten
shapes = st.lists(st.integers(1, 4), min_size=2, max_size=4).map(lambda sizes: (*sizes, 3))


@given(shapes, st.booleans(), st.booleans())
def test_values_statistics_and_gradients_are_torchs(shape, has_weight, has_bias):
    inputs, gradient = torch.randn(2, *shape, dtype=torch.float64)
    weight, bias, *running = torch.rand(4, shape[1], dtype=torch.float64)
    weight, bias = weight if has_weight else None, bias if has_bias else None
    arguments = (inputs, weight, bias, *running, True, 0.1, 1e-5)
    expected = aten._native_batch_norm_legit_functional(*arguments)
    torch.testing.assert_close(batch_norm.batch_norm(*arguments), expected)

    wanted = [True, has_weight, has_bias]
    arguments = (gradient, inputs, weight, *running, *expected[1:3], True, 1e-5, wanted)
    torch.testing.assert_close(
        batch_norm.batch_norm_backward(*arguments), aten.native_batch_norm_backward(*arguments)
    )


@pytest.mark.parametrize(
    "spoil",
    [
        lambda images: images.add_(10_000),
        lambda images: images[0].add_(10_000),
        lambda images: images.fill_(1234.5678),
    ],
    ids=["far from zero", "an odd first sample", "constant"],
)
def test_the_variance_is_accurate_in_float32(spoil):
    images = torch.randn(64, 3, 16, 16)
    spoil(images)
    found = batch_norm.batch_norm(images, None, None, *torch.zeros(2, 3), True, 1.0, 1e-5)[-1]
    torch.testing.assert_close(found.double(), images.double().var((0, 2, 3)), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize(
    ("inputs", "training"),
    [
        (torch.ones(2, 3, 4), False),
        (torch.ones(2, 3), True),
        (torch.ones(2, 3, 4, dtype=torch.bfloat16), True),
    ],
)
def test_other_cases_are_left_alone(inputs, training):
    arguments = (inputs, None, None, *torch.ones(2, 3), training, 0.1, 1e-5)
    assert batch_norm.batch_norm(*arguments) is NotImplemented
