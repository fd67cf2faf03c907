"""Have a small graph keep its buffers on the stack, since making tensors outlasts its kernels.

Inductor's wrapper for that gives up at the first library call, and returns results in memory that
the next call overwrites. This one leaves on the heap whatever is seen outside Inductor's kernels.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch._inductor import ir
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.codegen.cpp_wrapper_cpu_array_ref import CppWrapperCpuArrayRef
from torch._inductor.virtualized import V

from treadle.compile.internals.compile_time import patched

# The patches apply on Linux alone, where a thread has at least 2 MB of stack by default.
MOST_BYTES = 2**19


def buffers_on_stack() -> AbstractContextManager[Any]:
    """Return a context in which `StackWrapper` is used for the graphs that it is safe for."""
    return patched(CppWrapperCpu, "create", lambda usual: partial(_create, usual))


def _create(usual: Any, is_subgraph: bool, *arguments: Any, **options: Any) -> Any:
    """Accept only library calls that fill a buffer and keep none, such as matrix products."""
    if not is_subgraph and all(isinstance(call, ir.ExternKernelOut) for call in _library_calls()):
        return StackWrapper()
    return usual(is_subgraph, *arguments, **options)


class StackWrapper(CppWrapperCpuArrayRef):
    """Writes the code that calls a graph's kernels."""

    def __init__(self) -> None:
        super().__init__()
        self._room = MOST_BYTES
        self._exposed = _exposed_names()
        exposed = [buffer for buffer in V.graph.buffers if buffer.get_name() in self._exposed]
        self._exposed_kinds = set(map(_kind, exposed))

    def can_stack_allocate_buffer(self, buffer: Any) -> bool:
        if buffer.get_name() in self._exposed or not self.can_prove_buffer_has_static_shape(buffer):
            return False
        size = buffer.get_numel() * buffer.get_dtype().itemsize
        dense = ir.is_contiguous_strides_for_shape(buffer.get_stride(), buffer.get_size())
        fits = dense and bool(0 < size <= self._room)
        self._room -= size if fits else 0
        return fits

    def can_reuse(self, old: Any, *new: Any) -> bool:
        """Keep memory on the stack from being handed on to an exposed buffer."""
        name = old.get_name()
        return super().can_reuse(old, *new) and (
            name in self._exposed or _kind(V.graph.get_buffer(name)) not in self._exposed_kinds
        )

    def is_safe_to_use_borrow_arrayref_tensor_as_tensor(self) -> bool:
        return True


def _kind(buffer: Any) -> tuple[Any, ...]:
    """Return what buffers have in common if one may take over the other's memory."""
    return buffer.get_dtype(), V.graph.get_allocation_storage_size(buffer)


def _library_calls() -> list[ir.ExternKernel]:
    return [each for each in V.graph.operations if isinstance(each, ir.ExternKernel)]


def _exposed_names() -> set[str]:
    """Name the results, the buffers of library calls, and all that share memory with them."""
    names = set(V.graph.get_output_names())
    for call in _library_calls():
        names |= {call.get_name(), *call.get_read_names()}
    groups = [
        {buffer.get_name(), *buffer.get_inputs_that_alias_output(), *buffer.get_mutation_names()}
        for buffer in V.graph.buffers
    ]
    while joined := [group for group in groups if group & names and group - names]:
        names.update(*joined)
    return names
