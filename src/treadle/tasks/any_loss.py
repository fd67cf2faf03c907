"""Wrap a user's loss function, adapting the target's dtype and shape only where it must."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from treadle.data.batch_ops import differentiable
from treadle.data.rounding import check_float32_cast
from treadle.internals.tracing import is_tracing
from treadle.metrics.accumulator import Scores
from treadle.nested import leaves, map_leaves
from treadle.tasks.inspection import (
    BroadcastDetector,
    ClassTargets,
    WouldBroadcast,
    differ_by_a_column,
)
from treadle.undo import Undo

LossFunction = Callable[..., Any]  # Returns a tensor, or a dict of terms.
NARROW_INTEGERS = (torch.int8, torch.int16, torch.int32)


def is_zero(loss: Any) -> bool:
    """Return whether a loss is zero, in all its terms."""
    return all(bool(torch.as_tensor(term == 0).all()) for term in leaves(loss) or [loss])


class Loss:
    """Any function of a prediction and a target. `treadle.weighting` finds its normalizer.

    Attributes:
        scores: What it uses the prediction as, if that is known.
        takes_model_type: Whether a partial's tensors must have the prediction's dtype.
        learnt: What eager calls showed, for compiled calls and checkpoints: the number of classes,
            whether it broadcasts, whether it accepts float64 targets, and how a torch loss inside
            it uses the target.
    """

    scores: Scores | None = None
    takes_model_type = False

    def __init__(self, function: LossFunction) -> None:
        self.function = function
        self.learnt: dict[str, Any] = {}
        self._dtype = torch.float64

    @property
    def summed(self) -> bool:
        """Whether it is known to be a sum."""
        return False

    @property
    def ignore_index(self) -> int | None:
        """The target value that it ignores, if that is known yet."""
        index: int | None = self.learnt.get("wrapped", {}).get("ignore_index")
        return index

    @property
    def shifts(self) -> bool:
        """Whether it scores each position of a sequence on the next token."""
        return bool(self.learnt.get("wrapped", {}).get("shifted"))

    def to(self, device: torch.device, dtype: torch.dtype) -> None:
        """Move the loss's own tensors, such as class weights, to match the predictions."""

        def move(tensor: Tensor) -> Tensor:
            if self.takes_model_type and tensor.is_floating_point():
                return tensor.to(device, dtype)
            return tensor if tensor.requires_grad else tensor.to(device)

        function, self._dtype = self.function, dtype
        if isinstance(function, nn.Module):
            function.to(device, dtype)
        elif isinstance(function, partial):
            given = leaves(function.keywords)
            # Rebuild only if needed: the user may change a list or dict among them in place.
            if self.takes_model_type or any(tensor.device != device for tensor in given):
                keywords = map_leaves(move, function.keywords)
                self.function = partial(function.func, *function.args, **keywords)

    def __call__(self, prediction: Any, target: Any) -> tuple[Tensor, Tensor | int | None, Any]:
        """Return the loss, its weight if that is known, and the target as used."""
        if target is None:
            return self.function(prediction), None, None
        if isinstance(target, Tensor) and target.dtype in NARROW_INTEGERS:
            target = target.long()  # It may pass them on to a class-index loss.
        if differ_by_a_column(prediction, target):
            if "broadcasts" not in self.learnt and not is_tracing():
                undo = Undo([self.function, prediction, target], prediction.device)
                try:
                    with BroadcastDetector(prediction, target) as detector:
                        loss, target = self._call(prediction, target)
                    if detector.met:
                        self.learnt["broadcasts"] = False
                    return loss, None, target
                except WouldBroadcast:
                    undo.restore()
                    self.learnt["broadcasts"] = True
            if self.learnt.get("broadcasts"):
                target = target.reshape(prediction.shape)
        loss, target = self._call(prediction, target)
        return loss, None, target

    def _call(self, prediction: Any, target: Any) -> tuple[Tensor, Any]:
        if self._dtype != torch.float64 and any(t.dtype == torch.float64 for t in leaves(target)):
            if "float64" not in self.learnt and not is_tracing():
                works = self._works_on(prediction, target)
                for tensor in () if works else leaves(target):
                    check_float32_cast(tensor, "The target", "call .float() on it inside the loss")
                self.learnt["float64"] = works
            if not self.learnt.get("float64"):
                target = map_leaves(self._narrowed, target)
        unseen = "wrapped" not in self.learnt and not is_tracing()
        if not (unseen and isinstance(target, Tensor) and target.dtype == torch.int64):
            return self.function(prediction, target), target
        with ClassTargets(target) as seen:
            loss = self.function(prediction, target)
        # The loss may have returned early on a batch of padding, so look again next time.
        if seen.shifted is not None or not is_zero(loss):
            self.learnt["wrapped"] = {"ignore_index": seen.ignore_index, "shifted": seen.shifted}
        return loss, target

    def _narrowed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype) if tensor.dtype == torch.float64 else tensor

    def _works_on(self, prediction: Any, target: Any) -> bool:
        """Return whether the loss and its gradient can be computed, as in a plain loop."""
        undo = Undo([self.function, prediction], leaves(target)[0].device)
        if not undo.complete:
            return False
        try:
            with undo.trial(), torch.inference_mode(False), torch.enable_grad():
                tried = map_leaves(lambda tensor: differentiable(tensor.clone()), prediction)
                loss = self.function(*map_leaves(Tensor.clone, (tried, target)))
                inputs = [tensor for tensor in leaves(tried) if tensor.requires_grad]
                terms = [term.sum() for term in leaves(loss) if term.requires_grad]
                if inputs and terms:
                    torch.autograd.grad(terms, inputs, retain_graph=True, allow_unused=True)
        except WouldBroadcast:
            raise
        except Exception:  # If the dtype is not the cause, the real call raises it again.
            return False
        return True

    def of_samples(self, prediction: Any, target: Any, summed: bool) -> Tensor | None:
        """Return each sample's loss, as if it were a batch of its own, or `None` if unknown."""
        return None

    def check(self, target: Any) -> None:
        """Raise if `target` holds values that the loss cannot take."""
