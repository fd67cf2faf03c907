import gc
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import sympy
import torch
import torch._inductor.config
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._inductor import codecache, cpu_vec_isa
from torch._inductor.codegen import cpp
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

import treadle as td
from treadle.compile.backends import cpu
from treadle.compile.internals import compile_time


@pytest.mark.slow
def test_a_second_trainer_takes_the_same_code_from_the_cache(monkeypatch):
    def weights():
        torch.manual_seed(0)
        trainer = td.Trainer(nn.Linear(4, 1), F.mse_loss, compile=True, device="cpu")
        trainer.fit((torch.randn(8, 4), torch.randn(8, 1)), epochs=3, progress=False)
        assert trainer.explain().startswith("whole step")
        return trainer.model.state_dict()

    def in_force():
        return gc.get_threshold(), cpu_vec_isa.VecISA.check_build, codecache._worker_compile_cpp

    before = in_force()
    first = weights()
    generated = []
    monkeypatch.setattr(cpu, "_run_passes", lambda graph, **_: generated.append(graph))
    torch.testing.assert_close(weights(), first, rtol=0, atol=0)
    assert not generated
    assert in_force() == before


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86 vectors"
)
@pytest.mark.parametrize(("flags", "expected"), [("-mavx2", True), ("-mno-such-vectors", False)])
def test_vector_instructions_need_a_compiler_that_knows_them(monkeypatch, flags, expected):
    instructions = cpu_vec_isa.VecAVX2()
    monkeypatch.setattr(instructions, "build_arch_flags", lambda: flags)
    with compile_time.shortcuts():
        assert instructions.check_build(instructions._avx_code) is expected


def builder(path, work):
    def build():
        work()
        Path(path).touch()

    return SimpleNamespace(get_target_file_path=lambda: str(path), build=build)


def build(folder, wrapper, kernels, link):
    names = ("wrapper.o", "kernels.o", "all.so")
    builders = list(map(builder, (folder / name for name in names), (wrapper, kernels, link)))
    with compile_time.shortcuts(), torch._inductor.config.patch(compile_threads=2):
        codecache._worker_compile_cpp(str(folder / "lock"), builders)


def test_object_files_are_built_together_and_once(tmp_path):
    meet, linked = threading.Barrier(2, timeout=30).wait, []
    build(tmp_path, meet, meet, lambda: linked.extend(sorted(tmp_path.glob("*.o"))))
    assert [file.name for file in linked] == ["kernels.o", "wrapper.o"]
    build(tmp_path, pytest.fail, pytest.fail, pytest.fail)


def test_a_failed_object_file_is_reported_and_not_linked(tmp_path):
    with pytest.raises(ZeroDivisionError):
        build(tmp_path, lambda: None, lambda: 1 / 0, pytest.fail)
    assert not (tmp_path / "all.so").exists()


@pytest.mark.parametrize("young", [0, 700, 10**6])
def test_the_collector_never_runs_more_often_and_is_put_back(young):
    before = gc.get_threshold()
    gc.set_threshold(young)
    try:
        with compile_time.seldom_collecting():
            during = gc.get_threshold()[0]
        assert during >= young if young else during == 0
        assert gc.get_threshold() == (young, *before[1:])
    finally:
        gc.set_threshold(*before)


@given(st.lists(st.integers(0, 40), min_size=4, max_size=4), st.sampled_from([2, 16, 24]))
@settings(max_examples=15)
def test_strides_are_those_that_inductor_finds(factors, period):
    x, y = sympy.symbols("x y", integer=True, nonnegative=True)
    terms = (x, y, FloorDiv(x, period), ModularIndexing(y, 1, period))
    index = sum(factor * term for factor, term in zip(factors, terms, strict=True)) + 7
    with compile_time.shortcuts():
        found = [cpp.stride_at_vec_range(index, variable, 16) for variable in (x, y)]
    for variable, stride in zip((x, y), found, strict=True):
        assert sympy.expand(stride - cpp.stride_at_vec_range(index, variable, 16)) == 0
