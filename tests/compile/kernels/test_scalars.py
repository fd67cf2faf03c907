import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from treadle.compile.kernels import scalars


def rotate(x, angles):
    return x.sin() * (2 * angles.T.cos())[None] + angles.T**3 * x + angles.sin().sum()


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
def test_only_a_slow_function_that_is_broadcast_is_stored(mode):
    x, angles = torch.randn(8, 5, 3), torch.randn(3, 5)
    traced = make_fx(rotate, tracing_mode=mode)(x, angles)
    scalars.hoist_slow_functions(traced.graph)
    traced.recompile()
    views = traced.graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default)
    assert [view.args[0].target for view in views] == [torch.ops.aten.cos.default]
    if mode == "symbolic":
        x, angles = torch.randn(9, 4, 6), torch.randn(6, 4)
    assert torch.equal(traced(x, angles), rotate(x, angles))
