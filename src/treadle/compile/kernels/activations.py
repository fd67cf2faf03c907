"""Activations in cheaper terms, for compiled steps on a CPU.

An exponential takes a fifth of the time of the vectorised `log1p` or `tanh` that torch's own forms
call. Each of these needs one exponential, and is as near the truth as torch's in float32.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from treadle.compile.kernels.gelu import polynomial

aten = torch.ops.aten
# The series of `2 * atanh(z) / z` in z², from the highest power down.
_ATANH = tuple(2 / odd for odd in range(13, 0, -2))
# From here on, Mish is the identity in float32.
_MISH_REACH = 20.0


def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    scaled = x * beta
    return torch.where(scaled > threshold, x, (scaled.relu() + _softplus_excess(scaled)) / beta)


def log_sigmoid_forward(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the value, and the buffer from which torch finds the slope."""
    return x.clamp_max(0) - _softplus_excess(x), (-x.abs()).exp()


def _softplus_excess(x: Tensor) -> Tensor:
    """Return `log(1 + exp(-|x|))`, which is `2 * atanh(z)` for a `z` of at most a third."""
    small = (-x.abs()).exp()
    z = small / (small + 2)
    return z * polynomial(_ATANH, z * z)


def mish(x: Tensor) -> Tensor:
    _, above = _mish_terms(x)
    return x * (above / (above + 2))


def mish_backward(gradient: Tensor, x: Tensor) -> Tensor:
    power, above = _mish_terms(x)
    share = 1 / (above + 2)
    rise = 4 * x.clamp_max(_MISH_REACH) * (power * (power + 1) * share)
    return gradient * ((above + rise) * share)


def _mish_terms(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `exp(x)`, and the `n` for which `tanh(softplus(x))` is `n / (n + 2)`."""
    power = x.clamp_max(_MISH_REACH).exp()
    return power, power * (power + 2)


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def decomposition(first: Tensor, *rest: Any, **options: Any) -> Any:
        return function(first, *rest, **options) if first.dtype == torch.float32 else NotImplemented

    return decomposition


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    getattr(aten, each.__name__).default: _in_float32(each)
    for each in (softplus, log_sigmoid_forward, mish, mish_backward)
}
