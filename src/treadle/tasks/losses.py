"""What treadle knows of a loss: how it takes its target, and what it is a mean over."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.engine.unlisted import without_trace
from treadle.errors import DataError
from treadle.nested import leaves, map_leaves
from treadle.randomness import CPU
from treadle.tasks.counting import Flow, Reductions, counted_weight
from treadle.tasks.wrapped import watched_call

LossFunction = Callable[..., Tensor]
NARROW_INTEGERS = (torch.int8, torch.int16, torch.int32)


class Loss:
    """Any function of a prediction and a target: a mean over the samples, unless seen to be not.

    Attributes:
        counts: Whether to find out what it is a mean over.
    """

    scores: Literal["logits", "probabilities"] | None = None
    counts = True

    def __init__(self, function: LossFunction) -> None:
        self.function = function
        # Learnt from eager batches: the number of classes, whether the function broadcasts, the
        # options of a torch loss that it wraps, the recipe for its weight.
        self.learnt: dict[str, Any] = {}

    @property
    def ignore_index(self) -> int | None:
        """The target that does not count, as far as that is known yet."""
        index: int | None = self.learnt.get("wrapped", {}).get("ignore_index")
        return index

    @property
    def summed(self) -> bool:
        """Whether the loss is a sum."""
        reduction = self.learnt.get("wrapped", {}).get("reduction", self.option("reduction"))
        return bool(reduction == "sum") or "summed" in self.learnt.get("recipe", {})

    def to(self, device: torch.device, dtype: torch.dtype) -> None:
        """Bring the loss's own tensors, such as class weights, to the predictions' type."""

        def move(tensor: Tensor) -> Tensor:
            if isinstance(self, TorchLoss) and tensor.is_floating_point():
                return tensor.to(device, dtype)
            return tensor if tensor.requires_grad else tensor.to(device)

        function = self.function
        if isinstance(function, nn.Module):
            function.to(device, dtype)
        elif isinstance(function, partial):
            given = leaves(function.keywords)
            # A list or a dict that is rebuilt would no longer be the one that the user changes.
            if isinstance(self, TorchLoss) or any(tensor.device != device for tensor in given):
                keywords = map_leaves(move, function.keywords)
                self.function = partial(function.func, *function.args, **keywords)

    def option(self, name: str, default: Any = None) -> Any:
        """Give a keyword of a partial, or an attribute of a module."""
        if isinstance(self.function, partial):
            return self.function.keywords.get(name, default)
        return getattr(self.function, name, default)

    def __call__(self, prediction: Any, target: Any) -> tuple[Tensor, Tensor | int | None, Any]:
        """Give the loss, its weight (`None` for the number of samples) and the target as used."""
        if target is None:
            return self.function(prediction), None, None
        if isinstance(target, Tensor) and target.dtype in NARROW_INTEGERS:
            target = target.long()  # It may pass them on to a class-index loss.
        if _differ_by_a_column(prediction, target):
            if "broadcasts" not in self.learnt:
                self.learnt["broadcasts"] = self._broadcasts(prediction, target)
            if self.learnt["broadcasts"]:
                target = target.reshape(prediction.shape)
        loss, calls = self._watched(prediction, target)
        return loss, self._weight(loss, prediction, target, calls), target

    def _watched(self, prediction: Any, target: Any) -> tuple[Tensor, Reductions | None]:
        """Call the function, in whatever modes are needed to learn of it and to count."""
        eager, recipe = not torch.compiler.is_compiling(), self.learnt.get("recipe")
        calls: Reductions | None = None
        if self.counts and "weight" not in self.learnt.get("wrapped", {}):
            if eager and (recipe is None or recipe.get("reads")):
                calls = Flow(prediction, target)
            elif recipe is not None and "terms" in recipe:
                calls = Reductions()
        function = self.function if calls is None else partial(calls.call, self.function)
        if not eager or "wrapped" in self.learnt or not _is_index(target):
            return function(prediction, target), calls
        loss, found = watched_call(function, prediction, target)
        self.learnt["wrapped"] = found or self._behind_a_guard(prediction, target)
        return loss, calls

    def _weight(self, loss: Any, prediction: Any, target: Any, calls: Reductions | None) -> Any:
        wrapped = self.learnt.get("wrapped", {}) if _is_index(target) else {}
        if "weight" in wrapped:
            return counted_weight(target, wrapped["ignore_index"], wrapped["weight"])
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            return None
        if calls is not None and calls.had_nothing_to_score(loss):
            return 0
        if isinstance(calls, Flow) and "recipe" not in self.learnt:
            found = calls.recipe(loss, partial(self._doubled, prediction, target))
            self.learnt.update({} if found is None else {"recipe": found})
        recipe = self.learnt.get("recipe", {})
        if calls is not None and "terms" in recipe:
            if calls.kinds() == recipe["kinds"]:
                return calls.weight(recipe)
            if torch.compiler.is_compiling():
                raise NotImplementedError("the loss has other terms than it had at first")
            self.learnt["recipe"] = {}  # Its counts would be on another scale from batch to batch.
        count = target.numel() if "elements" in recipe else None
        if not wrapped or not target.ndim or loss.ndim:
            return count
        # A mean over nothing but padding is NaN, which is no fault: such a batch adds nothing.
        return ((target != wrapped["ignore_index"]).any() | ~loss.isnan()) * (count or len(target))

    def _doubled(self, prediction: Any, target: Any, calls: Reductions) -> Tensor | None:
        def twice(tensor: Tensor) -> Tensor:
            return torch.cat([tensor, tensor]) if tensor.ndim else tensor

        with self._trying(prediction, Exception):
            return calls.call(self.function, *map_leaves(twice, (prediction, target)))
        return None

    @contextmanager
    def _trying(self, prediction: Any, *ignored: type[Exception]) -> Iterator[None]:
        """Call the function inside, and its state and the random generators stay as they are."""
        stateful = self.function if isinstance(self.function, nn.Module) else nn.Module()
        device = next((tensor.device for tensor in leaves(prediction)), CPU)
        with (
            torch.no_grad(),
            without_trace(stateful, device),
            warnings.catch_warnings(action="ignore"),
            suppress(*ignored),
        ):
            yield

    def _behind_a_guard(self, prediction: Any, target: Tensor) -> dict[str, Any]:
        """Find the options of a torch loss that the function leaves out for mere padding.

        Otherwise a process whose first share is padding would weigh by samples, and the others by
        tokens.
        """
        if len(values := target.unique().tolist()) != 1:
            return {}
        with self._trying(prediction, Exception):
            other = torch.full_like(target, values[0] == 0)
            found = watched_call(self.function, prediction, other)[1]
            if found.get("ignore_index") == values[0]:
                return found
        return {}

    def _broadcasts(self, prediction: Tensor, target: Tensor) -> bool:
        """Tell whether the function pairs every prediction with every target.

        One that squeezes or unsqueezes for itself must be left alone. One that broadcasts gives
        itself away by not caring about the order of the targets.
        """
        rows = max(len(target), 2)
        if target.shape[1:2] == (rows,):  # Sizes that differ cannot broadcast unnoticed.
            rows += 1
        shape = (rows, *prediction.shape[1:])
        scores = torch.linspace(0.1, 0.9, math.prod(shape)).to(prediction).reshape(shape)
        truth = target.new_zeros(rows, *target.shape[1:])
        truth[rows // 2 :] = 1
        losses = []
        for targets in (truth, truth.flip(0)):  # From the same state and draws each time.
            with self._trying(prediction, RuntimeError, ValueError):
                losses.append(self.function(scores, targets))
        return len(losses) < 2 or torch.allclose(losses[0], losses[1], rtol=1e-5, atol=0)

    def of_samples(self, prediction: Any, target: Any, summed: bool) -> Tensor | None:
        """Give the loss that each sample would have as a batch of its own, if that is known."""
        return None

    def check(self, target: Any) -> None:
        """Raise if `target` holds values that the loss cannot take."""


class TorchLoss(Loss):
    """One of torch's own, which take one tensor of each."""

    def tensors(self, prediction: Any, target: Any) -> tuple[Tensor, Tensor]:
        """Refuse anything but two tensors."""
        if not isinstance(target, Tensor):
            found = "no target" if target is None else f"{len(leaves(target))} targets"
            raise DataError(
                f"The loss takes one target tensor, but the batch has {found}. Pass data as "
                "(inputs, target), or a loss or task of your own."
            )
        if not isinstance(prediction, Tensor):
            raise DataError(
                f"The loss takes one tensor, but the model gave a {type(prediction).__name__}. "
                "Say which part to use: td.Supervised(loss, output=...)."
            )
        return prediction, target

    def of_samples(self, prediction: Any, target: Any, summed: bool) -> Tensor | None:
        unreduced: Any
        if isinstance(self.function, nn.Module):
            unreduced = copy.copy(self.function)
            unreduced.reduction = "none"
        else:
            unreduced = partial(self.function, reduction="none")
        if prediction.ndim == 0 or len(prediction) != len(target):  # A squeezed batch of one.
            return None
        typed = target.to(prediction.dtype) if target.shape == prediction.shape else target
        if type(self) is TorchLoss:  # Margin losses take indices in any shape.
            typed = target
        terms = unreduced(prediction, typed).reshape(len(target), -1)
        if summed or self.option("reduction") == "batchmean":
            return terms.sum(1)
        return terms.sum(1) / self._sample_weights(terms, typed)

    def _sample_weights(self, terms: Tensor, target: Tensor) -> Tensor | int:
        return terms.shape[1]


