"""Which recipe a graph gets, and that its patches reach no other compile."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from compiling import compiled
from tiered import WHOLE, assert_compiled_means_the_same
from torch import nn
from torch._inductor import codecache, cpp_builder
from torch._inductor.codegen import cpp

from treadle.compile.internals import compile_time, compiler
from treadle.compile.kernels import matmul


def model():
    return nn.Linear(4, 3).double()


@pytest.mark.slow
def test_the_tier_survives_a_patch_that_fails_at_the_last_stage(monkeypatch):
    calls = []

    def fail(*arguments):
        calls.append(arguments)
        raise AttributeError

    monkeypatch.setattr(compile_time, "_build_together", fail)
    with torch.compiler.config.patch(cache_key_tag="fails"):
        assert_compiled_means_the_same(model(), WHOLE)
    assert calls or not compile_time.may_patch()


@pytest.mark.parametrize(
    ("version", "platform", "patched"),
    [
        ("2.13.0+cpu", "linux", True),
        ("2.99.0", "linux", False),
        ("2.13.0.dev20260101+cpu", "linux", False),
        ("2.13.0a0+git1234", "linux", False),
        ("2.13.0", "darwin", False),
        ("2.13.0", "win32", False),
    ],
)
def test_patches_need_a_tested_release_on_linux(monkeypatch, version, platform, patched):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(sys, "platform", platform)
    assert compile_time.may_patch() is patched


def test_an_untested_torch_compiles_unpatched(quick_compiler, monkeypatch):
    seen, inductor, usual = [], compiler.inductor, codecache._worker_compile_cpp

    def watched(graph, inputs, options, *rest):
        seen.append((codecache._worker_compile_cpp, options.get("cpp_wrapper")))
        return inductor(graph, inputs, options, *rest)

    monkeypatch.setattr(compiler, "inductor", watched)
    monkeypatch.setattr(compile_time, "TESTED_TORCH", ())
    assert_compiled_means_the_same(model(), WHOLE)
    assert seen == [(usual, None)]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere there is one OpenMP runtime")
@pytest.mark.parametrize(("clang", "threads"), [(False, 2), (True, 1)])
def test_clangs_kernels_start_no_threads(monkeypatch, clang, threads):
    seen = []
    monkeypatch.setattr(cpp_builder, "is_clang", lambda: clang)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(compiler, "inductor", lambda graph, *rest: seen.append(rest[1]) or graph)
    compiled(torch.sum, whole=False)(torch.ones(4))
    assert seen[0]["cpp.threads"] == threads


def test_a_patch_serves_one_thread_and_ends_with_its_block(monkeypatch):
    monkeypatch.setattr(cpp, "stride_at_vec_range", lambda: "usual")
    monkeypatch.setattr(compile_time, "_stride", lambda usual: "ours")
    with compile_time.shortcuts(), ThreadPoolExecutor(1) as pool:
        assert cpp.stride_at_vec_range() == "ours"
        assert pool.submit(cpp.stride_at_vec_range).result() == "usual"
    assert cpp.stride_at_vec_range() == "usual"


def test_a_changing_float_is_not_frozen_by_the_cache():
    state = nn.Module()
    state.scale = 1.0

    def anneal(inputs):
        state.scale *= 0.5
        return inputs @ inputs

    program, inputs = compiled(anneal, whole=False), torch.ones(8, 8)
    for count in range(1, 6):
        program(inputs)
        assert state.scale == 0.5**count


WITHHELD = """
import torch
from compiling import compiled

torch.set_num_threads(2)
left, right = torch.rand(256, 256), torch.rand(256, 256)
found = compiled(torch.mm, whole=False)(left, right)
torch.testing.assert_close(found, (left.double() @ right.double()).float())
"""


def test_nothing_is_sent_to_onednn_when_openmp_may_start_fewer_threads(monkeypatch):
    monkeypatch.setenv("OMP_THREAD_LIMIT", "1")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert not matmul.blas_is_slow()


@pytest.mark.slow
def test_a_product_is_whole_when_openmp_starts_fewer_threads():
    environment = os.environ | {"OMP_THREAD_LIMIT": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", WITHHELD], env=environment, check=True, timeout=300)
