"""The base of every device's backend, and Inductor's settings for an accelerator.

A backend has two recipes. The plain one has only what correctness needs. The tuned one adds the
rewrites for speed and, on a tested torch, the patches to Inductor.
"""

import functools
import hashlib
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import fx

from treadle.compile.errors import BrokenCompiler
from treadle.compile.internals import compile_time, compiler, dynamo
from treadle.compile.kernels import channels_last
from treadle.internals import for_each, ordered_sums

Compiled = Callable[..., Any]
log = logging.getLogger("treadle")


class InductorBackend:
    """Compiles graphs for one type of device. A subclass overrides what differs there."""

    def obstacle(self) -> str | None:
        """Return why this machine cannot compile for the device, if so."""
        return None

    def tracing(self) -> AbstractContextManager[Any]:
        """Return a context for Dynamo's trace, and for the compile that ends it."""
        return nullcontext()

    def compile(self, graph: fx.GraphModule, examples: list[Any], whole: bool) -> Compiled:
        """Compile a graph from Dynamo. A `whole` one holds its own backward pass."""
        try:
            return self.build(graph, examples, whole, tuned=True)
        except Exception as error:
            if dynamo.is_restart(error):
                raise
            if fault := compiler.build_fault(error):
                raise BrokenCompiler(
                    f"the C++ compiler cannot build a kernel ({fault}); install g++ and Python's "
                    "headers, or name another compiler in CXX"
                ) from error
            log.info("treadle: compiling again without rewrites and patches", exc_info=True)
        return self.build(graph, examples, whole, tuned=False)

    def build(
        self, graph: fx.GraphModule, examples: list[Any], whole: bool, tuned: bool
    ) -> Compiled:
        """Compile a graph with one of the two recipes."""
        rewrite = channels_last.arrange_gradients if tuned else None
        convolves = any(node.target is torch.conv2d for node in graph.graph.nodes)
        patch = tuned and compile_time.may_patch()
        options = {
            "pattern_matcher": patch and compile_time.FILTERS_PATTERNS,
            # Otherwise Inductor times the ways to lay out a sum, and the winner sets the rounding.
            "deterministic": True,
            # Each parameter's tiny kernels then share launches. Those by a convolution get slower.
            "combo_kernels": tuned and not convolves,
        }
        with compile_time.shortcuts() if patch else nullcontext():
            return compiler.inductor(graph, examples, options, {}, rewrite, cache_tag(tuned))

    def capturer(self, graph: fx.Graph, examples: list[Any]) -> Callable[..., Compiled] | None:
        """Return a class like `CUDAGraphReplay`, if the device can replay this whole graph."""
        return None

    def matching_draws(self) -> AbstractContextManager[Any]:
        """Return a context in which eager code draws the random numbers of compiled code."""
        return nullcontext()


def cache_tag(*recipe: Any) -> str:
    """Name our rewrites, and what they go by, in torch's cache, whose keys know nothing of them."""
    # The threads are written into the kernels, yet torch 2.11 leaves them out of its keys.
    machine = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    return f"{_source_hash()} {recipe} {machine}"


@functools.cache
def _source_hash() -> str:
    """Hash all source that decides what code is generated, so that an edit empties the cache."""
    package = Path(__file__).parent.parent
    folders = [package / name for name in ("kernels", "backends", "internals")]
    files = sorted(file for folder in folders for file in folder.rglob("*.py"))
    files += [Path(ordered_sums.__file__), Path(for_each.__file__)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
