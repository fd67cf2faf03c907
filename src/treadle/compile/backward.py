"""Graphs that autograd differentiates later: their gradients, and how those are verified."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel

from treadle.compile.backends.inductor import Compiled, InductorBackend
from treadle.compile.errors import CannotCompile
from treadle.compile.internals.compiler import usual_size
from treadle.compile.internals.dynamo import allow_second_backward, backward_as_in_eager, places_of
from treadle.internals import version
from treadle.internals.backward_graph import is_compiled, running_node, saved_by
from treadle.internals.hooks import apart_from_hooks
from treadle.internals.interception import nodes_of
from treadle.nested import leaves, map_leaves
from treadle.randomness import RandomState, set_torch_state, torch_state

# A region copies an input of up to so many elements, or a quarter of all that it computes.
CHEAP_TO_COPY = 2**20


def with_gradients(
    function: Callable[..., Any], arguments: Any, inputs: Sequence[Tensor], names: dict[int, str]
) -> tuple[dict[str, Any], set[int]]:
    """Return a function's result with its gradients, and the indices of `inputs` that get `None`.

    The backward pass starts from the result's loss, if it has one. No hook or `.grad` sees it.
    """
    sources = {id(each): each for each in inputs if each.requires_grad}

    @cache  # By identity, so a tensor that is given twice stays one.
    def cut(tensor: Tensor) -> Tensor:  # The graph that made an argument is still needed.
        if tensor.grad_fn is None:
            return tensor
        leaf = sources[id(tensor)] = tensor.detach().requires_grad_()
        return leaf.clone() if leaf.is_contiguous() else leaf.view_as(leaf)

    arguments, generator = map_leaves(cut, arguments), torch.Generator().manual_seed(0)
    # Taken first, since compiled code that assigns to a weight's `data` gives it a new one.
    edges = list(map(torch.autograd.graph.get_gradient_edge, sources.values()))
    with apart_from_hooks(list(sources.values())):
        result = function(*arguments)
        ends = [each for each in leaves(getattr(result, "loss", result)) if each.requires_grad]
        given, nodes = set(map(id, leaves(arguments))), {edge.node for edge in edges}
        # A compiled backward pass takes zeros for an output that the loss ignores.
        if len({frozenset(nodes_of(end) & nodes) for end in ends if id(end) not in given}) > 1:
            raise CannotCompile(
                "its outputs depend on different weights, so an unused output would give some a "
                "gradient of zero in place of None"
            )
        # Large enough that a float16 gradient does not underflow.
        seeds = [256 * (torch.rand(e.shape, generator=generator, device="cpu") + 1) for e in ends]
        seeds = [seed.to(end) for seed, end in zip(seeds, ends, strict=True)]
        found = torch.autograd.grad(ends, edges, seeds, allow_unused=True) if ends and edges else ()
    labels = [names.get(key, f"input {at}").strip("'") for at, key in enumerate(sources)]
    gradients = dict(zip(labels, found, strict=False))
    # An optimizer skips a parameter without a gradient, but decays one whose gradient is zero.
    present = {label: gradient is not None for label, gradient in gradients.items()}
    absent = {key for key, gradient in zip(sources, found, strict=False) if gradient is None}
    compared = {"output": result, "gradient of": gradients, "presence of a gradient for": present}
    return compared, {at for at, each in enumerate(inputs) if id(each) in absent}


def as_region(
    build: Callable[..., Compiled], backend: InductorBackend, traced: fx.GraphModule,
    examples: list[Any],
) -> Compiled:  # fmt: skip
    """Compile part of a forward pass, so that autograd can use its result as it would eager code's.

    That result may get no gradient, or be differentiated twice. A compiled backward pass would
    take zeros in the first case, and raise in the second, so the region then runs again eagerly.
    Either may recompute from an input that eager code is free to overwrite, so gets a copy of that.
    """
    *nodes, output = traced.graph.nodes
    for part in traced.modules():
        for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
            if str(node.target) == "autograd_function_apply":
                raise CannotCompile("it loses a Function's second derivative", places_of(node))
    values = [node.meta.get("example_value") for node in nodes[: len(examples)]]
    if _differentiable(values) != _differentiable(examples):
        raise CannotCompile("it writes an activation into a tensor that it was given")
    results = [node.meta.get("example_value") for node in output.args[0]]
    if len(ends := _differentiable(results)) > 1:
        raise CannotCompile("it has several differentiable results")
    device, written = leaves(results + values)[0].device, list[int]()
    live = _memory(
        [saved.data for at in ends for n in nodes_of(results[at]) for saved in saved_by(n)]
    )
    free = [at for at, each in enumerate(values + results) if _memory(each) - live]
    perishable = {at for at in free if ends and at < len(values)}
    made = leaves([node.meta.get("example_value") for node in nodes[len(values) :]])
    most = max(CHEAP_TO_COPY, sum(usual_size(each.numel()) for each in made) // 4)
    for at in perishable:
        if examples[at].numel() > most and (reader := next(iter(nodes[at].users), None)):
            raise CannotCompile("it reads a table that is too large to copy", places_of(reader))
    copied: list[int] = []
    autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    with backward_as_in_eager():
        compiled = build(traced, examples)

    def first_call(*inputs: Any) -> Any:  # It is a verification's, and is undone.
        before, outputs = versions_of(inputs), compiled(*inputs)
        written.extend(at for at, new in enumerate(versions_of(inputs)) if new != before[at])
        if set(written) & set(_differentiable(inputs)):
            raise CannotCompile("it changes an activation or a weight in place")
        if any(
            not is_compiled(outputs[at].grad_fn) or id(outputs[at]) in map(id, inputs)
            for at in ends
        ):
            raise CannotCompile("its differentiable result is a view")
        exposed = _memory([[*inputs, *outputs][at] for at in free])
        saved = [each for at in ends for each in saved_by(outputs[at].grad_fn)]
        copied.extend(at for at, each in enumerate(saved) if _memory(each.data) & exposed)
        perishable.update(written if ends else ())
        calls.pop()
        return outputs

    def later_call(*inputs: Any) -> Any:
        kept = [each.clone() if at in perishable else each for at, each in enumerate(inputs)]
        differentiate = partial(again, kept, torch_state(device))
        outputs = compiled(*inputs)
        for node in [outputs[at].grad_fn for at in ends]:
            allow_second_backward(node)
            saved = saved_by(node) if copied else []
            for at in copied:
                saved[at].register_hooks(_copy_with_strides, lambda copy: copy)
            node.register_hook(partial(_after_backward, differentiate))
        return outputs

    def again(kept: list[Any], random: Tensor, seed: Tensor) -> dict[Any, Any]:
        """Run eagerly, and return differentiable gradients by the edge that each is for."""
        inputs = [each.clone() if at in written else each for at, each in enumerate(kept)]
        for at in set(_differentiable(kept)) - perishable:
            inputs[at] = kept[at].view_as(kept[at])
        sources, now = [inputs[at] for at in _differentiable(inputs)], RandomState(device)
        try:
            set_torch_state(device, random)
            attention = sdpa_kernel(SDPBackend.MATH)  # No other has a second derivative.
            with backend.matching_draws(), torch.autocast(device.type, *autocast), attention:
                end = traced(*inputs)[ends[0]]
        finally:
            now.restore()
        found = torch.autograd.grad(end, sources, seed, create_graph=True, allow_unused=True)
        return {each.grad_fn.next_functions[0]: g for each, g in zip(sources, found, strict=True)}

    calls = [later_call, first_call]
    return lambda *inputs: calls[-1](*inputs)


def _after_backward(again: Callable[[Tensor], dict[Any, Any]], found: Any, given: Any) -> Any:
    """Return the gradients that eager code would give, if they are not the ones `found`."""
    seed = next((each for each in given if each is not None), None)
    if seed is None:
        return (None,) * len(found)
    if not torch.is_grad_enabled():
        return None
    edges, pairs = again(seed), zip(found, running_node().next_functions, strict=True)
    return tuple(None if old is None else edges.pop(edge, None) for old, edge in pairs)


def versions_of(values: Sequence[Any]) -> list[int | None]:
    """Return how often each value has been changed in place, if it is a tensor."""
    return [version(each) if isinstance(each, Tensor) else None for each in values]


def _memory(value: Any) -> set[StorageWeakRef]:
    dense = [each for each in leaves(value) if each.layout == torch.strided]
    return {StorageWeakRef(each.untyped_storage()) for each in dense}


def _copy_with_strides(tensor: Tensor) -> Tensor:
    sizes, strides = tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    memory = tensor.detach().as_strided([span if tensor.numel() else 0], [1])
    return memory.clone().as_strided(sizes, strides)


def _differentiable(values: Sequence[Any]) -> list[int]:
    return [at for at, each in enumerate(values) if getattr(each, "requires_grad", False)]
