"""Shorten a compile, without changing the code that it generates.

Inductor has no settings for most of this, so a few of its functions are replaced in the
compiling thread. That halves a cold compile. After any failure the graph is compiled without them.
"""

import copy
import gc
import inspect
import re
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from treadle.internals.heap import trim_heap

# The tests of the patches and of the kernels have passed on these, under Linux.
TESTED_TORCH = ("2.11", "2.13", "2.14")
# The most elements in any tensor of a small graph. On a CPU, any other has subroutines.
SMALL_ELEMENTS = 2**15
# Whether `shortcuts` can take Inductor's unsound patterns out. Before this, they have no names.
FILTERS_PATTERNS = torch.__version__ >= "2.13"
_VECTOR_BITS = {"AVX2": 256, "AVX512": 512}


def may_patch() -> bool:
    """Return whether Inductor's private functions are known to be as the patches expect."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", torch.__version__)  # No nightly build.
    return sys.platform == "linux" and release is not None and release[1] in TESTED_TORCH


def in_this_thread(ours: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that is `ours` in the calling thread, and `usual` in any other."""
    thread = threading.get_ident()

    def either(*arguments: Any, **options: Any) -> Any:
        return (ours if threading.get_ident() == thread else usual)(*arguments, **options)

    return either


def patched(owner: Any, name: str, replace: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    """Return a context in which this thread calls `replace(usual)` in place of a usual function."""
    usual = getattr(owner, name)
    ours = in_this_thread(replace(usual), usual)
    static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    return patch.object(owner, name, staticmethod(ours) if static else ours)


def wrapper_options(small: bool) -> dict[str, Any]:
    """Return the settings for a graph whose wrapper is C++ too."""
    return {
        "cpp_wrapper": True,
        "cpp_wrapper_build_separate": True,  # So that the wrapper and the kernels get a core each.
        "cpp_cache_precompile_headers": False,  # That takes twice as long as to read them once.
        "aot_inductor.enable_line_tables": False,
        # A large wrapper is slow to optimise, and takes next to nothing of its step.
        "aot_inductor.compile_wrapper_opt_level": "O3" if small else "O1",
    }


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """Spare a compile the garbage collector's full passes, which take a tenth of its time."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, 50_000), *(100 * each for each in older))  # 0 is never.
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def release_memory() -> None:
    """Hand back what a compile has left behind, so that the step's buffers do not add to it."""
    gc.collect()
    trim_heap()


@contextmanager
def shortcuts() -> Iterator[None]:
    """Have Inductor probe the compiler lightly, repeat less work, and build on two cores."""
    from torch._inductor import codecache, compile_fx, cpu_vec_isa, pattern_matcher
    from torch._inductor.codegen import cpp
    from torch._inductor.codegen.common import KernelTemplate
    from torch._inductor.dtype_propagation import DtypePropagationOpsHandler

    replacements: list[tuple[Any, str, Callable[[Any], Any]]] = [
        (cpu_vec_isa.VecISA, "check_build", lambda usual: partial(_can_build, usual)),
        (KernelTemplate, "_template_from_string", cache),
        (DtypePropagationOpsHandler, "__init__", cache),  # A singleton, set up for every node.
        (cpp, "stride_at_vec_range", lambda usual: partial(_stride, usual)),
        (cpp.CppKernel, "need_use_acc_helper", lambda usual: partial(_unguarded, usual)),
        (codecache, "_worker_compile_cpp", lambda usual: partial(_build_together, usual)),
        (pattern_matcher.PatternMatcherPass, "apply", lambda usual: partial(_match, usual)),
        # Two aids to debugging: a copy of the whole graph, and a hash of each of its inputs.
        (compile_fx, "wrap_compiler_debug", lambda _: lambda compile, compiler_name: compile),
        (codecache.FxGraphCachePickler, "debug_lines", lambda _: lambda *_: []),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patched(*replacement))
        yield


def _unguarded(usual: Callable[..., bool], *arguments: Any, **named: Any) -> bool:
    """Choose how to sum by the usual size, and keep that choice for any other.

    A longer batch would compile again for the same usual size, and fail the new guard at once.
    """
    from torch._inductor.virtualized import V

    with V.graph.sizevars.shape_env.suppress_guards():
        return usual(*arguments, **named)


def _match(usual: Callable[..., int], patterns: Any, module: Any) -> int:
    """Leave out the patterns of attention, which take a softmax along any axis for theirs."""
    patterns = copy.copy(patterns)
    patterns.patterns = {
        key: [each for each in entries if "_sfdp_" not in str(getattr(each, "pattern_name", 0))]
        for key, entries in patterns.patterns.items()
    }
    return usual(patterns, module)


def _can_build(usual: Callable[..., bool], instructions: Any, code: str) -> bool:
    """Return whether kernels can use a set of vector instructions.

    Inductor builds and loads six programs to learn that, chiefly in case torch's library lacks the
    vector functions that they call. Where torch itself runs on such vectors it has them, and only
    the compiler is left to ask.
    """
    from torch._inductor.cpp_builder import get_cpp_compiler

    in_use = _VECTOR_BITS.get(torch.backends.cpu.get_cpu_capability(), 0)
    if instructions.bit_width() > in_use:
        return usual(instructions, code)
    command = shlex.split(f"{get_cpp_compiler()} {instructions.build_arch_flags()} -E -x c++ -")
    return subprocess.run(command, input=b"", capture_output=True).returncode == 0


def _stride(usual: Callable[..., Any], index: Any, variable: Any, *rest: Any, **named: Any) -> Any:
    """Find a loop's stride from the terms that hold its variable, sparing SymPy the others."""
    from sympy import Add

    terms = [term for term in Add.make_args(index) if term.has(variable)]
    return usual(Add(*terms), variable, *rest, **named)


def _build_together(usual: Callable[..., None], lock: str, builders: Sequence[Any]) -> None:
    """Build a library's object files at the same time, and then link them."""
    *parts, library = builders
    if parts and not Path(library.get_target_file_path()).exists():
        with ThreadPoolExecutor(torch._inductor.config.compile_threads or 1) as pool:
            jobs = [pool.submit(usual, f"{p.get_target_file_path()}.lock", [p]) for p in parts]
        for job in jobs:
            job.result()
    usual(lock, builders)
