"""Choose a kernel for each matrix multiplication of a graph, where the BLAS is slow.

On AMD's processors, torch's BLAS leaves AVX-512 unused, and so reaches less than half of what the
core can do. oneDNN does use it. Its matmul takes 10 µs to start, and first copies the right side
into blocks, which only the largest products repay. The others call its microkernel from Inductor's
template. The choice goes by sizes alone, never by a timing.
"""

import math
import operator
import os
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from treadle.compile.internals import compiler
from treadle.compile.kernels.fx_helpers import add_call, keeps_layout, size_of, surely

aten = torch.ops.aten

# Multiplications in a product from which oneDNN repays its start.
LARGE = 2**21
# Those from which it also repays generating a kernel, which it does for each new shape.
HUGE = 2**27
# A right side of so many elements is worth copying into blocks, if so many rows pass through it.
BLOCKED, BLOCKED_ROWS = 2**18, 256
# A size that varies is padded to a multiple of this, so that oneDNN meets few shapes.
BUCKET = 64
# The rows in a part of a long sum whose length varies, and the largest result that is worth it.
PART, PARTIAL = 128, 2**14
# What a size that depends on the data is taken to be.
DATA_DEPENDENT = 256
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)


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
    """Send float32 matmuls to the template where it fits, and other large ones to oneDNN."""
    nodes: list[Any] = [node for node in graph.nodes if _is_product(node)]
    readers = Counter(_view(side) for node in nodes for side in node.args[-2:])
    sharing = {node: [readers[_view(side)] for side in node.args[-2:]] for node in nodes}
    by_rows = partial(_by_rows, graph, {})
    for node in nodes:
        *bias, left, right = node.args
        first, second = left.meta["val"], right.meta["val"]
        if templates and not bias and _is_long_sum(first, second):
            with graph.inserting_before(node):
                node.replace_all_uses_with(_sum_in_parts(by_rows, left, right))
            graph.erase_node(node)
            continue
        if turn := _better_transposed(first, second, *sharing[node]):
            first, second = second.mT, first.mT
        templated = templates and _fits_template(first, second)
        if not (templated or _fits_onednn(first, second)):
            continue
        with graph.inserting_before(node):
            if turn:
                left, right = _transposed(right), _transposed(left)
            rows = None if surely(first.shape[-2] > 0) else size_of(graph, left, 0)
            left = left if rows is None else _padded(left, 0)  # Neither kernel takes no rows.
            inner = first.shape[-1]  # Padding also fixes a layout that depends on the data.
            if _is_count(inner) or not (surely(inner == 0) or compiler.usual_size(inner)):
                left, right = _padded(left, 1), _padded(right, 0)
            if templated:
                result = _use_template(by_rows, left, right)
            else:
                fused = bias and not turn and _is_row(bias[0].meta["val"], second.shape[1])
                result = _use_onednn(by_rows, left, right, bias.pop() if fused else None)
            if rows is not None:
                width = second.shape[1]
                result = add_call(graph, aten.as_strided.default, result, [rows, width], [width, 1])
            result = by_rows(_transposed(result), dense=True) if turn else result
            result = add_call(graph, aten.add.Tensor, result, *bias) if bias else result
        node.replace_all_uses_with(result)
        graph.erase_node(node)


def _is_product(node: fx.Node) -> bool:
    if node.target not in _PRODUCTS or node.kwargs:
        return False
    result: Tensor = node.meta["val"]
    return result.dtype == torch.float32 and result.is_cpu and result.is_contiguous()


def _use_template(by_rows: Callable[..., fx.Node], left: fx.Node, right: fx.Node) -> fx.Node:
    from treadle.compile.internals.gemm_template import PRODUCT

    def split(matrix: fx.Node) -> fx.Node:
        return call(aten.reshape.default, matrix, [parts, -1, matrix.meta["val"].shape[1]])

    call = partial(add_call, left.graph)
    if parts := _parts(left.meta["val"], right.meta["val"]):
        left, right = _transposed(split(_transposed(left))), split(right)
    result = call(PRODUCT, by_rows(left), by_rows(right))
    return call(aten.sum.dim_IntList, result, [0]) if parts else result


