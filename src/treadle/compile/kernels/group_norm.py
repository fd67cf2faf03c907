"""GroupNorm and InstanceNorm on a CPU, as sums over each channel, which suit any layout.

Inductor's own sum over a group, in channels-last memory, reads a few cells of each vector.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.compile.kernels.channels_last import like
from treadle.compile.kernels.fx_helpers import stored


def _applies(inputs: Tensor) -> bool:
    return inputs.ndim > 2 and inputs.dtype in (torch.float32, torch.float64)


def _means(values: Tensor) -> Tensor:
    """Return the mean of each channel of each sample."""
    return values.mean(list(range(2, values.ndim)))


def _of_groups(channels: Tensor, groups: int) -> Tensor:
    return channels.unflatten(1, (groups, -1)).mean(2)


def _of_channels(groups: Tensor, channels: int) -> Tensor:
    return groups[:, :, None].expand(-1, -1, channels // groups.shape[1]).flatten(1)


def _spread(channels: Tensor, inputs: Tensor) -> Tensor:
    """Return a number for each sample and channel, computed once, in a shape to broadcast."""
    return stored(channels)[(..., *[None] * (inputs.ndim - 2))]


def group_norm(
    inputs: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    samples: int,
    channels: int,
    places: int,
    groups: int,
    eps: float,
) -> Any:
    """Return the output, and each group's mean and inverse std."""
    if not _applies(inputs):
        return NotImplemented
    centres = _means(inputs)
    within = _means((inputs - centres[(..., *[None] * (inputs.ndim - 2))]).square())
    mean = _of_groups(centres, groups)
    between = (centres - _of_channels(mean, channels)).square()
    inverse = (_of_groups(within + between, groups) + eps).rsqrt()
    scale = _of_channels(inverse, channels) * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - _of_channels(mean, channels) * scale
    return like(inputs, inputs * _spread(scale, inputs) + _spread(shift, inputs)), mean, inverse


def group_norm_backward(
    gradient: Tensor,
    inputs: Tensor,
    mean: Tensor,
    inverse: Tensor,
    weight: Tensor | None,
    samples: int,
    channels: int,
    places: int,
    groups: int,
    wanted: Sequence[bool],
) -> Any:
    """Return the gradients of the inputs, the weight and the bias."""
    if not _applies(inputs):
        return NotImplemented
    centred = inputs - _spread(_of_channels(mean, channels), inputs)
    inverse, factor = _of_channels(inverse, channels), 1 if weight is None else weight
    of_bias, of_weight = _means(gradient), _means(gradient * centred) * inverse
    level, slope = (
        _of_channels(_of_groups(each * factor, groups), channels) * inverse
        for each in (of_bias, of_weight)
    )
    explained = centred * _spread(slope * inverse, inputs) + _spread(level, inputs)
    of_inputs = like(inputs, gradient * _spread(inverse * factor, inputs) - explained)
    found = of_inputs, of_weight.sum(0) * places, of_bias.sum(0) * places
    return tuple(each if asked else None for each, asked in zip(found, wanted, strict=True))


def instance_norm(
    inputs: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    from_inputs: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Any:
    """Normalise each channel as a group. torch would merge the channels with the samples."""
    tracks = running_mean is not None or running_variance is not None
    if tracks or not (from_inputs and _applies(inputs)):
        return NotImplemented
    return torch.group_norm(inputs, inputs.shape[1], weight, bias, eps)
