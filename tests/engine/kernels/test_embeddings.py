import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from treadle.engine.kernels import embeddings

BACKWARD = torch.ops.aten.embedding_dense_backward.default


def rewritten(upstream, index, *settings):
    module = make_fx(lambda *given: BACKWARD(*given, *settings), tracing_mode="fake")(
        upstream, index
    )
    embeddings.write_gradients(module.graph)
    module.recompile()
    return module, any(node.target is BACKWARD for node in module.graph.nodes)


@given(
    st.lists(st.integers(1, 5), max_size=2),
    st.integers(1, 3),
    st.sampled_from([None, 0, 3]),
    st.sampled_from([torch.int32, torch.int64]),
)
def test_repeated_and_padding_rows_get_torchs_gradient(shape, width, padding, dtype):
    table = torch.randn(6, width, dtype=torch.float64, requires_grad=True)
    index = torch.randint(5, shape, dtype=dtype)
    output = F.embedding(index, table, padding)
    upstream = torch.randn_like(output)
    output.backward(upstream)
    module, is_torchs = rewritten(upstream, index, 6, -1 if padding is None else padding, False)
    assert not is_torchs
    torch.testing.assert_close(module(upstream, index), table.grad)


@pytest.mark.parametrize(("lookups", "by_frequency"), [(embeddings.FEW, False), (4, True)])
def test_other_gradients_are_left_alone(lookups, by_frequency):
    index = torch.zeros(lookups, dtype=torch.int64)
    assert rewritten(torch.ones(lookups, 2), index, 6, -1, by_frequency)[1]


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86"
)
@given(
    st.integers(1, 30), st.sampled_from([None, 0, 3]), st.sampled_from([torch.int32, torch.int64])
)
def test_many_lookups_give_torchs_bits(length, padding, dtype):
    table = torch.randn(6, 20, requires_grad=True)
    index, upstream = torch.randint(5, (500, length), dtype=dtype), torch.randn(500, length, 20)
    F.embedding(index, table, padding).backward(upstream)
    module, is_torchs = rewritten(upstream, index, 6, -1 if padding is None else padding, False)
    assert not is_torchs
    assert torch.equal(module(upstream, index), table.grad)
