"""Estimate, from the work in one update, after how many updates compiling has paid for itself.

The constants are fixed, and no clock or cache is consulted: the tiers round differently, and one
seed must give one result. They come from the benchmark's workloads on two CPU cores.
"""

import math

from torch import Tensor

from treadle.internals import output_sizes

# Seconds that compiling saves in an update: the overhead of each operation, and a trip to memory
# for each element that it writes. Matrix products run at the same speed either way.
SAVED_PER_OPERATION = 9e-6
SAVED_PER_ELEMENT = {"cpu": 1.0e-9, "accelerator": 4e-12}
# Seconds that compiling takes with a cold cache.
COMPILE_BASE = 22.0
COMPILE_PER_OPERATION = 0.2


def break_even(loss: Tensor, batches_per_update: int) -> int:
    """Give the number of updates from which compiling pays, going by the graph behind `loss`."""
    seen = set()
    waiting = [loss.grad_fn]
    elements = 0
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            elements += sum(output_sizes(node))
            waiting += [source for source, _ in node.next_functions]
    operations = max(len(seen), 1)
    per_element = SAVED_PER_ELEMENT["cpu" if loss.device.type == "cpu" else "accelerator"]
    saved = batches_per_update * (operations * SAVED_PER_OPERATION + elements * per_element)
    return math.ceil((COMPILE_BASE + operations * COMPILE_PER_OPERATION) / saved)
