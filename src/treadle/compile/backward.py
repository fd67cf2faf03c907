"""For a graph that autograd differentiates later: the gradients that verification compares."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.compile.errors import CannotCompile
from treadle.internals.hooks import apart_from_hooks
from treadle.internals.interception import nodes_of
from treadle.nested import leaves, map_leaves


def with_gradients(
    function: Callable[..., Any], arguments: Any, inputs: Sequence[Tensor], names: dict[int, str]
) -> tuple[dict[str, Any], set[int]]:
    """Return a function's result with its gradients, and the indices of `inputs` that get `None`.

    The backward pass starts from the result's loss, if it has one. No hook or `.grad` sees it.
    """
    sources = {id(each): each for each in inputs if each.requires_grad}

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
