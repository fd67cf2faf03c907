import pytest
import torch
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from treadle.compile.kernels.matmul_sums import merge_products


def unrolled(weight, x):
    state = x
    for _ in range(5):
        state = (state @ weight.T + x).tanh()
    return torch.autograd.grad(state.sum(), weight)


def chained(weight, x):
    return x.T @ x.tanh() + torch.addmm(torch.addmm(x.T @ x.sin(), x.cos().T, x), x.T, x.exp()).T


def shared(weight, x):
    first = x.T @ x.sin()
    return first + x.cos().T @ x + x.T @ x, first


def scaled(weight, x):
    return torch.add(x.T @ x.sin() + x.cos().T @ x, x.T @ x, alpha=2)


def broadcast(weight, x):
    return x.T @ x.sin() + x.cos().T @ x + x.T[:1] @ x


@pytest.mark.parametrize(
    ("function", "products"),
    [(unrolled, 10), (chained, 1), (shared, 3), (scaled, 3), (broadcast, 3)],
)
def test_only_plain_sums_of_products_are_merged(function, products):
    given = torch.randn(8, 8).double().requires_grad_(), torch.randn(3, 8).double()
    module = make_fx(function, select_decomp_table(), tracing_mode="fake")(*given)
    merge_products(module.graph)
    module.recompile()
    assert sum("mm." in str(node.target) for node in module.graph.nodes) == products
    torch.testing.assert_close(module(*given), function(*given))
