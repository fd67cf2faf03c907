"""Hand the graphs that Dynamo traces to Inductor, with our rewrites and settings."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx, optim

from treadle.compile.backends import cuda_graphs, recipes
from treadle.compile.graph import Graph
from treadle.compile.internals import compiler, reads
from treadle.engine.status import Status
from treadle.history import History
from treadle.nested import leaves

# A counter or a changing number needs a second compile, after which it is an input of the graph.
MOST_MISSES = 3
# What the loop itself changes, and a model or a loss can reach: `trainer.state` and the like,
_MOVING_OBJECTS = (Status, History, optim.Optimizer, optim.lr_scheduler.LRScheduler)
# a `Scalar`'s value, and the entries of a parameter group that a compiled step takes as tensors.
_MOVING_VALUES = re.compile(r"\b_value\b|'(lr|momentum|betas|weight_decay)'")
# `data_ptr` would materialise a copy-on-write tensor.
_address: Any = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)


class CannotCompile(Exception):
    """A stage could not be compiled. None of it has run."""


class KeepsChanging(CannotCompile):
    """No tier can compile it, as when each call would need a compile of its own."""


def device_obstacle(device: torch.device) -> str | None:
    """Say why nothing can be compiled for this device, if so."""
    if device.type not in ("cpu", "cuda", "xpu"):
        return f"treadle does not compile for {device.type} devices"
    if device.type == "cpu" and not compiler.has_cpp_compiler():
        return "no C++ compiler was found; install g++, or name one in CXX"
    return None


class Backend:
    """Hands graphs to Inductor, and notes the latest call of one.

    Attributes:
        arguments: Those of the stage that is being called.
        misses: Calls in a row that needed a compile.
        started: Whether a graph has begun to run.
        latest: The graph that has run, its inputs and its outputs.
    """

    def __init__(
        self, on_cpu: bool, whole: bool, pure: bool, may_collect: bool, bucket_bytes: int | None
    ) -> None:
        self._bucket_bytes = bucket_bytes
        self._on_cpu, self._whole, self._pure, self._may_collect = on_cpu, whole, pure, may_collect
        self.arguments: tuple[Any, ...] = ()
        self.misses = 0
        self.started = False
        self.latest: tuple[Graph, tuple[Any, ...], Any] | None = None

    def __call__(self, traced: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        self.misses += 1
        if self.misses > MOST_MISSES:
            raise KeepsChanging
        if not self._may_collect and compiler.traced_code_collects():
            raise CannotCompile("it changes a list or a dict")
        given = set(map(id, leaves(self.arguments)))
        attached = [each for each in leaves(examples) if each.grad_fn or id(each) in given]
        if self._whole and torch.is_grad_enabled() and any(t.requires_grad for t in attached):
            raise CannotCompile("an input requires grad, and a whole step would not pass that on")
        parts = [each for each in traced.modules() if isinstance(each, fx.GraphModule)]
        nodes = [node for part in parts for node in part.graph.nodes]
        if any("c10d" in str(node.target) for node in nodes):
            raise CannotCompile("it communicates with other processes, so cannot be verified")
        # The compiler may drop a `clone` before it, and leave two tensors with one memory.
        if any(node.target in (torch.Tensor.set_, "set_") for node in nodes):
            raise KeepsChanging(
                "it assigns to a tensor's `.data`; write `.data.copy_(...)` instead"
            )
        if compiler.traced_code_draws_privately():
            raise KeepsChanging("it draws from a `random.Random` of its own")
        values = leaves([node.meta.get("example_value") for node in nodes])
        types = {each.dtype for each in values if each.is_floating_point()} or {torch.float32}
        coarsest = max(types, key=lambda dtype: torch.finfo(dtype).eps)
        graph = Graph(self._pure or compiler.traced_code_is_pure(), _is_steady(), coarsest)
        graph.changes = [] if graph.pure else reads.objects_changed()

        recordable = self._whole and examples and cuda_graphs.is_recordable(traced.graph, examples)
        build: Any = partial(recipes.compile_graph, on_cpu=self._on_cpu, whole=self._whole)
        if self._bucket_bytes is not None:
            build = compiler.split_into_buckets(build, self._bucket_bytes)
        graph.compiled = build(traced, examples)
        if recordable:
            moving = [place for place, each in enumerate(examples) if id(each) in given]
            graph.compiled = cuda_graphs.Recording(graph.compiled, moving, graph.may_change)

        held = [at for at, each in enumerate(examples) if isinstance(each, torch.Tensor)]
        held = [at for at in held if id(examples[at]) not in given and _has_memory(examples[at])]
        distinct = len({_address(examples[at]) for at in held})

        def run(*inputs: Any) -> Any:
            if len({_address(inputs[at]) for at in held}) < distinct:  # No guard sees this.
                raise KeepsChanging("two of its tensors have come to share their memory")
            graph.admit(inputs)
            self.started = True
            outputs = graph.compiled(*inputs)
            self.latest = graph, inputs, outputs
            return outputs

        return run


def _has_memory(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's address tells it from others."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and tensor.numel() > 0


def _is_steady() -> bool:
    """Return whether the trace read nothing that changes between updates with no callback run."""
    moving = any(isinstance(each, _MOVING_OBJECTS) for each in reads.objects_read())
    return not moving and not any(map(_MOVING_VALUES.search, reads.paths_read()))
