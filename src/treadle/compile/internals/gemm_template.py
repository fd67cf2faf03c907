"""Inductor's C++ template for matmuls, around oneDNN's microkernel.

That microkernel is generated when it is first called, so it adds almost nothing to a compile, and
takes any size. It reads both sides by rows, where they lie.
"""

from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor import ir, lowering  # The template cannot be imported before `lowering`.
from torch._inductor.codegen import cpp_gemm_template
from torch._inductor.codegen.cpp_bmm_template import CppBmmTemplate
from torch._inductor.codegen.cpp_micro_gemm import CppMicroBrgemm
from torch._inductor.codegen.cpp_template_kernel import CppTemplateKernel
from torch._inductor.codegen.cpp_utils import GemmBlocking
from torch._inductor.utils import Placeholder, parallel_num_threads
from torch._inductor.virtualized import V

# The tile that one call of the microkernel takes. Its right side stays in the L1 cache.
ROWS, COLUMNS, INNER = 96, 64, 128
# Multiplications that repay waking one more thread.
PER_THREAD = 2**16
# Elements of a right side that is too large for every thread to read all of it.
SHARED = 2**16


@torch.library.custom_op("treadle::product", mutates_args=())
def _product(left: Tensor, right: Tensor) -> Tensor:
    return left @ right


_product.register_fake(lambda left, right: left.new_empty((*left.shape[:-1], right.shape[-1])))
# Of two float32 matrices, or two batches of them. The size of a right matrix must be fixed.
PRODUCT = torch.ops.treadle.product.default
lowering.add_needs_realized_inputs(PRODUCT)  # So that a bias's gradient reads the stored operand.


class _Microkernel(CppMicroBrgemm):
    def use_local_vnni_blocking(self, should_block_weight: bool) -> None:
        """Do nothing: only 16-bit types are packed."""

    def codegen_call(self, kernel: Any, A: Any, B: Any, C: Any, *rest: Any, **named: Any) -> str:
        """Keep the last tile within the matrix, which the template takes to be padded."""
        tile = kernel.slice_nd(C, [(), ("0", "n_size")])
        return super().codegen_call(kernel, A, B, tile, *rest, **named)


class _Flat(cpp_gemm_template.CppGemmTemplate):
    def get_options(self, kernel: Any, *arguments: Any, **named: Any) -> dict[str, Any]:
        self.padded_n = self.n
        name = f"{kernel.kernel_name}_micro_gemm"
        dtype = torch.float32
        ours = _Microkernel(name, dtype, dtype, dtype, dtype, self.register_blocking)
        with patch.object(cpp_gemm_template, "create_micro_gemm", return_value=ours):
            options = super().get_options(kernel, *arguments, **named)
        # Where the rows vary, tiles are cut to fit these, and each height is generated once.
        return options | {"L1_cache_size": 2**30, "L2_cache_size": 8 * ROWS * self.k}

    def maybe_k_slicing(self) -> bool:
        return False

    def _thread_blocking(self, num_threads: int) -> GemmBlocking:
        """Leave each thread the rows that it has in Inductor's loops, unless they are few."""
        blocks = -(-self.n // self.register_blocking.block_n)
        wide = self.n > self.m and (self.k * self.n > SHARED or self.m < 4 * num_threads)
        divisors = (each for each in range(num_threads, 0, -1) if num_threads % each == 0)
        across = next(each for each in divisors if each <= blocks) if wide else 1
        return GemmBlocking(-(-self.m * across // num_threads), -(-blocks // across), self.k)

    def _cache_blocking(self, num_threads: int) -> GemmBlocking:
        rows = self.thread_blocking(num_threads).block_m
        # Rows a multiple of 4 kB apart compete for one set of the cache.
        inner = INNER // 2 if self.n % 1024 == 0 else INNER
        return GemmBlocking(_even_part(rows, 4 * ROWS), 1, _even_part(self.k, inner))


class _Batched(_Flat, CppBmmTemplate):
    pass


def _even_part(size: int, most: int) -> int:
    return -(-size // -(-size // most))


@lowering.register_lowering(PRODUCT, type_promotion_kind=None)
def _lower(left: Any, right: Any) -> Any:
    inputs = [_by_rows(left), _by_rows(right)]
    *batch, rows, _ = left.get_size()
    columns = right.get_size()[-1]
    layout = ir.FixedLayout(left.get_device(), torch.float32, [*batch, rows, columns])
    work = left.get_numel() * columns
    # With dynamic rows the template may take several tiles at once, but reads only the first.
    blocking = GemmBlocking(1, min(columns, COLUMNS) if rows.is_number else columns, 1)
    kind = _Batched if batch else _Flat

    def prepare(node: Any, **options: Any) -> Any:
        threads = parallel_num_threads()  # A loop's body may get fewer than the graph.
        threads = 1 if work.is_number and work < PER_THREAD * threads else threads
        template = kind(inputs, layout, threads, blocking, should_block_weights=False)
        kernel = CppTemplateKernel(str(Placeholder.KERNEL_NAME), threads)
        return kernel, partial(kernel.render, template, template_buffer_node=node, **options)

    return ir.TensorBox.create(ir.CppTemplateBuffer(layout, inputs, prepare, None, None))  # type: ignore[arg-type]


def _by_rows(matrix: Any) -> Any:
    """Copy a matrix unless its rows are dense and apart, as those of a slice are."""
    if ir.is_storage_and_layout(matrix) and isinstance(matrix.get_layout(), ir.FixedLayout):
        *_, apart, step = matrix.get_stride()
        if step == 1 and V.graph.sizevars.statically_known_geq(apart, matrix.get_size()[-1]):
            return ir.ExternKernel.realize_input(matrix)
    return ir.ExternKernel.realize_input(ir.ExternKernel.require_contiguous(matrix))
