"""Wrappers for torch's built-in losses, whose normalizers and valid targets are known.

Pickled estimators refer to these classes, and to `Loss`, by this module's name.
"""

import copy
import math
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.errors import DataError
from treadle.internals.tracing import is_tracing, with_sizes
from treadle.metrics.accumulator import Scores
from treadle.nested import leaves
from treadle.tasks.any_loss import Loss, LossFunction
from treadle.weighting.counts import counted_weight

# Up to this many, Python counts a batch's targets in less time than torch.
FEW_TARGETS = 256


class TorchLoss(Loss):
    """A built-in loss, which takes one prediction tensor and one target tensor."""

    takes_model_type = True

    def option(self, name: str, default: Any = None) -> Any:
        """Return a keyword of a partial, or an attribute of a module."""
        if isinstance(self.function, partial):
            return self.function.keywords.get(name, default)
        return getattr(self.function, name, default)

    @property
    def summed(self) -> bool:
        return bool(self.option("reduction") == "sum")

    def __call__(self, prediction: Any, target: Any) -> tuple[Tensor, Tensor | int | None, Any]:
        prediction, target = self.tensors(prediction, target)
        index = target if target.is_floating_point() else target.long()
        return self.function(prediction, index), len(target) if target.ndim else 1, index

    def tensors(self, prediction: Any, target: Any) -> tuple[Tensor, Tensor]:
        """Return the arguments, or raise if either is not a tensor."""
        if not isinstance(target, Tensor):
            found = "no target" if target is None else f"{len(leaves(target))} targets"
            raise DataError(
                f"The loss takes one target tensor, but the batch has {found}. Pass data as "
                "(inputs, target), or a loss or task of your own."
            )
        if not isinstance(prediction, Tensor):
            raise DataError(
                f"The loss takes one tensor, but the model returned a {type(prediction).__name__}. "
                "Say which part to use: td.Supervised(loss, output=...)."
            )
        return prediction, target

    def of_samples(self, prediction: Any, target: Any, summed: bool) -> Tensor | None:
        if prediction.ndim == 0 or len(prediction) != len(target):  # A squeezed batch of one.
            return None
        typed = target.to(prediction.dtype) if target.shape == prediction.shape else target
        if type(self) is TorchLoss:  # Margin losses take indices in any shape.
            typed = target
        terms = unreduced(self.function)(prediction, typed).reshape(len(target), -1)
        if summed or self.option("reduction") == "batchmean":
            return terms.sum(1)
        return terms.sum(1) / self._sample_weights(terms, typed)

    def _sample_weights(self, terms: Tensor, target: Tensor) -> Tensor | int:
        return terms.shape[1]


class ElementLoss(TorchLoss):
    """A mean over elements, such as `mse_loss`."""

    def __call__(self, prediction: Any, target: Any) -> tuple[Tensor, Tensor | int | None, Any]:
        prediction, target = self.tensors(prediction, target)
        if is_tracing() and prediction.ndim >= target.ndim > 0:
            rest = prediction.shape[target.ndim :]
            if not rest or (target.ndim == 1 and rest == (1,)):
                prediction = with_sizes(prediction, range(target.ndim), target.shape)
        if prediction.shape != target.shape:
            longer, shorter = sorted((prediction.shape, target.shape), key=len, reverse=True)
            if longer not in ((*shorter, 1), (1, *shorter), (1, *shorter, 1)):
                raise DataError(
                    f"The model's output has shape {tuple(prediction.shape)} and the target "
                    f"{tuple(target.shape)}. The loss compares them element by element, so give "
                    "the last layer as many outputs as the target has columns."
                )
            target = target.reshape(prediction.shape)
        same_type = target.dtype == prediction.dtype
        loss = self.function(prediction, target if same_type else target.to(prediction.dtype))
        by_rows = self.option("reduction") == "batchmean" and target.ndim
        return loss, len(target) if by_rows else target.numel(), target


class DistanceLoss(ElementLoss):
    """A distance between the prediction and the target."""

    scores = "values"


class LogitLoss(ElementLoss):
    """A mean over elements that takes logits or log-probabilities."""

    scores = "logits"


class BinaryLoss(ElementLoss):
    """Binary cross-entropy of probabilities."""

    scores: Scores | None = "probabilities"

    def check(self, target: Any) -> None:
        if not isinstance(target, Tensor):
            return
        wrong = target[(target < 0) | (target > 1)]
        if len(wrong):
            raise DataError(
                f"The target holds {wrong[0].item():g}, but binary cross-entropy takes values "
                "from 0 to 1. Encode the two classes as 0 and 1."
            )


class BinaryLogitLoss(BinaryLoss):
    """Binary cross-entropy of logits."""

    scores = "logits"


