"""Any function as a loss: how it takes its target, and what it is a mean over."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from treadle.engine.unlisted import without_trace
from treadle.internals.tracing import is_tracing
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
        takes_model_type: Whether the tensors of a partial must have the predictions' type.
    """

    scores: Literal["logits", "probabilities"] | None = None
    counts = True
    takes_model_type = False

    def __init__(self, function: LossFunction) -> None:
        self.function = function
        # Learnt from eager batches: the number of classes, whether the function broadcasts, the
        # options of a torch loss that it wraps, the recipe for its weight.
        self.learnt: dict[str, Any] = {"recipe": None}

    @property
    def ignore_index(self) -> int | None:
        """The target that does not count, as far as that is known yet."""
        index: int | None = self.learnt.get("wrapped", {}).get("ignore_index")
        return index

    @property
    def summed(self) -> bool:
        """Whether the loss is a sum."""
        reduction = self.learnt.get("wrapped", {}).get("reduction", self.option("reduction"))
        return bool(reduction == "sum") or "summed" in (self.learnt["recipe"] or {})

    def recall(self, learnt: dict[str, Any]) -> None:
        """Take up what was learnt before a resume.

        A state with no place for a recipe comes from a run that went by the samples. It goes on so,
        as its history and its best loss are on that scale.
        """
        self.learnt = {"recipe": {}} | learnt

    def to(self, device: torch.device, dtype: torch.dtype) -> None:
        """Bring the loss's own tensors, such as class weights, to the predictions' type."""

        def move(tensor: Tensor) -> Tensor:
            if self.takes_model_type and tensor.is_floating_point():
                return tensor.to(device, dtype)
            return tensor if tensor.requires_grad else tensor.to(device)

        function = self.function
        if isinstance(function, nn.Module):
            function.to(device, dtype)
        elif isinstance(function, partial):
            given = leaves(function.keywords)
            # A list or a dict that is rebuilt would no longer be the one that the user changes.
            if self.takes_model_type or any(tensor.device != device for tensor in given):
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
        eager, recipe = not is_tracing(), self.learnt["recipe"]
        calls: Reductions | None = None
        if self.counts and "weight" not in self.learnt.get("wrapped", {}):
            if eager and recipe is None:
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
        if calls is not None and self._had_nothing_to_score(loss, prediction, target, calls):
            return 0
        if isinstance(calls, Flow):
            self.learnt["recipe"] = calls.recipe(loss, partial(self._doubled, prediction, target))
        recipe = self.learnt["recipe"] or {}
        if calls is not None and "terms" in recipe:
            if calls.kinds() == recipe["kinds"]:
                return calls.weight(recipe)
            if is_tracing():
                raise NotImplementedError("the loss has other terms than it had at first")
            self.learnt["recipe"] = {}  # Its counts would be on another scale from batch to batch.
        count = target.numel() if "elements" in recipe else None
        if not wrapped or not target.ndim or loss.ndim:
            return count
        # A mean over nothing but padding is NaN, which is no fault: such a batch adds nothing.
        return ((target != wrapped["ignore_index"]).any() | ~loss.isnan()) * (count or len(target))

    def _had_nothing_to_score(
        self, loss: Tensor, prediction: Any, target: Any, calls: Reductions
    ) -> bool:
        if isinstance(calls, Flow):
            return calls.had_nothing_to_score(loss)
        # To follow every call would take several times as long as the loss itself.
        if not is_tracing() and self.learnt["recipe"]["reads"] and loss == 0:
            with self._trying(prediction):
                again = Flow(prediction, target)
                return again.had_nothing_to_score(again.call(self.function, prediction, target))
        return False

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


def _is_index(target: Any) -> bool:
    return isinstance(target, Tensor) and target.dtype == torch.int64


def _differ_by_a_column(prediction: Any, target: Any) -> bool:
    if not isinstance(prediction, Tensor) or not isinstance(target, Tensor):
        return False
    if prediction.ndim == target.ndim:
        return False
    shorter, longer = sorted((prediction.shape, target.shape), key=len)
    return len(shorter) > 0 and longer == (*shorter, 1)
