"""Gradient clipping, by norm or by value."""

from torch import Tensor

from treadle.optim import checks
from treadle.protocols import Transform


class ClipNorm(Transform):
    """Clip the gradients to a global 2-norm of `limit`, like torch's `clip_grad_norm_`.

    `Trainer(clip=1.0)` is short for `Trainer(clip=td.ClipNorm(1.0))`.

    Args:
        limit: The maximum norm of an update's accumulated, unscaled gradients.

    >>> import torch
    >>> ClipNorm(1.0).on_gradients({"w": torch.tensor([3.0, 4.0])}, torch.tensor(5.0))
    {'w': tensor([0.6000, 0.8000])}
    """

    order = 100

    def __init__(self, limit: float) -> None:
        self.limit = checks.positive("clip", limit)

    def on_gradients(self, gradients: dict[str, Tensor], norm: Tensor) -> dict[str, Tensor]:
        factor = (self.limit / (norm + 1e-6)).clamp(max=1.0)
        return {name: gradient * factor for name, gradient in gradients.items()}

    def __repr__(self) -> str:
        return f"ClipNorm({self.limit})"


class ClipValue(Transform):
    """Clamp each element of the gradients, like torch's `clip_grad_value_`. Pass it as `clip`.

    Args:
        limit: The maximum absolute value.

    >>> import torch
    >>> ClipValue(3.5).on_gradients({"w": torch.tensor([3.0, -4.0])}, torch.tensor(5.0))
    {'w': tensor([ 3.0000, -3.5000])}
    """

    order = 100

    def __init__(self, limit: float) -> None:
        self.limit = checks.positive("ClipValue's limit", limit)

    def on_gradients(self, gradients: dict[str, Tensor], norm: Tensor) -> dict[str, Tensor]:
        return {name: self._clamp(gradient) for name, gradient in gradients.items()}

    def _clamp(self, gradient: Tensor) -> Tensor:
        if not gradient.is_sparse:
            return gradient.clamp(-self.limit, self.limit)
        gradient = gradient.coalesce().clone()
        gradient.values().clamp_(-self.limit, self.limit)
        return gradient

    def __repr__(self) -> str:
        return f"ClipValue({self.limit})"
