"""Find out what a loss of the user's own is a mean over, by watching the reductions that it makes.

Its first eager call is followed tensor by tensor, to find the reductions that make up its value.
That gives a recipe. Where those leave targets out, later calls are watched for their counts.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from treadle.internals.tracing import is_tracing
from treadle.nested import leaves

# Empty for a mean over the samples. Otherwise "summed", "elements", or "terms" and "kinds".
Recipe = dict[str, Any]

_NAMES = {
    "sum": ["sum", "nansum", "count_nonzero"],
    "mean": ["mean", "kl_div", *(n for n in dir(F) if n.endswith("_loss") or "binary_cross" in n)],
    "classes": ["cross_entropy", "nll_loss"],
    "division": ["div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"],
}
_FAMILIES = {
    getattr(owner, name): family
    for family, names in _NAMES.items()
    for name in names
    for owner in (torch, Tensor, F)
    if hasattr(owner, name)
}
# A sum over a constant up to this is scaled, as half a sum is. A larger one is a batch's size.
_LARGEST_SCALE = 2
_READS = frozenset({"__bool__", "__int__", "__float__", "item", "tolist"})
# Their other arguments give only a type or a shape.
_CASTS = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
# A tensor's marks. Besides these, it has the place of each reduction that it was made from.
_ROWS = "has the batch's rows"
_SELECTED = "has those rows that the target selects"
_TARGET = "comes from the target"
_PREDICTED = "comes from the prediction"


def counted_weight(index: Tensor, ignore_index: int, class_weights: Tensor | None) -> Tensor:
    """Give what a class-index loss divides its sum by."""
    counted = index != ignore_index
    if class_weights is None:
        return counted.sum() if is_tracing() else counted.count_nonzero()
    return (class_weights.to(index.device)[index * counted] * counted).sum()


class _Reduction(NamedTuple):
    kind: str  # "sum", "mean", "classes" (a mean over those that count) or "division".
    divisor: Any
    result: Tensor


def _class_loss(
    input: Tensor, target: Tensor, weight: Any = None, size_average: Any = None,
    ignore_index: int = -100, *others: Any, **options: Any,
) -> tuple[str, Any]:  # fmt: skip
    if target.is_floating_point():
        return "mean", target.numel()
    return "classes", counted_weight(target, ignore_index, weight)


def _reduction(family: str, args: Any, kwargs: dict[str, Any]) -> tuple[str, Any]:
    """Give the kind and the divisor of a call whose result is one number."""
    given = [*args, *kwargs.values()]
    if family == "sum" or "sum" in [each for each in given if isinstance(each, str)]:
        return "sum", 1
    if family == "classes":
        return _class_loss(*args, **kwargs)
    return family, given[1] if family == "division" else given[0].numel()


class Reductions(TorchFunctionMode):
    """Lists the reductions that are made inside it. It can be compiled."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[_Reduction] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _FAMILIES and isinstance(result, Tensor) and not result.ndim:
            self.found.append(_Reduction(*_reduction(_FAMILIES[func], args, kwargs or {}), result))
        return result

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function inside the mode."""
        with self:
            return function(*arguments)

    def kinds(self) -> list[str]:
        """Describe the path that the function took."""
        return [each.kind for each in self.found]

    def weight(self, recipe: Recipe) -> Any:
        """Give what the recipe's terms are means over: the mean of their counts, if they differ."""
        total: Any = 0
        for place, mask_place in recipe["terms"]:
            _, count, result = self.found[place]
            if mask_place is not None:
                _, elements, mask = self.found[mask_place]
                # A divisor is often kept above zero. Only 0 / 0 is a mean over nothing.
                empty = (mask == 0) & ~(result.abs() > 0)
                count = torch.where(empty, 0, torch.where(count == 0, 1, count.abs() * elements))
            total = total + count
        total = total.detach() if isinstance(total, Tensor) else total
        return total if len(recipe["terms"]) == 1 else total / len(recipe["terms"])