class ClassLoss(TorchLoss):
    """A mean over class indices, such as `cross_entropy`, with class weights and `ignore_index`."""

    scores = "logits"

    @property
    def ignore_index(self) -> int:
        index: int = self.option("ignore_index", -100)
        return index

    def __call__(self, prediction: Any, target: Any) -> tuple[Tensor, Tensor | int | None, Any]:
        prediction, target = self.tensors(prediction, target)
        if prediction.ndim == 1 and len(target) == 1:  # The model squeezed a batch of one.
            prediction = prediction[None]
        shape = prediction.shape
        if len(shape) < 2 or shape[1] < 2:
            raise DataError(
                f"The model's output has shape {tuple(prediction.shape)}, but the loss needs a "
                "score for each class. Give the last layer one output for each class, or use "
                "F.binary_cross_entropy_with_logits."
            )
        classes, eager = shape[1], not is_tracing()
        if not eager and target.ndim == len(shape) - 1:
            prediction = with_sizes(prediction, (0, *range(2, len(shape))), target.shape)
            shape = prediction.shape
        if target.shape != (shape[0],) or len(shape) > 2:
            if target.shape == shape:  # Probabilities, or one-hot.
                loss = self.function(prediction, target.to(prediction.dtype))
                return loss, target.numel() // classes, target
            target = self._one_for_each_row(prediction, target)

        if eager:
            self.learnt["classes"] = classes
        index = target if target.dtype == torch.int64 else target.long()
        if eager and target.is_cpu and not target.is_floating_point():
            loss = self.function(prediction, index)  # Raises for an index out of range.
            if len(shape) == 2 and shape[0] <= FEW_TARGETS and self.option("weight") is None:
                return loss, shape[0] - index.tolist().count(self.ignore_index), index
        else:
            # A kernel would assert on an invalid index, or wrap it around. A NaN loss drops the
            # update instead, and the loop then calls `check` for the message.
            wrong = self._wrong(target, classes)
            index = torch.where(wrong, 0, index)
            loss = self.function(prediction, index) + torch.where(wrong.any(), math.nan, 0.0)
        return loss, counted_weight(index, self.ignore_index, self.option("weight")), index

    def _sample_weights(self, terms: Tensor, target: Tensor) -> Tensor | int:
        if target.is_floating_point():
            return terms.shape[1]
        counted: Any = target != self.ignore_index
        class_weights = self.option("weight")
        if class_weights is not None:
            counted = class_weights[target * counted] * counted
        return counted.reshape(len(terms), -1).sum(1)

    def _one_for_each_row(self, prediction: Tensor, target: Tensor) -> Tensor:
        shape = prediction.shape
        wanted = (shape[0], *shape[2:])
        if target.shape == wanted:
            return target
        if target.shape in ((*wanted, 1), (wanted[0], 1, *wanted[1:])):
            return target.reshape(wanted)
        remedy = "Pass one class index for each sample."
        if target.shape == prediction.shape[:-1]:
            remedy = (
                "Classes belong in dimension 1: return scores.mT, or pass td.Supervised(loss, "
                "output=lambda scores: scores.mT). If the model predicts the next token, pass "
                "task=td.CausalLM() in place of the loss: it shifts the labels too."
            )
        raise DataError(
            f"The model's output has shape {tuple(prediction.shape)}, so the target should have "
            f"shape {wanted}, but it has {tuple(target.shape)}. {remedy}"
        )

    def _wrong(self, target: Tensor, classes: int) -> Tensor:
        index = target.long()
        outside = ((index < 0) | (index >= classes)) & (index != self.ignore_index)
        return outside | (index != target) if target.is_floating_point() else outside

    def check(self, target: Any) -> None:
        classes = self.learnt.get("classes")
        if classes is None or not isinstance(target, Tensor):
            return
        wrong = target[self._wrong(target, classes)]
        if len(wrong):
            raise DataError(
                f"The target holds {wrong[0].item():g}, but the model scores {classes} classes, so "
                f"a class index is a whole number from 0 to {classes - 1}. Number the classes "
                "from 0, or give the last layer more outputs. If it marks padding, make it the "
                "loss's ignore_index."
            )


_KINDS: dict[type[Loss], tuple[Any, ...]] = {
    ClassLoss: (F.cross_entropy, nn.CrossEntropyLoss, F.nll_loss, nn.NLLLoss),
    BinaryLoss: (F.binary_cross_entropy, nn.BCELoss),
    BinaryLogitLoss: (F.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss),
    DistanceLoss: (
        F.mse_loss, nn.MSELoss, F.l1_loss, nn.L1Loss, F.smooth_l1_loss, nn.SmoothL1Loss,
        F.huber_loss, nn.HuberLoss,
    ),
    LogitLoss: (
        F.kl_div, nn.KLDivLoss, F.multilabel_soft_margin_loss, nn.MultiLabelSoftMarginLoss,
    ),
    ElementLoss: (
        F.poisson_nll_loss, nn.PoissonNLLLoss, F.soft_margin_loss, nn.SoftMarginLoss,
        F.hinge_embedding_loss, nn.HingeEmbeddingLoss,
    ),
    TorchLoss: (
        F.multi_margin_loss, nn.MultiMarginLoss,
        F.multilabel_margin_loss, nn.MultiLabelMarginLoss,
    ),
}  # fmt: skip


def wrap_loss(function: LossFunction) -> Loss:
    """Return the wrapper for a loss. A subclass that overrides `forward` is a user's loss.

    >>> type(wrap_loss(partial(F.cross_entropy, ignore_index=0))).__name__
    'ClassLoss'
    """
    plain = function.func if isinstance(function, partial) else function
    if isinstance(function, partial) and {"size_average", "reduce"} & function.keywords.keys():
        return Loss(function)  # These override `reduction`.
    for kind, members in _KINDS.items():
        if any(plain is member or _inherits_forward(plain, member) for member in members):
            return kind(function)
    return Loss(function)


def unreduced(function: LossFunction) -> LossFunction:
    """Return a copy of a loss module or function with `reduction="none"`."""
    if isinstance(function, nn.Module) and hasattr(function, "reduction"):
        other: Any = copy.copy(function)
        other.reduction = "none"
        return cast(LossFunction, other)
    return partial(function, reduction="none")


def _inherits_forward(function: Any, base: Any) -> bool:
    if not (isinstance(base, type) and isinstance(function, base)):
        return False
    return all(getattr(type(function), n) is getattr(base, n) for n in ("forward", "__call__"))
