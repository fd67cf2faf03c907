"""The private names of Inductor that treadle uses."""

import logging
import re
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from treadle.compile.internals.overwrites import keep_old_values

# Tells a tensor's storage from others, and stays the same when a lazy copy becomes real.
storage_id: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]


def has_cpp_compiler() -> bool:
    """Return whether Inductor finds a C++ compiler."""
    from torch._inductor import cpp_builder

    try:
        cpp_builder.get_cpp_compiler()
    except Exception:  # Of many kinds, above all on Windows.
        return False
    return True


def build_fault(error: BaseException) -> str | None:
    """If a compile failed because not even an empty kernel can be built, return what that says."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache
    from torch._inductor.exc import CppCompileError

    kinds = CppCompileError, ImportError, OSError
    if not isinstance(getattr(error, "inner_exception", error), kinds):
        return None
    header = f"// {uuid.uuid4()}\n#include <torch/csrc/inductor/cpp_prefix.h>"  # Never in a cache.
    try:
        CppPythonBindingsCodeCache.load_pybinding([], f'{header}\nextern "C" void kernel() {{}}')
    except kinds as fault:
        output = str(getattr(fault, "output", fault)).strip()
        found = re.search(r"error: (.*)", output)
        return (found[1] if found else output.partition("\n")[0])[:120] or "it gives no message"
    return None


def mixes_openmp_runtimes() -> bool:
    """Return whether kernels would start threads with LLVM's OpenMP, while torch has GNU's.

    Each thread would then ask GNU's for its number and get 0, so that parts of a sum are lost.
    """
    from torch._inductor import cpp_builder

    return sys.platform == "linux" and cpp_builder.is_clang()


class _Decompositions(dict[Any, Any]):
    """A table that stays out of the cache's key, where the tag stands for it.

    torch 2.13 pickles the table into the key, and goes without its cache when that fails.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


def inductor(
    graph: torch.fx.GraphModule,
    inputs: list[Any],
    options: dict[str, Any],
    decompositions: dict[Any, Callable[..., Any]],
    rewrite: Callable[[torch.fx.Graph], None] | None,
    cache_tag: str,
    around: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Compile a graph, backward pass included.

    Args:
        cache_tag: Identifies our rewrites.
        around: Makes the compile, given a function that does, the graph and all decompositions.
    """
    from torch._functorch import config as functorch_config
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.custom_graph_pass import CustomGraphPass
    from torch._inductor.decomposition import select_decomp_table

    class Rewrite(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            keep_old_values(graph)
            if rewrite is not None:
                rewrite(graph)

        def uuid(self) -> str:
            return cache_tag

    tag = f"{torch.compiler.config.cache_key_tag}{cache_tag}{shared_storage(inputs)}"
    # A hit in AOTAutograd's cache lacks the guard on a Python float that was made a constant.
    values = (node.meta.get("example_value") for node in graph.graph.nodes)
    floats = any(isinstance(value, torch.SymFloat) for value in values)
    cached = functorch_config.enable_autograd_cache and not floats
    with (
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        functorch_config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=cached),
        # It calls such a kernel through the dispatcher, which is harmless.
        without_notice("torch._inductor.ir", "missing a c-shim"),
        # Random operations draw what they draw eagerly, or the results could not be verified.
        torch._inductor.config.patch(fallback_random=True),
    ):
        table = _Decompositions(select_decomp_table())
        for operation, ours in decompositions.items():
            table[operation] = partial(_first_that_applies, ours, table.get(operation))
        known = torch._inductor.list_options()  # Each only tunes, and older torch lacks some.
        options = {name: value for name, value in options.items() if name in known}
        options["post_grad_custom_post_pass"] = Rewrite()
        compile: Any = partial(
            compile_fx, graph, inputs, config_patches=options, decompositions=table
        )
        return compile() if around is None else around(compile, graph, table)


def shared_storage(inputs: Sequence[Any]) -> list[list[tuple[int, int]]]:
    """List the indices and offsets of the tensors that share a storage, for each such storage.

    AOTAutograd builds these into a graph that writes to one, with no guard or cache key for them.
    """
    views: dict[int, list[tuple[int, int]]] = {}
    for at, each in enumerate(inputs):
        if has_memory(each):
            views.setdefault(storage_id(each), []).append((at, each.storage_offset()))
    return [each for each in views.values() if len(each) > 1]


def has_memory(value: Any) -> bool:
    """Return whether this is a tensor whose address tells it from others."""
    plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return plain and value.numel() > 0


@contextmanager
def without_notice(name: str, text: str) -> Iterator[None]:
    """Hide the messages of a logger that hold this text."""

    def matters(record: logging.LogRecord) -> bool:
        return text not in str(record.msg)

    logger = logging.getLogger(name)
    logger.addFilter(matters)
    try:
        yield
    finally:
        logger.removeFilter(matters)


def _first_that_applies(ours: Any, usual: Any, *arguments: Any, **options: Any) -> Any:
    result = ours(*arguments, **options)
    return usual(*arguments, **options) if result is NotImplemented and usual else result


def keep_eager(node: torch.fx.Node) -> None:
    """Have Inductor call torch's own kernel for this operation."""
    node.meta["should_fallback"] = True


def usual_size(size: Any) -> int:
    """Return a traced size or, if it is dynamic, the size that the code is tuned for."""
    return size if isinstance(size, int) else size.node.hint or 0


def unchecked_index(tensor: Tensor, rows: Tensor) -> Tensor:
    """Return `tensor[rows]`, with no bounds check."""
    return torch.ops.aten._unsafe_index(tensor, [rows])


def onednn_linear() -> Any:
    """Return oneDNN's `x @ weight.T + bias`."""
    return torch.ops.mkldnn._linear_pointwise.default


@cache
def pointwise(formula: Callable[[Any, Any], Any]) -> Any:
    """Return an operation that Inductor computes as `formula(element, ops)`.

    Given a decomposition instead, it would trace all that comes before once for each use of it.
    """
    from torch._inductor.lowering import make_pointwise, register_lowering
    from torch._inductor.virtualized import ops

    name = f"treadle::{formula.__name__}"
    torch.library.define(name, "(Tensor x) -> Tensor", tags=[torch.Tag.pointwise])
    torch.library.register_fake(name, lambda x: torch.empty_like(x))
    operation = getattr(torch.ops.treadle, formula.__name__).default
    register_lowering(operation)(make_pointwise(lambda x: formula(x, ops)))
    return operation


def suggest_layout(tensor: Tensor) -> torch.memory_format:
    """Return the memory format that torch's operations take a tensor to have."""
    return torch._prims_common.suggest_memory_format(tensor)
