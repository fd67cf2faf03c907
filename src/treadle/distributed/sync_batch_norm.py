"""Synchronised BatchNorm on any device; torch's own `SyncBatchNorm` needs a GPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from treadle.errors import SettingError
from treadle.model.overrides import Forwards
from treadle.process_group import Group

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class SyncedBatchNorm:
    """Normalises by the statistics of all ranks' shards together.

    Attributes:
        forwards: The forward pass for each BatchNorm layer of the model.
        counts: Whether this rank's current batch is real, and not a dummy batch.
    """

    def __init__(self, model: nn.Module, group: Group, wanted: bool) -> None:
        kinds = BATCH_NORMS if wanted else nn.SyncBatchNorm
        layers = [module for module in model.modules() if isinstance(module, kinds)]
        plain = {kind.forward for kind in BATCH_NORMS}
        if odd := [type(layer).__name__ for layer in layers if type(layer).forward not in plain]:
            raise SettingError(
                f"{odd[0]} has a forward of its own, which synchronised BatchNorm would "
                "replace. Build it around a plain BatchNorm layer, or leave out sync_batch_norm."
            )
        self.forwards: Forwards = {layer: partial(self._normalise, layer) for layer in layers}
        self.counts = True
        self._group = group

    def _normalise(self, layer: Any, inputs: Tensor) -> Tensor:
        if not layer.training and layer.running_mean is not None:
            return type(layer).forward(layer, inputs)
        values = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
        variance, mean = torch.var_mean(values, [0, *range(2, values.ndim)], correction=0)
        variance, mean = variance.double(), mean.double()
        own = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
        own = own * (values.numel() // values.shape[1] * self.counts)
        count, total, squares = _AllReduce.apply(own, self._group)
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        if layer.training and layer.running_mean is not None:
            _update_running_stats(layer, mean, variance * count / (count - 1).clamp(min=1))
        shape = (-1, *[1] * (values.ndim - 2))
        scale = (variance + layer.eps).rsqrt().to(values.dtype)
        scale = scale if layer.weight is None else scale * layer.weight
        values = (values - mean.to(values.dtype).view(shape)) * scale.view(shape)
        return (values if layer.bias is None else values + layer.bias.view(shape)).to(inputs.dtype)


@torch.no_grad()
def _update_running_stats(layer: Any, mean: Tensor, variance: Tensor) -> None:
    layer.num_batches_tracked += 1
    momentum = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
    layer.running_mean.lerp_(mean.to(layer.running_mean), momentum)
    layer.running_var.lerp_(variance.to(layer.running_var), momentum)


class _AllReduce(torch.autograd.Function):
    """A differentiable all-reduce, through which each rank's loss reaches the others' inputs."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Group) -> Tensor:
        context.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        group.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradients[0], context.group), None
