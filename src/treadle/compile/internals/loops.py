"""The private names of Dynamo and Inductor that loops over time need."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from treadle.compile.internals import compile_time


def compiles() -> bool:
    """Return whether Inductor can compile a loop that writes into a tensor which it carries."""
    return compile_time.may_patch() and torch.__version__ >= "2.13"


def allow_rnn() -> AbstractContextManager[Any]:
    """Return a context in which Dynamo traces recurrent layers."""
    return torch._dynamo.config.patch(allow_rnn=True)


def small_loops_on_one_thread() -> AbstractContextManager[Any]:
    """Return a context in which Inductor starts no threads in a loop whose steps are small."""
    from torch._inductor import config, ir

    def codegen(usual: Any, loop: Any, wrapper: Any) -> None:
        serial = loop.body_subgraph.graph_module.meta.get("serial")
        with config.patch({"cpp.threads": 1} if serial else {}):
            usual(loop, wrapper)

    return compile_time.patched(ir.WhileLoop, "codegen", lambda usual: partial(codegen, usual))


def traced(function: Callable[..., Any], examples: list[Any]) -> fx.GraphModule:
    """Return the graph of a loop's body or condition, as Inductor can lower it."""
    from torch._inductor.decomposition import select_decomp_table
    from torch.fx.experimental.proxy_tensor import make_fx

    with examples[0].fake_mode, torch.no_grad():
        # One tensor given twice, as zeros are for both of an LSTM's states, would be one input.
        apart = [each.detach() if isinstance(each, Tensor) else each for each in examples]
        module = make_fx(function, select_decomp_table())(*apart)
    module.graph.eliminate_dead_code()
    return module


def read(sequence: Tensor, place: Tensor) -> Tensor:
    """Return the item at an index of one element, with no bounds check."""
    return torch.ops.aten._unsafe_index(sequence, [place])[0]


def write(sequence: Tensor, place: Tensor, item: Tensor) -> None:
    """Set the item at an index of one element, with no bounds check."""
    torch.ops.prims._unsafe_index_put_(sequence, [place], item[None])