class ElementLoss(TorchLoss):
    """A mean over elements, such as `mse_loss`."""

    def __call__(self, prediction: Any, target: Any) -> tuple[Tensor, Tensor | int | None, Any]:
        prediction, target = self.tensors(prediction, target)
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
        return loss, None if self.option("reduction") == "batchmean" else target.numel(), target


class BinaryLoss(ElementLoss):
    """Binary cross-entropy of probabilities."""

    scores: Literal["logits", "probabilities"] | None = "probabilities"

    def check(self, target: Any) -> None:
        if not isinstance(target, Tensor):
            return
        wrong = target[(target < 0) | (target > 1)]
        if len(wrong):
            raise DataError(
                f"The target holds {wrong[0].item():g}, but binary cross-entropy takes values "
                "from 0 to 1. Code the two classes as 0 and 1."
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
        classes = shape[1]
        if target.shape != (shape[0],) or len(shape) > 2:
            if target.shape == shape:  # Probabilities, or one-hot.
                loss = self.function(prediction, target.to(prediction.dtype))
                return loss, target.numel() // classes, target
            target = self._one_for_each_row(prediction, target)

        eager = not torch.compiler.is_compiling()
        if eager:
            self.learnt["classes"] = classes
        index = target if target.dtype == torch.int64 else target.long()
        if eager and target.is_cpu and not target.is_floating_point():
            loss = self.function(prediction, index)  # Raises for an index out of range.
        else:
            # A kernel would abort on a wrong index, or wrap it round. A NaN stops the update,
            # and the host then calls `check`.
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
                "Classes belong in dimension 1: return output.transpose(1, 2), or pass "
                "td.Supervised(loss, output=lambda scores: scores.transpose(1, 2))."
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
        wrong = target[self._wrong(target, classes) & target.isfinite()]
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
    ElementLoss: (
        F.mse_loss, nn.MSELoss, F.l1_loss, nn.L1Loss, F.smooth_l1_loss, nn.SmoothL1Loss,
        F.huber_loss, nn.HuberLoss, F.poisson_nll_loss, nn.PoissonNLLLoss, F.kl_div, nn.KLDivLoss,
        F.soft_margin_loss, nn.SoftMarginLoss, F.hinge_embedding_loss, nn.HingeEmbeddingLoss,
        F.multilabel_soft_margin_loss, nn.MultiLabelSoftMarginLoss,
    ),
    TorchLoss: (
        F.multi_margin_loss, nn.MultiMarginLoss,
        F.multilabel_margin_loss, nn.MultiLabelMarginLoss,
    ),
}  # fmt: skip


def understand(function: LossFunction) -> Loss:
    """Wrap a loss in what is known of it. One with a `forward` of its own counts as the user's.

    >>> type(understand(partial(F.cross_entropy, ignore_index=0))).__name__
    'ClassLoss'
    """
    plain = function.func if isinstance(function, partial) else function
    for kind, members in _KINDS.items():
        if any(plain is member or _inherits_forward(plain, member) for member in members):
            return kind(function)
    return Loss(function)


def _inherits_forward(function: Any, base: Any) -> bool:
    if not (isinstance(base, type) and isinstance(function, base)):
        return False
    return all(getattr(type(function), n) is getattr(base, n) for n in ("forward", "__call__"))


def _is_index(target: Any) -> bool:
    return isinstance(target, Tensor) and target.dtype == torch.int64


def _differ_by_a_column(prediction: Any, target: Any) -> bool:
    if not isinstance(prediction, Tensor) or not isinstance(target, Tensor):
        return False
    if prediction.ndim == target.ndim:
        return False
    shorter, longer = sorted((prediction.shape, target.shape), key=len)
    return len(shorter) > 0 and longer == (*shorter, 1)
