"""Data augmentation of training batches, on the device: `Augment` and `Mixup`."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.data import batch_length
from treadle.data.mixed import Mixed
from treadle.errors import DataError, ModelError, SettingError
from treadle.nested import leaves, map_leaves
from treadle.protocols import Task
from treadle.transforms.batch_transform import BatchTransform

REGRESSION_FUNCTIONS = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss)
REGRESSION_MODULES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss)


class Augment(BatchTransform):
    """Apply an augmentation to each training batch. Evaluation and prediction are unaffected.

    Args:
        function: A function or module that takes a batch's inputs (a tensor, a tuple or a dict)
            and returns them augmented. It compiles without a graph break if it uses torch's RNG
            and does not branch on a random value.
        whole_batch: Whether it takes and returns the whole batch, target included.

    >>> flip = Augment(lambda images: images.flip(-1))
    >>> flip.on_batch((torch.tensor([[1, 2]]), torch.tensor([0])), training=True)
    (tensor([[2, 1]]), tensor([0]))
    """

    def __init__(self, function: Callable[[Any], Any], *, whole_batch: bool = False) -> None:
        if not callable(function) or isinstance(function, type):
            raise SettingError(f"Augment needs a function or a module, but got {function!r:.60}.")
        self.function = function
        self.whole_batch = whole_batch

    def attach(self, model: nn.Module, task: Task) -> None:
        super().attach(model, task)
        if isinstance(self.function, nn.Module):
            self.function.to(next(model.parameters()).device)

    def on_batch(self, batch: Any, training: bool) -> Any:
        if not training:
            return batch
        inputs, target = (batch, None) if self.whole_batch else self._split(batch)
        changed = self.function(inputs)
        if changed is None:
            raise ModelError("Augment's function returned None. Return the augmented inputs.")
        return changed if self.whole_batch else self._join(batch, changed, target)


class Mixup(BatchTransform):
    """Train on convex combinations of pairs of samples from a batch (Zhang et al., 2018).

    One mixing coefficient, lambda, is drawn per batch. Under torch's regression losses the targets
    are mixed too. Any other loss is computed against both targets and then mixed, which respects
    class weights, `ignore_index` and label smoothing; training metrics use the dominant target.

    Args:
        alpha: Lambda is drawn from Beta(alpha, alpha). The higher, the more even the mix.

    The larger coefficient goes to the sample itself. The regression losses are MSE, L1, smooth L1,
    Huber and Poisson. It refuses inputs that are not floating, a task of your own, and a model that
    computes its own loss.

    >>> import treadle as td
    >>> trainer = td.Trainer(nn.Linear(2, 3), F.cross_entropy, callbacks=[Mixup(0.2)])
    >>> _ = trainer.fit((torch.randn(6, 2), [0, 1, 2, 0, 1, 2]), progress=False)
    """

    order = 10  # After scaling and augmentation, which expect unmixed samples.

    def __init__(self, alpha: float = 0.4) -> None:
        if not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
            raise SettingError(f"alpha={alpha!r} must be a number above 0, such as 0.4.")
        self.alpha = float(alpha)
        self._blends_targets = False

    def attach(self, model: nn.Module, task: Task) -> None:
        super().attach(model, task)
        function = getattr(getattr(task, "loss", None), "function", None)
        if function is None or not hasattr(task, "split"):
            raise SettingError(
                "Mixup needs a loss of a prediction and a target, as in td.Trainer(model, loss). "
                "With a task of your own, or a model that computes its loss, mix in the task."
            )
        plain = getattr(function, "func", function)
        self._blends_targets = plain in REGRESSION_FUNCTIONS or type(plain) in REGRESSION_MODULES

    def on_batch(self, batch: Any, training: bool) -> Any:
        if not training:
            return batch
        inputs, target = self._split(batch)
        if target is None:
            raise DataError("Mixup needs data of the form (inputs, target), but found no target.")
        device = self._device(inputs)
        lam = draw_lambda(self.alpha, (), device)
        permutation = torch.rand(batch_length(batch), device=device).argsort()

        def mix(values: Tensor) -> Tensor:
            return lam * values + (1 - lam) * values[permutation]

        if self._blends_targets:
            target = map_leaves(mix, target)
        else:
            target = Mixed(target, map_leaves(lambda values: values[permutation], target), lam)
        return self._join(batch, map_leaves(mix, inputs), target)

    def _device(self, inputs: Any) -> torch.device:
        """Check that the inputs can be mixed, and return their device."""
        tensors = leaves(inputs)
        others = [tensor.dtype for tensor in tensors if not tensor.is_floating_point()]
        if others or not tensors:
            raise DataError(
                f"Mixup needs floating inputs, but found {others[0] if others else 'no tensor'}. "
                "Add td.Standardize() for integer images. Token ids cannot be mixed."
            )
        return tensors[0].device


def draw_lambda(alpha: float, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the larger of `x` and `1 - x`, for `x` drawn from Beta(alpha, alpha).

    A symmetric Beta is a function of a Student's t, which the polar method computes from two
    uniform draws without rejection. So it compiles to plain arithmetic.
    """
    radius, angle = torch.rand(2, *shape, device=device).unbind()
    odds = torch.expm1(-radius.log() / alpha) * torch.cos(2 * math.pi * angle).square()
    return 0.5 + 0.5 * torch.rsqrt(1 + 1 / odds)
