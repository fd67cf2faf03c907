"""Subroutines: graphs that Inductor compiles once, and that its wrapper calls many times.

A subroutine is traced apart from the graph that calls it, where it is one opaque operation. Its
kernels go into that graph's library. Its name is a hash of its content, so torch's caches hold.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._dispatch.python import suspend_functionalization
from torch._functorch import aot_autograd
from torch._functorch import config as functorch_config
from torch._guards import TracingContext, tracing
from torch._inductor import compile_fx, cpp_builder, ir
from torch._inductor.codegen import wrapper as lines
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.virtualized import V
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import _disable_current_modes

from treadle.compile.internals.compile_time import patched

# A graph of more inputs takes seconds to optimise, which spares microseconds of a long step.
MANY_INPUTS = 256


@dataclass
class Library:
    """The subroutines of one compile.

    Attributes:
        graphs: By name.
        memo: Whatever has been traced or lowered, by all that it depends on.
    """

    decompositions: dict[Any, Callable[..., Any]]
    graphs: dict[str, fx.GraphModule] = field(default_factory=dict)
    memo: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Return what `make` returned when it was first called with this key."""
        if key not in self.memo:
            self.memo[key] = make()
        return self.memo[key]

    def add(self, graph: fx.GraphModule, tuned_for: Any = None) -> str:
        """Keep a graph of ATen operations, and return its name."""
        content = graph.code, [layout(each) for each in examples_of(graph)], tuned_for
        name = "routine_" + hashlib.sha256(repr(content).encode()).hexdigest()[:24]
        self.graphs[name] = graph
        return name

    def trace(self, function: Any, examples: Sequence[Any], **options: Any) -> tuple[Any, Any]:
        """Return a function's graph of ATen operations, and AOTAutograd's facts about it."""
        # A whole step runs its backward pass outside autocast.
        with functorch_config.patch(backward_pass_autocast="off"), fake_context(examples[0]):
            return aot_autograd._aot_export_function(
                function, tuple(examples), decompositions=self.decompositions, **options
            )[:2]


_libraries: list[Library] = []  # Dynamo's lock lets one thread compile at a time.


def library() -> Library:
    """Return the library of the compile that is under way."""
    return _libraries[-1]


@contextmanager
def collecting(decompositions: dict[Any, Callable[..., Any]]) -> Iterator[Library]:
    """Return a context in which a compile may use subroutines."""
    auto_functionalize = import_module("torch._higher_order_ops.auto_functionalize")
    _libraries.append(Library(decompositions))
    try:
        with (
            patched(CppWrapperCpu, "codegen_invoke_subgraph", lambda _: _write_call),
            # Dynamo's guards have checked each input, and a line for each is slow to build.
            patched(CppWrapperCpu, "codegen_input_size_asserts", lambda _: lambda _: None),
            patched(CppWrapperCpu, "write_wrapper_decl", lambda usual: partial(_declare, usual)),
            patched(auto_functionalize, "clone_preserve_strides", partial(partial, _clone)),
        ):
            yield library()
    finally:
        _libraries.pop()


def _declare(usual: Callable[[Any], None], wrapper: Any) -> None:
    """Spare GCC the optimisation of a long entry function, which does little but make calls."""
    if len(V.graph.graph_inputs) > MANY_INPUTS and cpp_builder.is_gcc():
        entry = "void inductor_entry_impl(AtenTensorHandle*, AtenTensorHandle*)"
        wrapper.prefix.writeline(f'__attribute__((optimize("O0"))) {entry};')
    usual(wrapper)


