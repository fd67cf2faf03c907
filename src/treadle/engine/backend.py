"""Hand the graphs that Dynamo traces to Inductor, with our rewrites and settings."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from treadle.engine import cuda_graphs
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
from treadle.nested import leaves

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
# A counter or a changing number needs a second compile, after which it is an input of the graph.
MOST_MISSES = 3


class CannotCompile(Exception):
    """A stage could not be compiled. None of it has run."""


class KeepsChanging(CannotCompile):
    """Each call would need a compile of its own, in any tier."""


def device_obstacle(device: torch.device) -> str | None:
    """Say why nothing can be compiled for this device, if so."""
    if device.type not in ("cpu", "cuda", "xpu"):
        return f"treadle does not compile for {device.type} devices"
    if device.type == "cpu" and not compiler.has_cpp_compiler():
        return "no C++ compiler was found; install g++, or name one in CXX"
    return None


class Backend:
    """Hands graphs to Inductor, and notes the latest call of one that has no side effects."""

    def __init__(self, on_cpu: bool, whole: bool, pure: bool) -> None:
        self._pure = pure
        self._on_cpu, self._whole = on_cpu, whole
        self.started = False
        self.may_collect = True
        self.arguments: tuple[Any, ...] = ()  # Those of the stage that is being called.
        self.misses = 0  # Calls in a row that needed a compile.
        self.latest: tuple[Callable[..., Any], tuple[Any, ...], Any] | None = None

    def __call__(self, graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        self.misses += 1
        if self.misses > MOST_MISSES:
            raise KeepsChanging
        if not self.may_collect and compiler.traced_code_collects():
            raise CannotCompile("it changes a list or a dict")
        pure = self._pure or compiler.traced_code_is_pure()
        recordable = self._whole and examples and cuda_graphs.is_recordable(graph.graph, examples)
        compiled = (
            _for_cpu(graph, examples, self._whole) if self._on_cpu else _for_gpu(graph, examples)
        )
        if recordable:
            given = set(map(id, leaves(self.arguments)))
            moving = [place for place, each in enumerate(examples) if id(each) in given]
            compiled = cuda_graphs.Recording(compiled, moving)

        def run(*inputs: Any) -> Any:
            self.started = True
            outputs = compiled(*inputs)
            self.latest = (compiled, inputs, outputs) if pure else None
            return outputs

        return run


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
    folders = (Path(__file__).parent, Path(compiler.__file__).parent)
    files = sorted(file for folder in folders for file in folder.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
