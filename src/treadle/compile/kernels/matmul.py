"""Choose a kernel for each matrix multiplication of a graph, where the BLAS is slow.

On AMD's processors, torch's BLAS leaves AVX-512 unused, and so reaches less than half of what the
core can do. oneDNN does use it, but takes 10 µs to start. Inductor's template has no such cost,
but adds half a second to the compile. The choice goes by sizes alone, never by a timing.
"""

import os
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from treadle.compile.internals import compiler
from treadle.compile.kernels.fx_helpers import add_call, size_of

aten = torch.ops.aten

# Multiplications in a product from which oneDNN repays its start.
LARGE = 2**21
# The template works on whole vectors.
LANES = 16
MOST_TEMPLATES = 12
# A product that is this long on one side, yet not large, waits for memory in any kernel.
LONG = 2**10


def blas_is_slow() -> bool:
    """Return whether MKL does not use this processor in full, and oneDNN can replace it.

    All that is particular to AMD's processors goes by this. `TREADLE_AMD_KERNELS=0` turns it off.
    """
    if os.environ.get("TREADLE_AMD_KERNELS") == "0":
        return False
    facts: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    amd = "AMD" in facts.get("cpu_name", "")
    return wide and libraries and amd and not threads_may_be_withheld()


def threads_may_be_withheld() -> bool:
    """Return whether OpenMP may start fewer threads than torch asks for.

    oneDNN divides a matmul beforehand, and the share of a missing thread is never written.
    """
    limit = os.environ.get("OMP_THREAD_LIMIT", "").strip()
    dynamic = os.environ.get("OMP_DYNAMIC", "").strip().lower() not in ("", "false", "0")
    return (dynamic and torch.get_num_threads() > 1) or (
        limit.isdigit() and int(limit) < torch.get_num_threads()
    )


def choose_kernels(graph: fx.Graph, templates: bool = True) -> None:
    """Send large float32 matmuls to oneDNN, and the largest of the rest to the C++ template."""
    small = {}
    for node in list(graph.nodes):
        if node.target not in (aten.mm.default, aten.addmm.default, aten.bmm.default):
            continue
        *bias, left, right = (argument.meta["val"] for argument in _operands(node))
        if node.kwargs or left.dtype != torch.float32 or not node.meta["val"].is_contiguous():
            continue
        sizes = (*left.shape, right.shape[-1])
        rows, inner, columns = usual = [compiler.usual_size(size) for size in sizes][-3:]
        work = rows * inner * columns
        if min(usual) < LANES:
            continue
        if left.ndim == 2 and work >= LARGE:
            if all(_is_row(each, columns) for each in bias):
                _use_onednn(graph, node)
        elif templates and (left.ndim == 3 or max(usual) < LONG) and _fits_template(sizes):
            small[node] = work * (len(left) if left.ndim == 3 else 1)
    for node in sorted(small, key=lambda node: -small[node])[:MOST_TEMPLATES]:
        *added, first, second = node.args
        node.target = compiler.templated_product()
        node.args = (first, second, next(iter(added), None))


def _fits_template(sizes: tuple[Any, ...]) -> bool:
    return all(isinstance(size, int) for size in sizes) and sizes[-1] % LANES == 0


def _operands(node: fx.Node) -> list[fx.Node]:
    return [argument for argument in node.args if isinstance(argument, fx.Node)]


def _is_row(bias: Tensor, columns: int) -> bool:
    return bias.shape == (columns,) and bias.is_contiguous()


def _use_onednn(graph: fx.Graph, node: fx.Node) -> None:
    *bias, left, right = _operands(node)
    call = partial(add_call, graph)

    def linear(rows: fx.Node, weight: fx.Node, bias: fx.Node | None = None) -> fx.Node:
        if not weight.meta["val"].T.is_contiguous():  # oneDNN refuses rows that overlap.
            weight = _by_rows(graph, weight)
        found = call(compiler.onednn_linear(), _by_rows(graph, rows), weight, bias, "none", [], "")
        compiler.keep_eager(found)  # Inductor's own lowering would copy a transposed weight.
        return found

    with graph.inserting_before(node):
        weight = call(aten.permute.default, right, [1, 0])
        if _better_transposed(left.meta["val"], right.meta["val"]):
            result = _by_rows(graph, call(aten.permute.default, linear(weight, left), [1, 0]))
            result = call(aten.add.Tensor, result, *bias) if bias else result
        else:
            result = linear(left, weight, *bias)
    node.replace_all_uses_with(result)
    graph.erase_node(node)


def _better_transposed(left: Tensor, right: Tensor) -> bool:
    """Return whether `(right.T @ left.T).T` has fewer numbers to transpose in memory.

    oneDNN wants both sides by rows. It transposes the right one itself, at about half our cost.
    """

    def moved(left: Tensor, right: Tensor) -> float:
        sides = ((left, 1), (right, 0.5))
        return sum(
            cost * compiler.usual_size(x.numel()) for x, cost in sides if not x.is_contiguous()
        )

    result = compiler.usual_size(left.shape[0] * right.shape[1])
    return moved(right.T, left.T) + result < moved(left, right)


def _by_rows(graph: fx.Graph, matrix: fx.Node) -> fx.Node:
    """Have Inductor transpose a matrix in memory: torch would do so on one thread, cell by cell."""
    if matrix.meta["val"].is_contiguous():
        return matrix
    copy = add_call(graph, aten.clone.default, matrix, memory_format=torch.contiguous_format)
    rows, columns = (size_of(graph, matrix, dim) for dim in (0, 1))
    return add_call(graph, aten.as_strided.default, copy, [rows, columns], [columns, 1])
