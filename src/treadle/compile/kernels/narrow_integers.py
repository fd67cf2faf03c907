"""Leave the minimum and maximum of 8-bit and 16-bit integers to torch's kernels.

Inductor loads fewer of them than a vector holds, and then reduces over the zeros in the rest too.
"""

import torch
from torch import fx

from treadle.compile.internals import compiler

aten = torch.ops.aten
_REDUCTIONS = aten.amin, aten.amax, aten.min, aten.max, aten.argmin, aten.argmax, aten.prod
_NARROW = torch.uint8, torch.int8, torch.int16


def keep_torchs_reductions(graph: fx.Graph) -> None:
    """Mark each such reduction in a graph."""
    for node in graph.nodes:
        reduces = getattr(node.target, "overloadpacket", None) in _REDUCTIONS
        if reduces and node.all_input_nodes[0].meta["val"].dtype in _NARROW:
            compiler.keep_eager(node)
