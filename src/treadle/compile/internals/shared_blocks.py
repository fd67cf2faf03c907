"""Run a repeated block of Dynamo's graph as two subroutines: its forward and its backward pass.

A subroutine is a pure function that returns new tensors. So the graph that calls it makes its
random draws, in the order of eager code, writes its changes to buffers, and takes its views.
"""

import operator
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._functorch._aot_autograd.schemas import OutputType
from torch._inductor import ir
from torch._inductor.lowering import register_lowering
from torch._inductor.virtualized import V

from treadle.compile.internals import subroutines
from treadle.compile.internals.compiler import usual_size
from treadle.compile.internals.subroutines import is_plain, is_size, layout, library, value_of

aten, prims = torch.ops.aten, torch.ops.prims
_CHEAP = (aten.full, aten.scalar_tensor, aten.copy, prims.iota, prims.convert_element_type)
_SLOW = (aten.exp, aten.log, aten.sigmoid, aten.tanh, aten.erf, aten.rsqrt, aten.sin, aten.cos)
Values = dict[fx.Node, Any]


class Block(NamedTuple):
    """Operations of Dynamo's graph, in order, with the tensors that they read and hand on."""

    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]

    def run(self, *inputs: Any) -> list[Tensor]:
        """Run the operations on these inputs. Any more arguments only make sizes known."""
        values = dict(zip(self.inputs, inputs, strict=False))
        for node in self.nodes:
            _evaluate(node, values)
        return [values[node] for node in self.outputs]


def _evaluate(node: fx.Node, values: Values) -> Any:
    if is_size(node):
        return value_of(node)
    if node not in values:
        given: Any = fx.map_arg((node.args, node.kwargs), partial(_evaluate, values=values))
        target: Any = node.target
        if node.op == "call_method":
            values[node] = getattr(given[0][0], target)(*given[0][1:], **given[1])
        else:
            values[node] = target(*given[0], **given[1])
    return values[node]


def known_size(name: str) -> Any:
    """Return a symbolic size that was read inside a block."""
    return library().memo[name]


def call_block(content: str, inputs: list[Tensor], sizes: list[torch.SymInt]) -> Sequence[Tensor]:
    """Trace a call of a block: as subroutines if it allows that, and otherwise as it is written."""
    block, passes = library().memo[content], None
    if all(map(is_plain, inputs)) and not torch._C._are_functorch_transforms_active():
        needs = [each.requires_grad and torch.is_grad_enabled() for each in inputs]
        autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        key = repr((content, [*map(layout, inputs)], needs, torch.is_grad_enabled(), autocast))
        passes = library().once(key, partial(_trace, block, inputs, needs, sizes))
    if passes is None or any(_is_aliased(inputs[at], inputs) for at in passes.changed):
        return block.run(*inputs)
    # The backward pass may need a buffer's old value.
    given = [each.clone() if at in passes.changed else each for at, each in enumerate(inputs)]
    results = _Call.apply(passes, *given)
    for at, new in zip(passes.changed, results, strict=False):
        inputs[at].copy_(new)
    return results[len(passes.changed) :]


def _is_aliased(tensor: Tensor, inputs: list[Tensor]) -> bool:
    return tensor._base is not None or any(each._base is tensor for each in inputs)


def _trace(block: Block, inputs: list[Tensor], needs: list[bool], sizes: Any) -> "_Passes | None":
    with subroutines.apart():
        with torch._guards.detect_fake_mode():  # type: ignore[union-attr]
            examples = [
                _like(t).requires_grad_(need) for t, need in zip(inputs, needs, strict=True)
            ]
        try:
            joint, facts = library().trace(block.run, [*examples, *sizes], trace_joint=any(needs))
        except RuntimeError:  # It cannot be traced alone. A real fault comes up again in the graph.
            return None
        live = _needed([joint.graph.output_node()], ())
        changed = [at for at, each in enumerate(facts.input_info) if each.mutates_data]
        new = (OutputType.non_alias, OutputType.unsafe_view_alias)
        if (
            any(inputs[at].requires_grad for at in changed)
            or any(each.mutates_metadata for each in facts.input_info)
            or any(each.output_type not in new for each in facts.output_info)
            or any(node.op == "get_attr" for node in live)
            or facts.tokens
            or any(map(_has_effect, joint.graph.nodes))
        ):
            return None
        wanted = [False] * len(changed) + [each.requires_grad for each in facts.output_info]
        return _Passes(joint, len(inputs), changed, wanted)


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")


