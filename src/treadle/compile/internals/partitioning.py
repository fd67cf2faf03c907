"""Choose what a CPU's compiled forward pass keeps for a backward pass that is a graph of its own.

AOTAutograd keeps the fewest bytes, so it prefers masks to the activations that they come from. A
kept tensor has the strides that it was traced with, and masks are slow to transpose: pooling would
take several times as long as in a whole step. So the backward pass works its masks out again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, fx

from treadle.compile.internals.compile_time import patched

_SETTINGS = {
    "ban_recompute_used_far_apart": False,
    "ban_recompute_long_fusible_chains": False,
    "ban_recompute_materialized_backward": False,
    "max_dist_from_bw": 1000,
}
# How many times its size a mask or an index counts for.
_PENALTY = 256


@contextmanager
def recomputing_masks(graph: fx.Graph) -> Iterator[None]:
    """Set the partitioner up for one graph from Dynamo. Only images are laid out anew."""
    from torch._functorch import config, partitioners

    if not any("conv" in str(node.target) for node in graph.nodes):
        yield
        return
    with config.patch(_SETTINGS), patched(partitioners, "_size_of", _against_masks):
        yield


def _against_masks(usual: Callable[[fx.Node], int]) -> Callable[[fx.Node], int]:
    def size_of(node: fx.Node) -> int:
        value: Any = node.meta.get("val")
        mask = isinstance(value, Tensor) and value.ndim > 2 and not value.is_floating_point()
        return usual(node) * (_PENALTY if mask else 1)

    return size_of