def _is_long_sum(left: Tensor, right: Tensor) -> bool:
    """Return whether this is the gradient of a small weight, over many rows whose number varies."""
    sizes = rows, columns = left.shape[-2], right.shape[-1]
    if left.ndim == 3 or not all(isinstance(size, int) and size > 1 for size in sizes):
        return False
    varies = not isinstance(inner := left.shape[1], int) and _usual(inner) >= 8 * PART
    return varies and rows * columns <= PARTIAL and _has_rows(left.mT) and _has_rows(right)


def _sum_in_parts(by_rows: Callable[..., fx.Node], left: fx.Node, right: fx.Node) -> fx.Node:
    """Give the template parts of a fixed length. Each thread reads the rows that it has written."""
    from treadle.compile.internals.gemm_template import PRODUCT

    def split(matrix: fx.Node) -> fx.Node:
        width = matrix.meta["val"].shape[1]
        zeros = call(aten.full.default, [missing, width], 0, dtype=torch.float32, device="cpu")
        whole = call(aten.cat.default, [matrix, zeros])
        return call(aten.as_strided.default, whole, [parts, PART, width], [PART * width, width, 1])

    call, rows = partial(add_call, left.graph), size_of(left.graph, right, 0)
    parts = call(operator.add, call(operator.floordiv, rows, PART), 2)  # One would have a guard.
    missing = call(operator.sub, 2 * PART, call(operator.mod, rows, PART))
    sides = [split(_transposed(left)), split(right)]
    if turn := left.meta["val"].shape[0] > right.meta["val"].shape[1]:
        sides.reverse()
    products = call(PRODUCT, by_rows(_transposed(sides[0])), sides[1])
    total = call(aten.sum.dim_IntList, products, [0])
    return by_rows(_transposed(total), dense=True) if turn else total


def _use_onednn(
    by_rows: Callable[..., fx.Node], left: fx.Node, right: fx.Node, bias: fx.Node | None
) -> fx.Node:
    weight = _transposed(right)
    if not right.meta["val"].is_contiguous():  # It takes columns too, but no rows that overlap.
        weight = by_rows(weight, dense=True)
    left = by_rows(left, dense=True)
    result = add_call(left.graph, compiler.onednn_linear(), left, weight, bias, "none", [], "")
    compiler.keep_eager(result)  # Inductor's own lowering would copy a transposed weight.
    return result


def _fits_template(left: Tensor, right: Tensor) -> bool:
    rows, (inner, columns) = left.shape[-2], right.shape[-2:]
    if not (isinstance(inner, int) and isinstance(columns, int)):
        return False
    if min(_usual(rows), inner, columns) < 2:  # It waits for memory in any kernel.
        return False
    if not surely(left.numel() > 0) and (left.ndim == 3 or _usual(rows, inner, columns) < LARGE):
        return False
    few_rows = isinstance(rows, int) and rows < BLOCKED_ROWS
    return left.ndim == 3 or few_rows or inner * columns < BLOCKED


def _parts(left: Tensor, right: Tensor) -> int:
    """Return into how many parts to split a weight gradient's long sum, or 0.

    Each thread then reads only the rows that it has written in Inductor's loops.
    """
    threads, rows, (inner, columns) = torch.get_num_threads(), left.shape[-2], right.shape[-2:]
    if left.ndim == 3 or not isinstance(rows, int) or _has_rows(left) or threads == 1:
        return 0
    return (
        threads
        if inner % threads == 0 and inner >= 2 * threads * max(min(rows, columns), 64)
        else 0
    )


def _fits_onednn(left: Tensor, right: Tensor) -> bool:
    sizes = rows, inner, columns = (*left.shape[-2:], right.shape[-1])
    if left.ndim == 3 or min(map(_usual, sizes)) < 8 or not surely(columns > 0):
        return False
    if not (surely(rows > 0) or isinstance(columns, int)):
        return False
    if _is_count(rows) or _is_count(columns):
        return _usual(*sizes) >= HUGE
    return _usual(*sizes) >= LARGE and (not _is_count(inner) or _usual(inner) >= 2 * BUCKET)