def _draws(node: fx.Node) -> bool:
    seeded = _has_tag(node, "nondeterministic_seeded")
    # This kernel has the tag, but refuses dropout.
    return seeded and "flash_attention_for_cpu" not in str(node.target)


def _has_effect(node: fx.Node) -> bool:
    """Return whether an operation checks values, or makes a draw that the caller cannot make."""
    if _draws(node):
        return not all(map(is_size, node.all_input_nodes))
    schema = getattr(node.target, "_schema", None)
    return schema is not None and not schema.returns and "metadata" not in schema.name


class _Passes:
    """A block's joint graph, cut into its forward and its backward pass.

    Attributes:
        changed: The places of the inputs that it changes. Their new values are its first results.
        differentiable: For each result, whether it has a gradient.
        saved: What the backward pass takes from the forward pass.
    """

    def __init__(self, joint: Any, inputs: int, changed: list[int], differentiable: list[bool]):
        self.changed, self.differentiable, count = changed, differentiable, len(differentiable)
        given = joint.graph.find_nodes(op="placeholder")
        ends = torch.utils._pytree.tree_leaves(joint.graph.output_node().args)
        self.inputs, self.seeds = given[:inputs], given[len(given) - sum(differentiable) :]
        self.draws = [node for node in joint.graph.nodes if _draws(node)]
        sizes, known = [node for node in given if is_size(node)], [*self.inputs, *self.draws]
        offered = list(dict.fromkeys([*known, *_kept(_needed(ends[:count], known), ends[:count])]))
        self.backward = _Subroutine([*offered, *self.seeds], ends[count:][:inputs], sizes)
        self.saved = [node for node in offered if node in self.backward.reads]
        self.forward = _Subroutine(known, [*ends[:count], *self.saved], sizes)


def _kept(forward: list[fx.Node], outputs: list[fx.Node]) -> list[fx.Node]:
    """Return the values that a backward pass is to read from memory, and not compute again.

    These are about what Inductor would store in one graph of both passes. Its partitioner would
    store dropout's masks, which is slow, and repeat the matmuls that are written as loops.
    """
    forward = [node for node in forward if isinstance(value_of(node), Tensor | tuple | list)]
    fused = {node for node in forward if _is_elementwise(node) or _root(node) is not node}
    readers = [n for n in forward if n not in fused and not _has_tag(n, "reduction")]
    readers += [node for node in forward if node.target is aten.as_strided.default]
    stored = {_root(n) for n in (*outputs, *(n for r in readers for n in r.all_input_nodes))}
    sources: dict[fx.Node, set[fx.Node]] = {}  # The large tensors in memory that each comes from.
    for node in forward:
        value = value_of(node)
        if node not in fused:
            sources[node] = {node}
            continue
        sources[node] = set().union(*(sources.get(each, ()) for each in node.all_input_nodes))
        if _is_elementwise(node) and value.is_floating_point():
            size = usual_size(value.numel())
            large = [n for n in sources[node] if usual_size(value_of(n).numel()) >= size]
            if node in stored or len(large) > 1 or _operation(node) in _SLOW:
                sources[node] = {node}
    return [node for node, found in sources.items() if node in found and _is_tensor(node)]


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(value_of(node), Tensor)


def _is_elementwise(node: fx.Node) -> bool:
    cheap = _has_tag(node, "pointwise") or _operation(node) in _CHEAP
    return cheap and _is_tensor(node)


