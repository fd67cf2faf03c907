"""The CPU backend: which decompositions, FX passes and settings Inductor gets there."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import fx

from treadle.compile.backends.inductor import Compiled, InductorBackend, cache_tag
from treadle.compile.internals import (
    compile_time,
    compiler,
    composites,
    decomposing,
    loops,
    mutation_order,
    partitioning,
    realizing,
    substitutes,
    threading_rules,
)
from treadle.compile.internals.direct_call import direct
from treadle.compile.kernels import (
    activations,
    attention,
    batch_norm,
    channels_last,
    choices,
    convolutions,
    dropout,
    fx_helpers,
    gelu,
    group_norm,
    grouped_matmul,
    index_checks,
    matmul,
    matmul_loops,
    matmul_sums,
    narrow_integers,
    packed_sequences,
    padding,
    pooling,
    recurrent,
    scalars,
    scan,
    sums,
    tanh,
    transformer_encoder,
    upsampling,
)
from treadle.internals import ordered_sums
from treadle.nested import leaves

aten = torch.ops.aten
Decompositions = dict[Any, Callable[..., Any]]

PLAIN: Decompositions = {
    aten.index_select.default: index_checks.index_select,
    aten.index_copy.default: index_checks.index_copy,
    aten.index_add.default: ordered_sums.index_add,
    **dropout.DECOMPOSITIONS,
}
THREADED: Decompositions = {
    aten.scatter_add.default: partial(sums.narrow_scatter, reduce="sum"),
    aten.index_put.default: sums.index_put,
    aten._unsafe_index_put.default: sums.index_put,
    aten._unsafe_masked_index_put_accumulate.default: sums.masked_index_put,
}
TUNED: Decompositions = {
    **activations.DECOMPOSITIONS,
    aten.sum.default: sums.sum_by_rows,
    aten.sum.dim_IntList: sums.sum_columns,
    aten.var_mean.correction: sums.column_moments,
    aten.scatter_reduce.two: sums.narrow_scatter,
    aten.embedding_dense_backward.default: sums.embedding_backward,
    aten.bmm.default: matmul_loops.thin_bmm,
    aten.mm.default: matmul_loops.tall_mm,
    aten.addmm.default: matmul_loops.with_bias(matmul_loops.tall_mm),
    aten.gelu.default: gelu.gelu,
    aten.gelu_backward.default: gelu.gelu_backward,
    aten.convolution.default: convolutions.convolution,
    aten.convolution_backward.default: convolutions.convolution_backward,
    aten._native_batch_norm_legit_functional.default: batch_norm.batch_norm,
    aten.native_batch_norm_backward.default: batch_norm.batch_norm_backward,
    aten.native_group_norm.default: group_norm.group_norm,
    aten.native_group_norm_backward.default: group_norm.group_norm_backward,
    aten.grid_sampler_2d.default: upsampling.grid_sample,
    aten.grid_sampler_2d_backward.default: upsampling.grid_sample_backward,
    **padding.DECOMPOSITIONS,
    **pooling.DECOMPOSITIONS,
    aten._transformer_encoder_layer_fwd.default: transformer_encoder.encoder_layer,
}
SMALL: Decompositions = {
    aten.mm.default: matmul_loops.thin_mm,
    aten.addmm.default: matmul_loops.with_bias(matmul_loops.thin_mm),
}
COMPOSITES: Decompositions = {
    attention.OPERATION: attention.attention,
    aten.instance_norm.default: group_norm.instance_norm,
    aten._pad_circular.default: padding.wrap,
    aten.value_selecting_reduction_backward.default: pooling.selection_backward,
    **upsampling.COMPOSITES,
}
# Inductor's defaults, on which the index checks and the order of sums rest.
_PLAIN_OPTIONS = {
    "cpp.dynamic_threads": False,
    "cpp.fallback_scatter_reduce_sum": True,
    "memory_planning": False,  # Its pools free memory that `weight.data = ...` still points to.
}
_TUNED_OPTIONS = {
    # The decompositions choose the layouts. It would put any 4-D tensor's second dimension last.
    "layout_optimization": False,
    # Welford's one-pass variance is slower on a CPU than two passes, and no more accurate.
    "cpp.use_two_step_variance_threshold": 2**62,
    # Without AVX-512, a part of a vector is loaded through a copy; plain code is quicker.
    "cpp.enable_loop_tail_vec": torch.backends.cpu.get_cpu_capability() == "AVX512",
}


class CPUBackend(InductorBackend):
    """Compiles to C++."""

    def obstacle(self) -> str | None:
        if compiler.has_cpp_compiler():
            return None
        return "no C++ compiler was found; install g++, or name one in CXX"

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with ExitStack() as stack:
            if loops.compiles():
                stack.enter_context(loops.allow_rnn())
                stack.enter_context(substitutes.traced_instead(packed_sequences.SUBSTITUTES))
                for operation, ours in recurrent.OVERRIDES.items():
                    stack.enter_context(composites.overridden(operation, ours))
            yield

    def matching_draws(self) -> AbstractContextManager[Any]:
        return dropout.hashed_masks()

    def build(
        self, graph: fx.GraphModule, examples: list[Any], whole: bool, tuned: bool
    ) -> Compiled:
        tuned = tuned and not matmul.threads_may_be_withheld()
        patch = tuned and compile_time.may_patch()
        small = tuned and whole and is_small(graph.graph)
        threads = 1 if small or compiler.mixes_openmp_runtimes() else torch.get_num_threads()
        options: dict[str, Any] = {**_PLAIN_OPTIONS, "cpp.threads": threads}
        options["pattern_matcher"] = patch and compile_time.FILTERS_PATTERNS
        serial = patch and 1 < threads <= sums.FEW_THREADS
        decompositions = PLAIN | (THREADED if threads > 1 and not serial else {})
        if tuned:
            options |= _TUNED_OPTIONS
            decompositions |= TUNED | (SMALL if small else {}) | grouped_matmul.decompositions()
        rewrite = partial(_run_passes, threaded=threads > 1, tuned=tuned, patch=patch)
        around = None
        with ExitStack() as patches:
            if patch:
                patches.enter_context(compile_time.shortcuts())
                patches.enter_context(mutation_order.reads_after_writes())
                patches.enter_context(loops.small_loops_on_one_thread())
                patches.enter_context(decomposing.layout_patches())
                patches.enter_context(realizing.ignoring_broadcasts())
                for operation, ours in COMPOSITES.items():
                    patches.enter_context(composites.replaced(operation, ours))
                options["epilogue_fusion"] = False  # Into a matmul's template.
                options |= compile_time.wrapper_options(small) if whole else {}
            if patch and not whole:
                patches.enter_context(partitioning.recomputing_masks(graph.graph))
            if patch and threads > 1:
                patches.enter_context(threading_rules.outer_loops_first())
            if serial:
                patches.enter_context(threading_rules.serial_sums())
                options["cpp.fallback_scatter_reduce_sum"] = False
            if patch and small:
                from treadle.compile.internals.stack_buffers import buffers_on_stack

                patches.enter_context(buffers_on_stack())
            elif patch:
                from treadle.compile.internals.repeats import compile_once

                around = compile_once
            tag = cache_tag(tuned, patch, serial, matmul.blas_is_slow())
            recipe = options, decompositions, rewrite, tag, around
            compiled = compiler.inductor(graph, examples, *recipe)
        if whole and not small:
            compile_time.release_memory()
        return direct(compiled) if patch and small else compiled


BACKEND = CPUBackend()


def is_small(graph: fx.Graph) -> bool:
    """Return whether waking a thread, or allocating a tensor, takes as long as these kernels."""
    values = leaves([node.meta.get("example_value") for node in graph.nodes])
    sizes = [each.numel() for each in values]
    return all(isinstance(size, int) and size <= compile_time.SMALL_ELEMENTS for size in sizes)


def _run_passes(graph: fx.Graph, threaded: bool, tuned: bool, patch: bool) -> None:
    fx_helpers.keep_offsets(graph)
    narrow_integers.keep_torchs_reductions(graph)
    if tuned:
        choices.drop_idle_choices(graph)
        scalars.share_scalars(graph)
        scalars.hoist_invariants(graph)
        scalars.hoist_slow_functions(graph)
        channels_last.stay_last(graph)
        channels_last.share_windows(graph)
        channels_last.share_copies(graph)
        channels_last.keep_operands(graph)
        pooling.keep_torchs_kernels(graph)
    index_checks.check_indices(graph, threaded)
    if tuned:
        matmul_sums.merge_products(graph)
        _choose_kernels(graph, patch)
    if patch:
        scan.make_loops(graph, partial(_choose_kernels, patch=True))


def _choose_kernels(graph: fx.Graph, patch: bool) -> None:
    if patch:
        tanh.replace_tanh(graph)
    if matmul.blas_is_slow():
        matmul.choose_kernels(graph, templates=patch)
