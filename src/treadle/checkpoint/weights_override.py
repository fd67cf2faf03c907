"""Evaluate and predict with saved weights, leaving the model's own alone."""

import sys

from torch import Tensor, nn

from treadle.checkpoint.weights import Source, match_weights
from treadle.distributed.dtensor import sharded_like
from treadle.protocols import Transform


class WeightsOverride(Transform):
    """Offers `source` as the evaluation weights. It comes last, and so overrides any average."""

    order = sys.maxsize

    def __init__(self, model: nn.Module, source: Source) -> None:
        weights, _ = match_weights(model, source)
        own = dict(model.named_parameters()) | dict(model.named_buffers())
        # Copies, since a model may write to its buffers even in eval mode.
        self._weights = {
            name: sharded_like(weights[name], tensor).to(tensor.device, tensor.dtype, copy=True)
            for name, tensor in own.items()
            if name in weights
        }

    def evaluation_weights(self) -> dict[str, Tensor]:
        return self._weights
