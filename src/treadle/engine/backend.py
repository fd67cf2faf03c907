"""Hand the graphs that Dynamo traces to Inductor, with our rewrites and settings."""

from collections.abc import Callable
from typing import Any

import torch

from treadle.engine import cuda_graphs
from treadle.engine.kernels import recipes
from treadle.internals import compiler
from treadle.nested import leaves

# A counter or a changing number needs a second compile, after which it is an input of the graph.
MOST_MISSES = 3


class CannotCompile(Exception):
    """A stage could not be compiled. None of it has run."""


class KeepsChanging(CannotCompile):
    """Each call would need a compile of its own, in any tier."""


def device_obstacle(device: torch.device) -> str | None:
    """Say why nothing can be compiled for this device, if so."""
    if device.type not in ("cpu", "cuda", "xpu"):
        return f"treadle does not compile for {device.type} devices"
    if device.type == "cpu" and not compiler.has_cpp_compiler():
        return "no C++ compiler was found; install g++, or name one in CXX"
    return None


class Backend:
    """Hands graphs to Inductor, and notes the latest call of one that has no side effects."""

    def __init__(self, on_cpu: bool, whole: bool, pure: bool) -> None:
        self._pure = pure
        self._on_cpu, self._whole = on_cpu, whole
        self.started = False
        self.may_collect = True
        self.arguments: tuple[Any, ...] = ()  # Those of the stage that is being called.
        self.misses = 0  # Calls in a row that needed a compile.
        self.latest: tuple[Callable[..., Any], tuple[Any, ...], Any] | None = None

    def __call__(self, graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        self.misses += 1
        if self.misses > MOST_MISSES:
            raise KeepsChanging
        if not self.may_collect and compiler.traced_code_collects():
            raise CannotCompile("it changes a list or a dict")
        pure = self._pure or compiler.traced_code_is_pure()
        recordable = self._whole and examples and cuda_graphs.is_recordable(graph.graph, examples)
        compiled = recipes.compile_graph(graph, examples, self._on_cpu, self._whole)
        if recordable:
            given = set(map(id, leaves(self.arguments)))
            moving = [place for place, each in enumerate(examples) if id(each) in given]
            compiled = cuda_graphs.Recording(compiled, moving)

        def run(*inputs: Any) -> Any:
            self.started = True
            outputs = compiled(*inputs)
            self.latest = (compiled, inputs, outputs) if pure else None
            return outputs

        return run
