"""The `torch.compile` backend: refuse a trace that is unsound, and compile any other."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx, nn, optim

from treadle.compile.backends.inductor import InductorBackend
from treadle.compile.backward import as_region
from treadle.compile.errors import CannotCompile, KeepsChanging
from treadle.compile.graph import Graph
from treadle.compile.handled_errors import refuse_handled_errors
from treadle.compile.internals import dynamo
from treadle.compile.internals.compiler import has_memory, shared_storage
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


@dataclass(eq=False)
class GraphCompiler:
    """Compiles the graphs of one `Program`, whose options it holds, and notes the latest call.

    Attributes:
        arguments: Those of the function that is being called.
        misses: Calls in a row that needed a compile.
        started: Whether a graph has begun to run.
        latest: The graph that has run, its inputs and its outputs.
        methods: The class and the name of each that a graph holds. Dynamo has no guard for them.
        modules: Those that a graph holds.
        all_pure: Whether each graph is pure, and reads nothing that the training loop changes.
    """

    backend: InductorBackend
    trace_gradients: bool
    pure: bool
    may_collect: bool
    bucket_bytes: int | None
    region: bool
    arguments: tuple[Any, ...] = ()
    misses: int = 0
    started: bool = False
    latest: tuple[Graph, tuple[Any, ...], Any] | None = None
    methods: set[tuple[type, str]] = field(default_factory=set)
    modules: set[nn.Module] = field(default_factory=set)
    all_pure: bool = True

    def __call__(self, traced: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        self.misses += 1
        if self.misses > MOST_MISSES:
            raise KeepsChanging
        if not self.may_collect and dynamo.traced_code_collects():
            raise CannotCompile("it changes a list or a dict")
        given = set(map(id, leaves(self.arguments)))
        attached = [each for each in leaves(examples) if each.grad_fn or id(each) in given]
        if (
            self.trace_gradients
            and torch.is_grad_enabled()
            and any(t.requires_grad for t in attached)
        ):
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
        refuse_handled_errors(nodes)
        if dynamo.traced_code_draws_privately():
            raise KeepsChanging("it draws from a `random.Random` of its own")
        values = leaves([node.meta.get("example_value") for node in nodes])
        types = {each.dtype for each in values if each.is_floating_point()} or {torch.float32}
        coarsest = max(types, key=lambda dtype: torch.finfo(dtype).eps)
        graph = Graph(self.pure or dynamo.traced_code_is_pure(), _is_steady(), coarsest)
        graph.changes = [] if graph.pure else dynamo.objects_changed()
        self.all_pure &= graph.pure and graph.steady
        self.methods |= dynamo.methods_read()
        self.modules |= {each for each in dynamo.objects_read() if isinstance(each, nn.Module)}

        capturer = self.backend.capturer(traced.graph, examples) if self.trace_gradients else None
        build: Any = partial(self.backend.compile, whole=self.trace_gradients)
        if self.bucket_bytes is not None:
            build = dynamo.split_into_buckets(build, self.bucket_bytes)
        if self.region:
            if not graph.pure:
                raise CannotCompile("it changes Python state")
            if any(id(each) not in given for each in attached):
                raise CannotCompile("it reads an activation that is not among its arguments")
            build = partial(as_region, build, self.backend)
        graph.compiled = build(traced, examples)
        if capturer is not None:
            moving = [at for at, each in enumerate(examples) if id(each) in given]
            graph.compiled = capturer(graph.compiled, moving, graph.may_change)

        held = [at for at, each in enumerate(examples) if id(each) not in given]
        memory = _SharedMemory([at for at in held if has_memory(examples[at])], examples)

        def run(*inputs: Any) -> Any:
            memory.check(inputs)
            graph.admit(inputs)
            self.started = True
            outputs = graph.run(inputs)
            self.latest = graph, inputs, outputs
            return outputs

        return run


class _SharedMemory:
    """Guards how the inputs of a graph at these indices share their memory. Dynamo does not."""

    def __init__(self, indices: list[int], examples: Sequence[Any]) -> None:
        self._indices, tensors = indices, [examples[at] for at in indices]
        self._addresses, self._views = list(map(_address, tensors)), shared_storage(tensors)
        self._distinct = len(set(self._addresses))

    def check(self, inputs: Sequence[Any]) -> None:
        tensors = [inputs[at] for at in self._indices]
        if (addresses := list(map(_address, tensors))) != self._addresses:
            if len(set(addresses)) < self._distinct or shared_storage(tensors) != self._views:
                raise KeepsChanging("two of its tensors have come to share memory in another way")
            self._addresses = addresses


def _is_steady() -> bool:
    """Return whether the trace read nothing that changes between updates with no callback run."""
    moving = any(isinstance(each, _MOVING_OBJECTS) for each in dynamo.objects_read())
    return not moving and not any(map(_MOVING_VALUES.search, dynamo.paths_read()))
