"""The rewrites and settings with which Inductor compiles a graph, for each device."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from treadle.engine.kernels import (
    activations,
    attention,
    convolutions,
    dropout,
    embeddings,
    encoders,
    graphs,
    indexing,
    layouts,
    normalisation,
    pooling,
    products,
    rewrites,
    slender,
    small,
)
from treadle.internals import building, compiler, composites

_CPU_DECOMPOSITIONS = {
    **rewrites.DECOMPOSITIONS,
    **activations.DECOMPOSITIONS,
    **indexing.DECOMPOSITIONS,
    **slender.DECOMPOSITIONS,
    **convolutions.DECOMPOSITIONS,
    **normalisation.DECOMPOSITIONS,
    **pooling.DECOMPOSITIONS,
    torch.ops.aten.native_dropout.default: dropout.native_dropout,
    composites.encoder_layer(): encoders.encoder_layer,
}


def compile_graph(
    graph: torch.fx.GraphModule, examples: list[Any], on_cpu: bool, whole: bool, tuned: bool = True
) -> Callable[..., Any]:
    """Compile a graph from Dynamo. A `whole` one holds its own backward pass."""
    return _for_cpu(graph, examples, whole) if on_cpu else _for_gpu(graph, examples)


def _for_gpu(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    rewrite = layouts.arrange_gradients
    options = {
        # Without it, Inductor times the ways to lay out a sum, and the winner decides the rounding.
        "deterministic": True,
        # Each parameter's tiny kernels then share launches. Those around a convolution get slower.
        "combo_kernels": not any(node.target is torch.conv2d for node in graph.graph.nodes),
    }
    return compiler.inductor(graph, examples, options, {}, rewrite, _cache_tag())


def _for_cpu(graph: torch.fx.GraphModule, examples: list[Any], whole: bool) -> Callable[..., Any]:
    is_small = whole and small.is_small(graph.graph)
    options: dict[str, Any] = {"cpp_wrapper": whole, **rewrites.OPTIONS}
    decompositions = dict(_CPU_DECOMPOSITIONS)
    rewrite = functools.partial(_rewrite_for_cpu, threaded=not is_small)
    if products.blas_is_slow():
        options |= compiler.template_options()
    if whole:
        options |= building.wrapper_options(is_small)
    if is_small:
        options |= small.OPTIONS
        decompositions |= small.DECOMPOSITIONS
    build = functools.partial(
        compiler.inductor, graph, examples, options, decompositions, rewrite, _cache_tag()
    )
    with composites.replaced(attention.OPERATION, attention.narrow_attention):
        compiled = small.compile_lean(build) if is_small else build()
    if whole and not is_small:
        building.release_memory()
    return compiled


def _rewrite_for_cpu(graph: torch.fx.Graph, threaded: bool) -> None:
    graphs.keep_offsets(graph)
    rewrites.keep_whole(graph)
    rewrites.share_scalars(graph)
    rewrites.hoist_invariants(graph)
    indexing.check_indices(graph, threaded)
    embeddings.write_gradients(graph)
    layouts.arrange_gradients(graph)
    if products.blas_is_slow():
        products.choose_kernels(graph)


def _cache_tag() -> str:
    """Name our rewrites, and what they go by, in torch's cache, whose keys know nothing of them."""
    processor = torch.backends.cpu.get_cpu_capability(), products.blas_is_slow()
    # The threads are written into the kernels, yet torch 2.11 leaves them out of its keys.
    return f"{_source_hash()} {processor} {torch.get_num_threads()}"


@functools.cache
def _source_hash() -> str:
    folders = (Path(__file__).parent.parent, Path(compiler.__file__).parent)
    files = sorted(file for folder in folders for file in folder.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
