"""Layers for time series of shape `(batch, time, channels)`: `RevIN` and `Patches`.

They are modules, and so part of the model: they are saved and exported with it, and its loss and
predictions stay in the data's units.
"""

from typing import Any

from torch import Tensor, nn

from treadle.errors import ModelError
from treadle.optim import checks


class RevIN(nn.Module):
    """Reversible instance normalisation (Kim et al., 2022), without affine parameters.

    It normalises each window by its own mean and standard deviation, runs `model`, and
    denormalises the output.

    Args:
        model: Maps `(batch, time, channels)` to `(batch, any time, channels)`. Further arguments
            are passed on unchanged. The channel axis may be absent from both shapes.
        channels: The input channels that the output's channels forecast, if not all of them.
        epsilon: Added to the variance, for windows that are constant.

    >>> import torch
    >>> RevIN(nn.ReLU())(torch.tensor([[10.0, 30.0]]))
    tensor([[20., 30.]])
    """

    def __init__(
        self, model: nn.Module, *, channels: list[int] | None = None, epsilon: float = 1e-5
    ) -> None:
        super().__init__()
        self.model = model
        self.channels = channels
        self.epsilon = epsilon

    def forward(self, series: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        mean = series.mean(1, keepdim=True)
        centred = series - mean
        std = (centred.square().mean(1, keepdim=True) + self.epsilon).sqrt()
        output = self.model(centred / std, *arguments, **keywords)
        if self.channels is not None:
            mean, std = mean[:, :, self.channels], std[:, :, self.channels]
        found = tuple(output.shape) if isinstance(output, Tensor) else ()
        if len(found) != mean.ndim or found[2:] != mean.shape[2:]:
            wanted = ", ".join(["batch", "time", *map(str, mean.shape[2:])])
            raise ModelError(
                f"RevIN needs an output of shape ({wanted}), but the model returned "
                f"{found or type(output).__name__}. If it forecasts only some of the input's "
                "channels, name them with channels=[...]."
            )
        return output * std + mean

    def extra_repr(self) -> str:
        return f"channels={self.channels}, epsilon={self.epsilon}"


class Patches(nn.Module):
    """Split `(batch, time, channels)` into patches: `(batch, channels, patches, length)`.

    The last patch ends with the latest value, and the oldest values that fill no patch are
    dropped. The channel axis may be absent from both shapes.

    Args:
        length: Time steps in a patch.
        stride: Time steps from one patch to the next. By default `length`, so that none overlap.

    >>> import torch
    >>> Patches(3, 2)(torch.arange(6)[None])
    tensor([[[1, 2, 3],
             [3, 4, 5]]])
    """

    def __init__(self, length: int, stride: int | None = None) -> None:
        super().__init__()
        self.length = checks.count("length", length, low=1)
        self.stride = self.length if stride is None else checks.count("stride", stride, low=1)

    def count(self, time: int) -> int:
        """Return the number of patches in a series of `time` steps."""
        if time < self.length:
            raise ModelError(
                f"A series of {time} values holds no patch of {self.length}. Put time in axis 1, "
                "or use shorter patches."
            )
        return (time - self.length) // self.stride + 1

    def forward(self, series: Tensor) -> Tensor:
        covered = (self.count(series.shape[1]) - 1) * self.stride + self.length
        return series[:, -covered:].movedim(1, -1).unfold(-1, self.length, self.stride)

    def extra_repr(self) -> str:
        return f"length={self.length}, stride={self.stride}"