def _operation(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _has_tag(node: fx.Node, name: str) -> bool:
    return any(tag.name == name for tag in getattr(node.target, "tags", ()))


def _root(node: fx.Node) -> fx.Node:
    """Return the tensor that this one is a view of."""
    source: Any = node.args[0] if node.target is operator.getitem else node
    return _root(source.args[0]) if getattr(source.target, "is_view", False) else node


def _needed(outputs: Iterable[fx.Node | None], known: Iterable[fx.Node]) -> list[fx.Node]:
    """List, in their graph's order, the outputs and all that leads to them from what is known."""
    found, waiting, stops = set(), [each for each in outputs if each is not None], set(known)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [] if node in stops or is_size(node) else node.all_input_nodes
    return sorted(found)


class _Subroutine:
    """Computes some nodes of a graph from others.

    Attributes:
        reads: The known nodes that it takes.
    """

    def __init__(self, known: list[fx.Node], outputs: list[Any], sizes: list[fx.Node]) -> None:
        self._outputs, roots = outputs, [_root(each) for each in outputs if each is not None]
        self.reads = set(_needed(outputs, known)).intersection(known)
        self._made = [node for node in dict.fromkeys(roots) if node not in known]
        nodes = _needed(self._made, known)
        self._taken = [node for node in nodes if node in known]
        graph, copies = fx.Graph(), {}
        for node in dict.fromkeys([*self._taken, *sizes, *filter(is_size, nodes)]):
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"] = value_of(node)
        for node in nodes:
            if node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in self._made])
        self._name = library().add(fx.GraphModule({}, graph))

    def __call__(self, values: Values) -> list[Any]:
        if self._made:
            made = OPERATION(self._name, [values[node] for node in self._taken])
            values = values | dict(zip(self._made, made, strict=True))
        return [None if node is None else _evaluate(node, values) for node in self._outputs]


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, *inputs: Tensor) -> tuple[Tensor, ...]:
        values, count = dict(zip(passes.inputs, inputs, strict=True)), len(passes.differentiable)
        for node in passes.draws:
            _evaluate(node, values)
        made = passes.forward(values)
        # The caller may change these in place. If it does not, the compiler drops the copies.
        results = tuple(each.clone() for each in made[:count])
        ctx.passes = passes
        ctx.save_for_backward(*made[count:])
        ctx.set_materialize_grads(False)
        pairs = zip(results, passes.differentiable, strict=True)
        ctx.mark_non_differentiable(*(each for each, wanted in pairs if not wanted))
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        passes = ctx.passes
        seeds = [g for g, wanted in zip(gradients, passes.differentiable, strict=True) if wanted]
        if torch.is_grad_enabled() or any(seed is None for seed in seeds):
            # Zeros in its place would give some parameter a gradient, where eager code gives none.
            raise NotImplementedError("a second derivative, or an output that the loss ignores")
        given = zip([*passes.saved, *passes.seeds], [*ctx.saved_tensors, *seeds], strict=True)
        return None, *passes.backward(dict(given))


def _example_results(name: str, inputs: list[Tensor]) -> list[Tensor]:
    results: Any = library().graphs[name].graph.output_node().args[0]
    return [_like(value_of(node)) for node in results]


def _lower(name: str, inputs: list[Any]) -> list[Any]:
    routine: Any = subroutines.lowered(name)
    made = routine.graph.graph_outputs
    buffers = {each.get_name(): routine.graph.get_buffer(each.get_name()) for each in made}
    if (
        len(buffers.keys() - routine.graph.graph_inputs.keys()) < len(made)
        or any(each.get_inputs_that_alias_output() for each in buffers.values())
        or any(each.get_layout().offset != 0 for each in made)
    ):
        raise NotImplementedError("a result shares its memory, which the caller might reuse")
    examples = subroutines.examples_of(library().graphs[name])
    sizes = [each.node.expr for each in examples[len(inputs) :]]
    V.graph.current_node.meta["eager_input_vals"] = (None, None, *examples), {}
    results = ir.InvokeSubgraph.create(routine, *inputs, *sizes)
    return [ir.TensorBox.create(each) for each in results]


torch.library.define(
    "treadle::subroutine",
    "(str name, Tensor[] inputs) -> Tensor[]",
    tags=[torch.Tag.flexible_layout],
)
torch.library.register_fake("treadle::subroutine", _example_results)
OPERATION: Any = torch.ops.treadle.subroutine.default
register_lowering(OPERATION, type_promotion_kind=None)(_lower)