def _is_count(size: Any) -> bool:
    """A product of sizes, as of samples and their length, takes few values. A count takes any."""
    return not isinstance(size, int) and (size.node.expr.is_Symbol or not surely(size > 0))


def _usual(*sizes: Any) -> int:
    """Return the product of some sizes that the code is tuned for."""
    return math.prod(
        0 if surely(size == 0) else compiler.usual_size(size) or DATA_DEPENDENT for size in sizes
    )


def _padded(matrix: fx.Node, dim: int) -> fx.Node:
    """Add zeros, up to a multiple of `BUCKET`: at least two, since a size of one has a guard."""
    call, value = partial(add_call, matrix.graph), matrix.meta["val"]
    sizes = [size_of(matrix.graph, matrix, each) for each in (0, 1)]
    beyond = call(operator.mod, call(operator.add, sizes[dim], 1), BUCKET)
    sizes[dim] = call(operator.sub, BUCKET + 1, beyond)
    zeros = call(aten.full.default, sizes, 0, dtype=value.dtype, device=value.device)
    return call(aten.cat.default, [matrix, zeros], dim)


def _is_row(bias: Tensor, columns: int) -> bool:
    return bias.ndim == 1 and surely(bias.shape[0] == columns) and bias.is_contiguous()


def _has_rows(matrix: Tensor) -> bool:
    return surely(matrix.stride(-1) == 1) and surely(matrix.stride(-2) >= matrix.shape[-1])


def _better_transposed(left: Tensor, right: Tensor, *readers: int) -> bool:
    """Return whether `(right.T @ left.T).T` has fewer numbers to transpose in memory.

    `readers` says how many products share a copy of each side.
    """

    def moved(*sides: Tensor) -> float:
        pairs = zip(sides, readers, strict=True)
        return sum(_usual(*x.shape) / n for x, n in pairs if not _has_rows(x))

    if isinstance(right.shape[-1], int) and not isinstance(left.shape[-2], int):
        return False  # Only the rows of a template may vary.
    result = _usual(*left.shape[:-1], right.shape[-1])
    return moved(left.mT, right.mT) + result < moved(left, right)


def _transposed(matrix: fx.Node) -> fx.Node:
    order = [0, 2, 1] if matrix.meta["val"].ndim == 3 else [1, 0]
    return add_call(matrix.graph, aten.permute.default, matrix, order)


def _view(matrix: fx.Node) -> Hashable:
    """Return what is the same for each node that transposes one tensor in one way."""
    source, value = matrix, matrix.meta["val"]
    while source.target is aten.permute.default:
        source = source.all_input_nodes[0]
    return source, str((value.shape, value.stride()))


def _by_rows(
    graph: fx.Graph, copies: dict[Hashable, fx.Node], matrix: fx.Node, dense: bool = False
) -> fx.Node:
    """Have Inductor transpose a matrix in memory, once for all the products that read it."""
    value = matrix.meta["val"]
    if value.is_contiguous() or (_has_rows(value) and not dense):
        return matrix
    if (key := _view(matrix)) not in copies:
        copy = add_call(graph, aten.clone.default, matrix, memory_format=torch.contiguous_format)
        if not keeps_layout(copy.meta["val"]):  # Each kernel then makes a copy if it needs one.
            return copy
        sizes = [size_of(graph, matrix, dim) for dim in range(value.ndim)]
        strides = [_stride_of(graph, copy, dim) for dim in range(value.ndim)]
        copies[key] = add_call(graph, aten.as_strided.default, copy, sizes, strides)
    return copies[key]


def _stride_of(graph: fx.Graph, tensor: fx.Node, dim: int) -> int | fx.Node:
    value = tensor.meta["val"]
    if isinstance(value.stride(dim), int):
        return value.stride(dim)
    later = [size_of(graph, tensor, each) for each in range(dim + 1, value.ndim)]
    return later[0] if len(later) == 1 else add_call(graph, operator.mul, *later)
