import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from treadle.compile.kernels import matmul
from treadle.compile.kernels.matmul_loops import tall_mm, with_bias

widths = st.sampled_from([16, 32, 48, 80])


@pytest.fixture(autouse=True, scope="module")
def on_amd():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "blas_is_slow", lambda: True)
        yield


def assert_equals(found, expected):
    assert found.is_contiguous()
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=2e-4)


@given(st.sampled_from([1024, 1155, 2624]), widths, st.sampled_from([16, 32, 48]))
def test_a_layer_and_its_gradients(rows, one, other):
    for inputs, outputs in ((one, other), (other, one)):
        x, upstream = torch.randn(rows, inputs), torch.randn(rows, outputs)
        weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
        assert_equals(with_bias(tall_mm)(bias, x, weight.T), x.double() @ weight.double().T + bias)
        assert_equals(tall_mm(upstream, weight), upstream.double() @ weight.double())
        assert_equals(tall_mm(upstream.T, x), upstream.double().T @ x.double())


@pytest.mark.parametrize(
    "sizes",
    [(512, 16, 16), (2048, 64, 64), (2048, 16, 20), (2048, 4, 16), (16, 1031, 16), (16, 16, 2048)],
)
def test_other_sizes_are_left_alone(sizes):
    assert tall_mm(torch.ones(sizes[:2]), torch.ones(sizes[1:])) is NotImplemented


def test_other_types_and_factors_are_left_alone():
    x, weight = torch.ones(2048, 16), torch.ones(16, 16)
    assert tall_mm(x.bfloat16(), weight.bfloat16()) is NotImplemented
    assert with_bias(tall_mm)(weight[0], x, weight, beta=2) is NotImplemented
