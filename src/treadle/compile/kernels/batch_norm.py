"""BatchNorm for images and sequences on a CPU, in which each thread reads only its own samples.

A convolution gives each thread some of the samples. Inductor would share a sum over the batch by
channel, so that each thread read what another had just written, or leave it all to one thread.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.compile.kernels.fx_helpers import stored


def _applies(inputs: Tensor, training: bool) -> bool:
    return training and inputs.ndim > 2 and inputs.dtype in (torch.float32, torch.float64)


def _count(inputs: Tensor) -> int:
    return math.prod(inputs.shape[2:], start=inputs.shape[0])


def _total(values: Tensor) -> Tensor:
    """Sum each channel, a sample at a time."""
    return values.sum(list(range(2, values.ndim))).sum(0)


def _spread(channels: Tensor, inputs: Tensor) -> Tensor:
    """Return a number for each channel, computed once, in a shape that broadcasts."""
    return stored(channels).view(-1, *[1] * (inputs.ndim - 2))


def batch_norm(
    inputs: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """Return the output, the batch's mean and inverse std, and the new running statistics."""
    if not _applies(inputs, training):
        return NotImplemented
    count = _count(inputs)
    # One pass finds both moments about the first sample's mean. That is within sqrt(samples)
    # deviations of the batch's, so little cancels however far the data is from zero.
    guess = _total(inputs[:1]) / _count(inputs[:1])
    offsets = inputs - _spread(guess, inputs)
    drift = _total(offsets) / count
    variance = (_total(offsets * offsets) / count - drift * drift).clamp_min(0)
    mean, inverse = guess + drift, (variance + eps).rsqrt()
    scale = inverse if weight is None else inverse * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    return (
        inputs * _spread(scale, inputs) + _spread(shift, inputs),
        mean,
        inverse,
        momentum * mean + (1 - momentum) * running_mean,
        momentum * (variance * count / (count - 1)) + (1 - momentum) * running_variance,
    )


def batch_norm_backward(
    gradient: Tensor,
    inputs: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    mean: Tensor,
    inverse: Tensor,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Any:
    """Return the gradients of the inputs, the weight and the bias."""
    if not _applies(inputs, training):
        return NotImplemented
    count = _count(inputs)
    centred = inputs - _spread(mean, inputs)
    of_bias, of_weight = _total(gradient), _total(gradient * centred) * inverse
    explained = centred * _spread(of_weight * inverse / count, inputs)
    rest = gradient - explained - _spread(of_bias / count, inputs)
    of_inputs = rest * _spread(inverse if weight is None else inverse * weight, inputs)
    return of_inputs, of_weight if wanted[1] else None, of_bias if wanted[2] else None
