"""The estimators' task: a loss with optional sample weights."""

import inspect
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from treadle.copies import deep_copy
from treadle.errors import ModelError, SettingError
from treadle.metrics.accumulator import Scores
from treadle.model.task_modules import TaskModules
from treadle.protocols import Output
from treadle.sklearn.table_network import TableNetwork
from treadle.tasks.losses import unreduced, wrap_loss

Loss = tuple[Tensor, Tensor | int | None, Literal["mean", "sum"]]


class Objective:
    """Scores batches of `(features, target)` or `(features, target, weights)`.

    Weights have a mean of 1 over the whole set, and are not renormalized in each batch: that
    would underweight a rare class in every batch that has it.

    Args:
        loss: Called as torch's functional losses are.
        outputs: How many values the module must return for each row.
        exclusive: Whether they are logits of exclusive classes. One logit then suffices for two.
        scores: What the outputs are, for metrics.

    Attributes:
        units: The scale and the mean that restore a scaled target, for metrics.
    """

    scores: Scores = "values"  # An older pickle lacks it.
    units: Tensor | None = None

    def __init__(
        self, loss: Callable[..., Tensor], outputs: int, exclusive: bool, scores: Scores
    ) -> None:
        self.scores = scores
        self.loss = loss
        self.unreduced = unreduced(loss) if _has_reduction(loss) else None
        self.outputs = outputs
        self.exclusive = exclusive
        self._known = wrap_loss(loss)

    def placed(self, device: torch.device, dtype: torch.dtype) -> "Objective":
        """Return a copy for a model of this device and dtype. The user's loss is unchanged."""
        own = deep_copy(self.loss) if TaskModules(self.loss, nn.Module()).roots else self.loss
        loss = wrap_loss(own)
        loss.to(device, torch.promote_types(dtype, torch.float32))
        placed = Objective(loss.function, self.outputs, self.exclusive, self.scores)
        if self.units is not None:  # MPS has no float64.
            placed.units = self.units.to(device, torch.float32 if device.type == "mps" else None)
        return placed

    def __call__(self, model: Any, batch: Any) -> Output:
        if not (isinstance(model, TableNetwork) and model.training):
            scores = self.predict(model, batch)
            return self._output(self._loss(scores, *batch[1:]), scores, batch[1])
        # Each head is trained alone. To train their mean would let them fit each other's errors.
        each = model.each_head(batch[0])
        repeated = (torch.cat([part] * len(each)) for part in batch[1:])
        loss, count, reduction = self._loss(each.flatten(0, 1), *repeated)
        loss = loss / len(each) if reduction == "sum" else loss
        return self._output((loss, count, reduction), each.detach().mean(0), batch[1])

    def _output(self, loss: Loss, scores: Tensor, target: Tensor) -> Output:
        if self.units is not None:
            scale, mean = self.units
            scores, target = scores * scale + mean, target * scale + mean
        return Output(*loss, prediction=scores, target=target)

    def _loss(self, scores: Tensor, target: Tensor, weights: Tensor | None = None) -> Loss:
        if weights is None:
            loss, count, _ = self._known(scores, target)
            return loss, count, "sum" if self._known.summed else "mean"
        if self.unreduced is None:
            raise SettingError(
                "Weights need the loss of each row. Give the loss an argument `reduction`, and "
                "when that is 'none', return them."
            )
        terms = self.unreduced(scores, target).reshape(len(target), -1)
        return (terms * weights[:, None]).mean(), len(target), "mean"

    def predict(self, model: Any, batch: Any) -> Tensor:
        """Return the module's output, of shape `(rows, outputs)`."""
        features = batch[0]
        scores = model(features)
        if isinstance(scores, (tuple, list)):
            scores = scores[0]
        if not isinstance(scores, Tensor):
            raise ModelError(f"The module returned a {type(scores).__name__}. Return a tensor.")
        rows = features.shape[0]
        if scores.shape == (rows, self.outputs):
            return scores
        if scores.squeeze().shape == tuple(size for size in (rows, self.outputs) if size != 1):
            return scores.reshape(rows, self.outputs)
        if self.exclusive and self.outputs == 2 and scores.numel() == rows:
            scores = scores.reshape(rows, 1)
            return torch.cat([torch.zeros_like(scores), scores], 1)
        raise ModelError(
            f"The module's output has shape {tuple(scores.shape)}, but y calls for "
            f"{(rows, self.outputs)}. Give the last layer {self.outputs} outputs, or give the "
            "module's class an argument `n_outputs`, which is then filled in."
        )


def _has_reduction(loss: Any) -> bool:
    if isinstance(loss, nn.Module) and hasattr(loss, "reduction"):
        return True
    return "reduction" in inspect.signature(loss).parameters
