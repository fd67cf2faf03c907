"""tanh in plain arithmetic, for compiled steps on a CPU.

Inductor's form calls a library function that takes several times as long. This ratio of
polynomials is a minimax fit, whose relative error in float32 is under 4e-7.
"""

from functools import reduce
from typing import Any

import torch
from torch import fx

from treadle.compile.internals.compiler import pointwise

# From here on, tanh is 1 in float32.
_REACH = 9.0
# tanh is `x * P(x²) / Q(x²)`. These are P and Q, from the highest power down.
_ABOVE = (1.3419453e-08, 2.0660991e-05, 0.0034989796, 0.13383967, 1.0)
_BELOW = (7.804577e-07, 0.00032910114, 0.025890144, 0.4671729, 1.0)


def replace_tanh(graph: fx.Graph) -> None:
    """Have each float32 tanh computed by `rational_tanh`."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
        if (x := node.all_input_nodes[0].meta["val"]).dtype == torch.float32 and x.is_cpu:
            node.target = pointwise(rational_tanh)


def rational_tanh(x: Any, ops: Any) -> Any:
    """Return tanh, where `ops` has `constant`, `minimum` and `maximum`."""

    def number(value: float) -> Any:
        return ops.constant(value, torch.float32)

    def within(x: Any, limit: float) -> Any:
        return ops.minimum(ops.maximum(x, number(-limit)), number(limit))

    def polynomial(coefficients: tuple[float, ...]) -> Any:
        return reduce(lambda total, next_: total * square + next_, map(number, coefficients))

    x = within(x, _REACH)
    square = x * x
    # Rounding must not carry it past 1, where its slope would change sign.
    return within(x * polynomial(_ABOVE) / polynomial(_BELOW), 1.0)
