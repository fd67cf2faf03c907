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


def pytest_collection_modifyitems(items):
    """Put the files that need ranks first, so that only one xdist worker has to start any."""
    files = {item.path for item in items if "on_ranks" in item.fixturenames}
    items.sort(key=lambda item: item.path not in files)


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


@pytest.fixture(params=["traced", pytest.param("built", marks=pytest.mark.slow)])
def either_compiler(request):
    """Run a test with `quick_compiler`, and again with Inductor among the slow tests."""
    if request.param == "traced":
        request.getfixturevalue("quick_compiler")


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
