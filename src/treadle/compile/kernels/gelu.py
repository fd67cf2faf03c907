"""GELU in plain float32 arithmetic, for compiled steps on a CPU.

Inductor's form calls an exponential once for the value and twice for the slope, and each call
empties the vector registers. These ratios of polynomials are minimax fits, whose error in float32
is that of torch's own kernels: under 4e-7. The "tanh" form needs only a sigmoid.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Beyond this distance from zero, both curves are within 4e-8 of a step.
_REACH = 6.0
# Each curve is `0.5 + x * P(x²) / Q(x²)`. These are P and Q, from the highest power down.
_NORMAL_DISTRIBUTION = (
    (2.0155287e-08, 6.5137247e-06, 0.00019914345, 0.0048628775, 0.036877286, 0.39894214),
    (1.1331763e-06, 8.3081635e-05, 0.002057429, 0.030377062, 0.2591021, 1.0),
)
_SLOPE = (
    (1.908788e-07, 3.5850302e-05, 2.4200446e-05, 0.014209104, -0.030742593, 0.7978845),
    (8.887283e-06, 0.00019352521, 0.003528778, 0.041065, 0.29480672, 1.0),
)
# In the "tanh" form, `(1 + tanh(u)) / 2` is the sigmoid of `2 * u`, which has these terms in x.
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def gelu(inputs: Tensor, *, approximate: str = "none") -> Any:
    """Decompose `aten.gelu`."""
    if inputs.dtype != torch.float32:
        return NotImplemented
    if approximate == "tanh":
        return inputs * _logistic(inputs)
    return inputs * _rising(inputs, *_NORMAL_DISTRIBUTION)


def gelu_backward(gradient: Tensor, inputs: Tensor, *, approximate: str = "none") -> Any:
    """Decompose `aten.gelu_backward`."""
    if inputs.dtype != torch.float32:
        return NotImplemented
    if approximate == "tanh":
        level, steepness = _logistic(inputs), _LINEAR + 3 * _CUBIC * (inputs * inputs)
        return gradient * (level + inputs * level * (1 - level) * steepness)
    return gradient * _rising(inputs, *_SLOPE)


def _logistic(x: Tensor) -> Tensor:
    return (x * (_LINEAR + _CUBIC * (x * x))).sigmoid()


def _rising(x: Tensor, above: Sequence[float], below: Sequence[float]) -> Tensor:
    square = x * x
    near = x * polynomial(above, square) / polynomial(below, square) + 0.5
    return torch.where(square > _REACH**2, (x > 0).to(x.dtype), near)


def polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total
