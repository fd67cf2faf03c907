"""Estimate, from the work in one update, after how many updates compiling has paid for itself.

The constants are fixed, and no clock or cache is consulted: the tiers round differently, and one
seed must give one result. They come from the benchmark's workloads, on two CPU cores and on an
H100, and lean towards eager.
"""

import math
from typing import NamedTuple

from torch import Tensor

from treadle.internals import output_sizes
from treadle.internals.interception import nodes_of


class Costs(NamedTuple):
    """Seconds for each of the things in an update's graph."""

    base: float
    operation: float
    parameter: float
    element: float = 0.0  # Of the results that the operations write.
    weight: float = 0.0  # An element of a parameter.


# What a compile takes with a cold cache. Each parameter brings its own share of the optimizer.
COMPILING = {"cpu": Costs(7.0, 0.06, 0.3), "accelerator": Costs(22.0, 0.2, 0.0)}
# What it saves in an update: each operation's overhead, and trips to memory.
SAVED = {
    "cpu": Costs(0.0, 9e-6, 0.0, 8e-10, 2.5e-10),
    "accelerator": Costs(0.0, 4e-5, 0.0, 4e-12, 4e-12),
}
# Views write nothing, and a convolution runs the same kernel either way.
_SPARES_NO_MEMORY = (
    "Alias", "AsStrided", "Convolution", "Expand", "Permute", "ReshapeAlias", "Select", "Slice",
    "Split", "Squeeze", "TBackward", "Transpose", "Unbind", "UnsafeView", "Unsqueeze", "View",
)  # fmt: skip


def break_even(loss: Tensor, batches_per_update: int) -> int:
    """Give the number of updates from which compiling pays, going by the graph behind `loss`."""
    nodes = nodes_of(loss)
    parameters = elements = weights = 0
    for node in nodes:
        if hasattr(node, "variable"):
            parameters += 1
            weights += sum(output_sizes(node))
        elif not node.name().startswith(_SPARES_NO_MEMORY):
            elements += sum(output_sizes(node))
    counts = (1, max(len(nodes), 1), parameters, elements, weights)
    device = "cpu" if loss.device.type == "cpu" else "accelerator"
    compiling, saved = (
        sum(cost * count for cost, count in zip(costs[device], counts, strict=True))
        for costs in (COMPILING, SAVED)
    )
    return math.ceil(compiling / (batches_per_update * saved))
