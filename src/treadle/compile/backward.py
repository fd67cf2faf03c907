"""Graphs that autograd differentiates later: their gradients, and how those are verified."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from treadle.compile.backends.inductor import Compiled, InductorBackend
from treadle.compile.errors import CannotCompile
from treadle.compile.internals.dynamo import keeping_saved_tensors
from treadle.internals import version
from treadle.internals.backward_graph import compiled_node, running_node
from treadle.internals.hooks import apart_from_hooks
from treadle.internals.interception import autograd_clock, nodes_of
from treadle.nested import leaves, map_leaves
from treadle.randomness import RandomState, set_torch_state, torch_state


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
    take zeros in the first case, and raise in the second.
    """
    values = [node.meta.get("example_value") for node in traced.graph.find_nodes(op="placeholder")]
    if any(each.grad_fn and version(each) for each in leaves(values)):
        raise CannotCompile("it changes an activation in place")
    results = [node.meta.get("example_value") for node in traced.graph.output_node().args[0]]  # type: ignore[union-attr]
    ends = [at for at, each in enumerate(results) if getattr(each, "requires_grad", False)]
    if len(ends) > 1:
        raise CannotCompile("it has several differentiable results")
    # The graph may write to these, and so could not be run again on them.
    written = [
        at for at, each in enumerate(values)
        if isinstance(each, Tensor) and (version(each) or _may_be_statistics(examples[at]))
    ]  # fmt: skip
    device = results[ends[0]].device if ends else None
    with keeping_saved_tensors():
        compiled = build(traced, examples)
    if device is None:
        return compiled

    def after_backward(inputs: list[Any], random: Tensor, found: Any, given: Any) -> Any:
        if all(each is None for each in given):
            return (None,) * len(found)
        if not torch.is_grad_enabled():
            return None
        now, node = RandomState(device), running_node()
        aliases = map_leaves(
            lambda each: each.view_as(each) if each.requires_grad else each, inputs
        )
        try:
            set_torch_state(device, random)
            with backend.matching_draws():
                end = traced(*aliases)[ends[0]]
        finally:
            now.restore()
        seed = next(each for each in given if each is not None)
        sources = [each for each in leaves(aliases) if each.requires_grad]
        end = end if end.shape == seed.shape and end._base is None else end._base
        again = torch.autograd.grad(end, sources, seed, create_graph=True, allow_unused=True)
        edges = {each.grad_fn.next_functions[0]: g for each, g in zip(sources, again, strict=True)}
        pairs = zip(found, node.next_functions, strict=True)
        return tuple(None if old is None else edges.pop(edge, None) for old, edge in pairs)

    def call(*inputs: Any) -> Any:
        kept, random, start = list(inputs), torch_state(device), autograd_clock()
        for at in written:
            kept[at] = kept[at].clone()
        outputs = compiled(*inputs)
        if (node := compiled_node(outputs[ends[0]], start)) is not None:
            node.register_hook(partial(after_backward, kept, random))
        return outputs

    return call


def _may_be_statistics(tensor: Tensor) -> bool:
    """Batch normalisation changes its running statistics, but not their version counters."""
    plain = not (tensor.requires_grad or isinstance(tensor, nn.Parameter))
    return plain and tensor.ndim == 1 and tensor.is_floating_point()
