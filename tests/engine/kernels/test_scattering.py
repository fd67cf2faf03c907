import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from treadle.engine.kernels import scattering

BACKWARD = torch.ops.aten.embedding_dense_backward.default

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86"
)


def rewritten(upstream, index, *settings):
    traced = make_fx(lambda *given: BACKWARD(*given, *settings), tracing_mode="fake")
    module = traced(upstream, index)
    scattering.scatter_gradients(module.graph)
    module.recompile()
    return module, any(node.target is BACKWARD for node in module.graph.nodes)


@given(
    st.lists(st.integers(1, 30), max_size=2),
    st.sampled_from([None, 0, 3]),
    st.sampled_from([torch.int32, torch.int64]),
)
def test_the_gradient_has_torchs_bits(shape, padding, dtype):
    table, index = torch.randn(6, 20, requires_grad=True), torch.randint(5, shape, dtype=dtype)
    upstream = torch.randn(*shape, 20)
    F.embedding(index, table, padding).backward(upstream)
    module, is_torchs = rewritten(upstream, index, 6, -1 if padding is None else padding, False)
    assert not is_torchs
    assert torch.equal(module(upstream, index), table.grad)


@pytest.mark.parametrize(("width", "by_frequency"), [(4, False), (20, True)])
def test_other_gradients_are_left_alone(width, by_frequency):
    assert rewritten(torch.ones(9, width), torch.zeros(9).long(), 6, -1, by_frequency)[1]