class Flow(Reductions):
    """Also follows what each tensor was made from, which cannot be compiled."""

    def __init__(self, prediction: Any, target: Any) -> None:
        super().__init__()
        self._target = target
        self._marks: Any = WeakTensorKeyDictionary()
        self._marks.update({tensor: {_ROWS, _PREDICTED} for tensor in leaves(prediction)})
        self._marks.update({tensor: {_ROWS, _TARGET} for tensor in leaves(target)})
        # The places of the means that leave some out, each with that of the mask's sum, if any.
        self._masked: dict[int, int | None] = {}
        self._reads = False  # Whether Python has seen the target's values, or a selection's size.
        self._counted_none = False  # Whether it has counted targets, and found none.

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        compiled = "torch._dynamo" in sys.modules  # The user may have compiled the function.
        with torch.compiler.set_stance("force_eager") if compiled else nullcontext():
            return super().call(function, *arguments)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, place = getattr(func, "__name__", ""), len(self.found)
        result = super().__torch_function__(func, types, args, kwargs)
        sources = leaves(args[:1] if name in _CASTS else (args, kwargs))
        marks = set() if name.startswith("new_") else self._marks_of(sources)
        if name.endswith("_like"):
            marks.discard(_PREDICTED)
        if name == "masked_select" or (name == "__getitem__" and _has_mask(sources[1:])):
            marks |= {_SELECTED} if self._is_given(sources[1:]) else set()
        elif name == "nonzero" or (name == "where" and len(sources) == len(args) == 1):
            marks |= {_SELECTED} if self._is_given(sources) else set()
        elif name in _READS and self._is_given(sources):
            self._reads = True
            self._counted_none |= type(result) in (int, float) and result == 0
        self._reads |= _SELECTED in marks
        if place < len(self.found):
            marks = self._reduced(place, marks, sources)
        for tensor in leaves(args[0] if name == "__setitem__" else result):
            self._marks[tensor] = marks
        return result

    def _marks_of(self, value: Any) -> set[Any]:
        return set().union(*(self._marks.get(tensor, ()) for tensor in leaves(value)))

    def _is_given(self, value: Any) -> bool:
        """Tell whether it comes from the target alone. What the model picks out is no count."""
        return self._marks_of(value) & {_TARGET, _PREDICTED} == {_TARGET}

    def _terms_of(self, value: Any) -> list[int]:
        return sorted(mark for mark in self._marks_of(value) if type(mark) is int)

    def _are(self, places: list[int], *kinds: str) -> bool:
        return all(self.found[place].kind in kinds for place in places)

    def _reduced(self, place: int, marks: set[Any], operands: list[Tensor]) -> set[Any]:
        """Give the marks of a reduction's result: a term of its own, if it is over the batch."""
        kind, divisor, _ = self.found[place]
        term = marks & {_TARGET, _PREDICTED} | {place}
        if kind != "division":
            if _ROWS not in marks:  # Of weights, or of other terms.
                return marks
            selected = kind == "mean" and _SELECTED in marks
            if selected or (kind == "classes" and self._is_given(operands[1:])):
                self._masked[place] = None
            return term
        above, below = self._terms_of(operands[:1]), self._terms_of(divisor)
        if not above or _ROWS in marks:
            return marks
        alike = self._are(below, "sum") or self._are(above + below, "mean")
        if len(below) == 1 and alike and self._is_given(divisor):
            self._masked[place] = below[0]
            return term
        if below or not self._are(above, "sum"):
            return marks
        if self._reads and not isinstance(divisor, Tensor):
            self._masked[place] = None
        return term

    def had_nothing_to_score(self, loss: Tensor) -> bool:
        """Tell whether the function looked at the batch, and gave a zero in place of a mean."""
        no_mean = _TARGET not in self._marks_of(loss) or self._are(self._terms_of(loss), "sum")
        return self._reads and (no_mean or self._counted_none) and bool(loss == 0)

    def recipe(self, loss: Tensor, doubled: Callable[[Reductions], Tensor | None]) -> Recipe | None:
        """Say what `loss` is a mean over, unless this batch does not show it.

        It goes by the form of the function, so that processes with other batches find the same.

        Args:
            doubled: Gives the loss of the batch taken twice, called inside a mode; or `None`.
        """
        marks, terms = self._marks_of(loss), self._terms_of(loss)
        if self._reads and _TARGET not in marks:
            return None
        if not terms or _ROWS in marks:
            return {}
        listed = [[place, self._masked.get(place)] for place in terms]
        counted = {"terms": listed, "kinds": self.kinds(), "reads": self._reads}
        if self._are_masked_means(terms, doubled):
            return counted
        if self._are(terms, "sum", "division") and not any(map(self._is_over_a_mask, terms)):
            if not loss.isfinite() or loss == 0:
                return None
            if (twice := doubled(Reductions())) is not None and 1.8 < twice / loss < 2.2:
                if any(r.kind == "division" and r.divisor > _LARGEST_SCALE for r in self.found):
                    return {}
                # `max(count, 1)` is a constant in a batch where nothing counts.
                return counted if set(terms) <= self._masked.keys() else {"summed": True}
        target = self._target
        wide = isinstance(target, Tensor) and target.ndim and target.numel() > len(target)
        elements = wide and all(self.found[place].divisor == target.numel() for place in terms)
        return {"elements": True} if elements and not self._masked else {}

    def _is_over_a_mask(self, place: int) -> bool:
        return self._masked.get(place) is not None

    def _are_masked_means(self, terms: list[int], doubled: Callable[[Reductions], Any]) -> bool:
        if any(place not in self._masked for place in terms):
            return False
        numbers = [place for place in terms if not isinstance(self.found[place].divisor, Tensor)]
        if len(terms) == 1 and not numbers:
            return True
        # It may loop over the samples, and a plain number may be a constant.
        if doubled(again := Reductions()) is None or again.kinds() != self.kinds():
            return False
        return all(again.found[at].divisor >= 1.5 * self.found[at].divisor for at in numbers)


def _has_mask(indices: list[Tensor]) -> bool:
    return any(index.dtype == torch.bool for index in indices)
