"""The rewrites and settings with which Inductor compiles a graph, for each device.

The plain recipe has only what correctness needs. The tuned one adds the rewrites for speed and,
on a tested torch, the patches to Inductor.
"""

import functools
import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch

from treadle.compile.internals import compile_time, compiler, composites
from treadle.compile.kernels import (
    activations,
    attention,
    convolutions,
    dropout,
    encoders,
    graphs,
    indexing,
    layouts,
    normalisation,
    pooling,
    products,
    rewrites,
    scatters,
    slender,
    small,
)

log = logging.getLogger("treadle")

_PLAIN_DECOMPOSITIONS = {
    **indexing.DECOMPOSITIONS,
    **dropout.DECOMPOSITIONS,
}
_TUNED_DECOMPOSITIONS = {
    **rewrites.DECOMPOSITIONS,
    **activations.DECOMPOSITIONS,
    **slender.DECOMPOSITIONS,
    **convolutions.DECOMPOSITIONS,
    **normalisation.DECOMPOSITIONS,
    **pooling.DECOMPOSITIONS,
    composites.encoder_layer(): encoders.encoder_layer,
}
# Inductor's defaults, on which the checks of indices and the order of sums rest.
_CPU_OPTIONS = {
    "cpp.dynamic_threads": False,
    "cpp.fallback_scatter_reduce_sum": True,
    "memory_planning": False,  # Its pools free memory that `weight.data = ...` still points to.
}


def compile_graph(
    graph: torch.fx.GraphModule, examples: list[Any], on_cpu: bool, whole: bool
) -> Callable[..., Any]:
    """Compile a graph from Dynamo. A `whole` one holds its own backward pass.

    If the tuned recipe fails, the plain one is used.
    """
    build = functools.partial(_for_cpu, whole=whole) if on_cpu else _for_gpu
    if not (on_cpu and _threads_may_be_withheld()):
        try:
            return build(graph, examples, tuned=True)
        except Exception as error:
            if compiler.is_restart(error):
                raise
            log.info("treadle: compiling again without rewrites and patches", exc_info=True)
    return build(graph, examples, tuned=False)


def _threads_may_be_withheld() -> bool:
    """Return whether OpenMP may start fewer threads than torch asks for.

    oneDNN shares out a product beforehand, and the share of a missing thread is never written.
    """
    limit = os.environ.get("OMP_THREAD_LIMIT", "").strip()
    dynamic = os.environ.get("OMP_DYNAMIC", "").strip().lower() not in ("", "false", "0")
    return (dynamic and torch.get_num_threads() > 1) or (
        limit.isdigit() and int(limit) < torch.get_num_threads()
    )


def _for_gpu(graph: torch.fx.GraphModule, examples: list[Any], tuned: bool) -> Callable[..., Any]:
    rewrite = layouts.arrange_gradients if tuned else None
    convolves = any(node.target is torch.conv2d for node in graph.graph.nodes)
    options = {
        # Without it, Inductor times the ways to lay out a sum, and the winner decides the rounding.
        "deterministic": True,
        # Each parameter's tiny kernels then share launches. Those around a convolution get slower.
        "combo_kernels": tuned and not convolves,
    }
    with compile_time.shortcuts() if tuned and compile_time.may_patch() else nullcontext():
        return compiler.inductor(graph, examples, options, {}, rewrite, _cache_tag(tuned))


def _for_cpu(
    graph: torch.fx.GraphModule, examples: list[Any], whole: bool, tuned: bool
) -> Callable[..., Any]:
    patch = tuned and compile_time.may_patch()
    is_small = tuned and whole and small.is_small(graph.graph)
    threads = 1 if is_small or compiler.mixes_openmp_runtimes() else torch.get_num_threads()
    options: dict[str, Any] = {**_CPU_OPTIONS, "cpp.threads": threads}
    decompositions = _PLAIN_DECOMPOSITIONS | (scatters.DECOMPOSITIONS if threads > 1 else {})
    if tuned:
        options |= rewrites.OPTIONS
        decompositions |= _TUNED_DECOMPOSITIONS | (small.DECOMPOSITIONS if is_small else {})
    rewrite = functools.partial(_rewrite_for_cpu, threaded=threads > 1, tuned=tuned, patch=patch)
    with ExitStack() as patches:
        if patch:
            patches.enter_context(compile_time.shortcuts())
            patches.enter_context(
                composites.replaced(attention.OPERATION, attention.narrow_attention)
            )
            options |= compiler.template_options() if products.blas_is_slow() else {}
            options |= compile_time.wrapper_options(is_small) if whole else {}
        if patch and is_small:
            from treadle.compile.internals.stack_buffers import buffers_on_stack

            patches.enter_context(buffers_on_stack())
        tag = _cache_tag(tuned, patch)
        compiled = compiler.inductor(graph, examples, options, decompositions, rewrite, tag)
    if whole and not is_small:
        compile_time.release_memory()
    return compiled


def _rewrite_for_cpu(graph: torch.fx.Graph, threaded: bool, tuned: bool, patch: bool) -> None:
    graphs.keep_offsets(graph)
    if tuned:
        rewrites.share_scalars(graph)
        rewrites.hoist_invariants(graph)
        layouts.arrange_gradients(graph)
    indexing.check_indices(graph, threaded)
    if tuned and products.blas_is_slow():
        products.choose_kernels(graph, templates=patch)


def _cache_tag(*recipe: bool) -> str:
    """Name our rewrites, and what they go by, in torch's cache, whose keys know nothing of them."""
    processor = torch.backends.cpu.get_cpu_capability(), products.blas_is_slow()
    # The threads are written into the kernels, yet torch 2.11 leaves them out of its keys.
    return f"{_source_hash()} {recipe} {processor} {torch.get_num_threads()}"


@functools.cache
def _source_hash() -> str:
    package = Path(__file__).parent.parent
    folders = [package / name for name in ("kernels", "backends", "internals", "../internals")]
    files = sorted(file for folder in folders for file in folder.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
