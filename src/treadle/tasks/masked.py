"""Self-supervised pretraining by masked reconstruction of a time series' patches."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.errors import DataError, ModelError, SettingError
from treadle.optim import checks
from treadle.protocols import Output, Stateful
from treadle.tasks.any_loss import LossFunction
from treadle.tasks.losses import TorchLoss, wrap_loss
from treadle.weighting.weighted import LossTask, Outputs, with_terms_summed


class MaskedReconstruction(LossTask, Stateful):
    """A task that masks random patches of a time series, and scores the output on those alone.

    The model takes `(batch, time, channels)` or `(batch, time)`, and returns the same shape. Each
    channel of each sample has its own mask. Patches are counted back from the latest value, as
    `td.Patches` cuts them. If the batch is a tuple, its first item is the series and the rest is
    ignored.

    Args:
        patch_length: The time steps in a patch.
        ratio: The fraction of patches to mask. At least one is masked, and at least one visible.
        loss: Compares the masked values, `(batch, masked patches, patch_length, channels)`.
        fill: The value that replaces masked ones. By default the mean of the channel's visible
            values, which leaks nothing and which `td.RevIN` turns into zero.

    >>> task = MaskedReconstruction(2, ratio=0.5, fill=0.0)
    >>> output = task(torch.nn.Identity(), torch.full((1, 8), 3.0))
    >>> output.loss, output.weight
    (tensor(9.), 4)
    """

    def __init__(
        self,
        patch_length: int,
        ratio: float = 0.4,
        *,
        loss: LossFunction = F.mse_loss,
        fill: float | None = None,
    ) -> None:
        if not isinstance(ratio, float) or not 0 < ratio < 1:
            raise SettingError(f"ratio={ratio!r} must be a fraction between 0 and 1.")
        self.patch_length = checks.count("patch_length", patch_length, low=1)
        self.ratio = ratio
        self.loss = loss
        self.fill = fill
        self._loss = wrap_loss(loss)
        self.declares = isinstance(self._loss, TorchLoss)

    def outputs(self, model: Any, batch: Any, /, **model_kwargs: Any) -> Outputs:
        series = batch[0] if isinstance(batch, tuple) else batch
        self._check(series)
        count = series.shape[1] // self.patch_length
        spare = series.shape[1] - count * self.patch_length
        patches = series[:, spare:].unflatten(1, (count, self.patch_length))
        # The same number is masked everywhere, so that shapes are static.
        masked_count = min(max(round(self.ratio * count), 1), count - 1)
        noise = torch.rand(patches[:, :, :1].shape, device=series.device)
        indices = noise.argsort(1)[:, :masked_count]
        masked = torch.zeros_like(noise, dtype=torch.bool).scatter(1, indices, True)
        masked = masked.expand_as(patches).flatten(1, 2)
        if spare:
            masked = torch.cat([torch.zeros_like(masked[:, :spare]), masked], 1)

        fill: Any = self.fill
        if fill is None:
            visible = series.shape[1] - masked_count * self.patch_length
            fill = torch.where(masked, 0, series).sum(1, keepdim=True) / visible
        result = model(torch.where(masked, fill, series), **model_kwargs)
        if not isinstance(result, Tensor) or result.shape != series.shape:
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ModelError(
                f"The model must return a series of shape {tuple(series.shape)}, but returned "
                f"{found}. Give it a head that maps each patch to its values."
            )

        indices = indices.expand(-1, -1, *patches.shape[2:])
        precise = torch.promote_types(result.dtype, torch.float32)
        prediction = result[:, spare:].reshape(patches.shape).gather(1, indices).to(precise)
        return prediction, patches.gather(1, indices)

    def score(self, outputs: Outputs) -> Output:
        prediction = outputs[0]
        loss, weight, target = self._loss(*outputs)
        output = Output(loss, weight, "sum" if self._loss.summed else "mean", prediction, target)
        return with_terms_summed(output)

    def sample_losses(self, output: Output) -> Tensor | None:
        """Return each sample's loss in `output`, or `None` unless the loss is a torch built-in."""
        return self._loss.of_samples(output.prediction, output.target, output.reduction == "sum")

    def state_dict(self) -> dict[str, Any]:
        return dict(self._loss.learnt)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loss.learnt = dict(state)

    def _check(self, series: Any) -> None:
        if not isinstance(series, Tensor) or not series.is_floating_point():
            found = series.dtype if isinstance(series, Tensor) else type(series).__name__
            raise DataError(f"MaskedReconstruction needs a tensor of floats, but found {found}.")
        if series.ndim < 2 or series.shape[1] < 2 * self.patch_length:
            raise DataError(
                f"The batch has shape {tuple(series.shape)}, so axis 1 has fewer than two patches "
                f"of {self.patch_length}. Pass (batch, time, channels), or use shorter patches."
            )
