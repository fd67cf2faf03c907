import gc
import os

import hypothesis
import pytest
import torch
from tiered import without_building

from treadle.compile.internals import compiler

hypothesis.settings.register_profile(
    "treadle", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("treadle")

# The suite runs in as many processes as there are cores.
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="let the tests see a GPU, for tests/gpu")


def pytest_configure(config):
    if not config.getoption("gpu"):  # The references of the other tests are worked out on a CPU.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Keep the libraries that other files have imported out of each `gc.collect()`.

    They are millions of objects, and every real compile ends with a collection.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def quick_compiler(monkeypatch):
    """Trace and functionalise as ever, but run the graph without generating C++.

    What a compiled step means is settled in tracing, which is ten times quicker than building.
    """
    monkeypatch.setattr(compiler, "inductor", without_building)


@pytest.fixture
def compiles(monkeypatch):
    """A list that gains an item for each graph compiled. Ask for it after `quick_compiler`."""
    graphs = []
    backend = compiler.inductor

    def counting(graph, *arguments):
        graphs.append(graph)
        return backend(graph, *arguments)

    monkeypatch.setattr(compiler, "inductor", counting)
    return graphs