def _clone(usual: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Shorten the fake copy that each pass over a graph makes of all that an operation changes."""
    fake = type(tensor) is torch._subclasses.FakeTensor and not tensor._has_symbolic_sizes_strides
    whole = fake and tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    if not whole or get_proxy_mode() is not None:
        return tensor.clone() if whole else usual(tensor)
    mode, device = cast(Any, tensor).fake_mode, tensor.device
    with torch._C._DisableTorchDispatch():
        empty = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
        )
    return mode.fake_tensor_converter.from_meta_and_device(mode, empty, device)


@contextmanager
def apart() -> Iterator[None]:
    """Hide from the trace that is under way whatever runs in this context."""
    with _disable_current_modes(), suspend_functionalization():
        yield


@contextmanager
def fake_context(example: Any) -> Iterator[None]:
    """Have the compiler use this fake tensor's mode, and keep no record in Dynamo's context."""
    with tracing(TracingContext(example.fake_mode)), V.set_fake_mode(example.fake_mode):
        yield


def is_plain(tensor: Any) -> bool:
    """Return whether a traced value is an ordinary real tensor, sized by no tensor's values."""
    if isinstance(tensor, FunctionalTensor):
        tensor = torch._from_functional_tensor(tensor.elem)
    if type(tensor) is not torch._subclasses.FakeTensor or tensor.layout != torch.strided:
        return False
    by_values = tensor._has_symbolic_sizes_strides and free_unbacked_symbols(tensor)
    return tensor.is_cpu and not (tensor.is_complex() or by_values)


def value_of(node: fx.Node) -> Any:
    """Return a node's fake result, in Dynamo's graph or in one of ATen operations."""
    return node.meta.get("val", node.meta.get("example_value"))


def is_size(node: fx.Node) -> bool:
    """Return whether a node's result follows from the sizes of the whole graph's inputs."""
    value = value_of(node)
    return isinstance(value, torch.SymInt | torch.Size) and not free_unbacked_symbols(value)


def layout(value: Any) -> str:
    """Return all that a kernel assumes of a tensor or a size."""
    return repr((value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else value)


def examples_of(graph: fx.GraphModule) -> list[Any]:
    """Return the fake inputs of a graph of ATen operations."""
    return [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]


def lowered(name: str) -> ir.Subgraph:
    """Return a subroutine in Inductor's IR, as a part of the graph that is being lowered."""
    return library().once((V.graph, name), partial(_lower, name))


def _lower(name: str) -> ir.Subgraph:
    kept, copy = library().graphs[name], fx.Graph()
    copy.output(copy.graph_copy(kept.graph, {}))
    graph, examples = fx.GraphModule(kept, copy), examples_of(kept)
    with fake_context(examples[0]):
        graph = compile_fx._recursive_joint_graph_passes(graph) or graph
        view_to_reshape(graph)
        with torch.no_grad():
            mode = compile_fx.fake_tensor_prop(graph, examples)
        compile_fx._recursive_post_grad_passes(graph, V.graph.is_inference)
        short = f"routine{list(library().graphs).index(name)}"
        with patch.object(V.graph, "_shape_env", mode.shape_env):  # Its sizes are its own.
            inner = V.graph.make_subgraph(graph, examples, short)
        with V.set_graph_handler(inner):
            inner.run(*examples)
    return ir.Subgraph(name=short, graph_module=graph, graph=inner)


def defined(wrapper: Any, routine: Any, sizes: Sequence[Any] = ()) -> str:
    """Return the name of a C++ function of a subroutine's inputs, outputs and symbolic sizes."""
    if routine.name not in wrapper.already_codegened_subgraphs:
        wrapper.already_codegened_subgraphs.add(routine.name)
        inputs = [f"given{at}" for at in range(len(routine.graph.graph_inputs))]
        outputs = [f"made{at}" for at in range(len(routine.graph.graph_outputs))]
        given = zip(inputs, routine.graph.graph_inputs.values(), strict=True)
        tensors = [name for name, each in given if isinstance(each, ir.TensorBox)]
        typed = {"AtenTensorHandle": tensors, "RAIIAtenTensorHandle&": outputs, "int64_t": sizes}
        parameters = ", ".join(f"{kind} {each}" for kind in typed for each in typed[kind])
        wrapper.writeline(f"auto {routine.name} = [&]({parameters}) {{")
        wrapper.writeline(lines.EnterSubgraphLine(wrapper, routine.graph))
        wrapper.codegen_subgraph(routine, inputs, outputs)
        wrapper.writeline(lines.ExitSubgraphLine(wrapper))
        wrapper.writeline("};")
    return str(routine.name)


def _write_call(wrapper: Any, call: Any) -> None:
    """Inductor's Python wrapper can call a subgraph, and its C++ wrapper cannot."""
    name, outputs = defined(wrapper, call.subgraph), [each.get_name() for each in call.outputs]
    tensors = [each for each in call.inputs if not isinstance(each, ir.ShapeAsConstantBuffer)]
    inputs = [each.codegen_reference() for each in tensors]  # The caller's sizes are in scope.
    wrapper.writeline(f"RAIIAtenTensorHandle {', '.join(outputs)};")
    wrapper.writeline(f"{name}({', '.join(inputs + outputs)});")
