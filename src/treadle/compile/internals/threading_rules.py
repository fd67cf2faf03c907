"""Correct how Inductor shares a loop among a CPU's threads."""

import math
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from treadle.compile.internals.compile_time import patched


def serial_sums() -> AbstractContextManager[Any]:
    """Return a context in which each sum by index is a kernel of its own, on one thread.

    On several, Inductor adds with atomics, in an order that varies from run to run. On one it adds
    a vector at a time, in order, and computes the terms as it goes, so they are never stored.
    """
    from torch._inductor.codegen.cpp import CppScheduling

    return patched(CppScheduling, "codegen_node", lambda usual: partial(_generate, usual))


def _generate(usual: Any, scheduling: Any, node: Any) -> None:
    from torch._inductor import config

    writes = (write for part in node.get_nodes() for write in part.read_writes.writes)
    if not any(getattr(write, "mode", None) == "atomic_add" for write in writes):
        usual(scheduling, node)
        return
    scheduling.flush()  # That ends the kernel so far, and its parallel region.
    with config.patch({"cpp.threads": 1}):
        usual(scheduling, node)
        scheduling.flush()


def outer_loops_first() -> AbstractContextManager[Any]:
    """Return a context in which threads share the results of a sum, if there are enough of them.

    Inductor counts a loop that is shorter than a vector as no steps at all. So for a sum over rows
    of a few numbers, such as narrow embeddings, it starts its threads anew for every result.
    """
    from torch._inductor.codegen.cpp import LoopNest

    return patched(LoopNest, "max_parallel_depth", lambda usual: partial(_depth, usual))


def _depth(usual: Any, nest: Any) -> Any:
    from torch._inductor.utils import parallel_num_threads

    depth = usual(nest)
    outer = nest.loops[: depth.start_depth] if depth.start_depth else []
    # Inductor starts deeper only where the sizes of these loops are fixed, or one has no steps.
    fixed = all(loop.size.is_number for loop in outer)
    steps = math.prod(-(-loop.size // loop.steps) for loop in outer)
    if fixed and steps < 2 * parallel_num_threads():
        return depth
    return type(depth)(parallel_depth=len(outer), start_depth=0)
