"""Watch a loss for the numbers that it divides by. Arithmetic, in `rules`, picks among them."""

import sys
from collections import Counter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle.internals.tracing import is_tracing

_ELEMENTWISE = (
    "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "gaussian_nll_loss",
    "soft_margin_loss", "hinge_embedding_loss", "kl_div", "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)  # fmt: skip
_NAMES = {
    "classes": ("cross_entropy", "nll_loss"),
    "nanmean": ("nanmean",),
    "sum": ("sum", "nansum", "count_nonzero"),
    "divisor": ("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"),
    "reciprocal": ("reciprocal", "__rdiv__", "__rtruediv__"),
    "mean": ("mean", *_ELEMENTWISE),
    "samples": ("ctc_loss", "triplet_margin_loss", "cosine_embedding_loss", "margin_ranking_loss"),
    "product": ("mul", "__mul__", "__rmul__"),
}
_FAMILIES = {
    getattr(owner, name): family
    for family, names in _NAMES.items()
    for name in names
    for owner in (torch, Tensor, F)
    if hasattr(owner, name)
}

# The weight of a loss over no target that is not zero, as with a penalty: it still makes an update.
NEXT_TO_NOTHING = 1e-12
# What must be watched for a kind of count, where that is more than its own family.
_WATCHED = {
    "sum": ("sum", "divisor", "mean", "classes", "samples"),  # A loss may have reduction="sum".
    "total": ("mean", "divisor"),
    "divisor": ("divisor", "reciprocal"),
    "scale": ("divisor",),
    "axis": ("mean",),
}


class CountIndex(NamedTuple):
    """Where a count is among those of its kind.

    Eager code goes by the site, since calls come and go around it. A trace has no sites.

    Attributes:
        behind: How many come after it.
        site: The instruction that makes it.
        behind_at_site: How many of those after it are made there too.
    """

    behind: int = 0
    site: str = ""
    behind_at_site: int = 0


class Count(NamedTuple):
    """One call that reduces or divides.

    Attributes:
        value: The number of things that it averages, the sum that it makes, or its divisor.
        node: The autograd node that it made, if any.
    """

    kind: str
    value: Any
    result: Tensor
    node: Any
    site: str


class Counts(TorchFunctionMode):
    """Lists the counts of some kinds, or of all, in the code that runs inside. It can be compiled.

    >>> with Counts(["classes"]) as counts:
    ...     _ = F.cross_entropy(torch.zeros(3, 2), torch.tensor([0, -100, 1]))
    >>> counts.weight("classes", CountIndex(), torch.tensor(0.7))
    tensor(2)
    """

    def __init__(self, kinds: list[str] | None = None) -> None:
        super().__init__()
        self._kinds = [*_NAMES, *_WATCHED] if kinds is None else kinds
        self._families = ["product", *(f for k in self._kinds for f in _WATCHED.get(k, [k]))]
        self.found: list[Count] = []
        self._zeros: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _FAMILIES and _FAMILIES[func] in self._families and isinstance(result, Tensor):
            self._note(_FAMILIES[func], result, args, kwargs or {})
        return result

    def _note(self, kind: str, result: Tensor, args: Any, kwargs: dict[str, Any]) -> None:
        given = [*args, *kwargs.values()]
        if kind == "product":
            if not result.ndim and any(type(each) in (int, float) and not each for each in given):
                self._zeros.append(result)
            return
        options = [each for each in given if isinstance(each, str)]
        value = given[1] if kind == "divisor" else given[0]
        if kind in ("divisor", "reciprocal"):
            # Activations are often scaled by a constant, which is no count.
            single = value.numel() == 1 if isinstance(value, Tensor) else result.numel() == 1
            kind = ("divisor" if result.numel() == 1 else "scale") if single else ""
        elif "none" in options or (result.numel() != 1 and kind != "mean"):
            kind = ""
        elif "sum" in options or kind == "sum":
            kind, value = "sum", result
        elif "batchmean" in options:
            kind = "samples"
        elif result.numel() != 1:
            kind = "axis"
        # A checkpointed block, once traced, may add to no list.
        if not kind or (kind in ("axis", "scale") and kind not in self._kinds):
            return
        if kind == "classes":
            value = _class_count(*args, **kwargs)
        elif kind == "nanmean":
            value = (~value.isnan()).sum()
        elif kind in ("mean", "axis", "samples"):
            value = value.numel() // max(result.numel(), 1)
        node, site = (None, "") if is_tracing() else (result.grad_fn, _site())
        self.found.append(Count(kind, value, result, node, site))

    def of(self, kind: str) -> list[Count]:
        """Return the counts of a kind. A `"total"` is the sum behind a mean, as of a mask."""
        if kind == "total":
            return [each._replace(value=each.result * each.value) for each in self.of("mean")]
        return [each for each in self.found if each.kind == kind]

    def places(self, kind: str) -> list[tuple[CountIndex, Count]]:
        """Return the counts of a kind with their places, the last first."""
        found, seen = [], Counter[str]()
        for behind, each in enumerate(reversed(self.of(kind))):
            found.append((CountIndex(behind, each.site, seen[each.site]), each))
            seen[each.site] += 1
        return found

    def weight(self, kind: str, place: CountIndex, loss: Tensor) -> Any:
        """Return what `loss` is a mean over, or `None` if the call took another path."""
        if any(loss is zero for zero in self._zeros):  # As in `output.sum() * 0`.
            return 0
        found, behind = self.of(kind), place.behind
        if there := [each for each in found if each.site and each.site == place.site]:
            found, behind = there, place.behind_at_site
        if len(found) <= behind:
            return 0 if not is_tracing() and loss == 0 else None
        count = found[-1 - behind].value
        if not isinstance(count, Tensor):
            return count
        count = count.detach().reshape(())
        if kind not in ("sum", "total"):
            return count
        # A divisor is often kept from zero, and then what it divides may still teach.
        empty = torch.full_like(loss, NEXT_TO_NOTHING, dtype=torch.float32)
        for each in self.of("divisor"):
            empty = torch.where((each.result.abs() > 0) & (each.value <= 1), 1, empty)
        return torch.where(count == 0, empty * (loss.abs() > 0), count).reshape(())


def _site() -> str:
    frame: Any = sys._getframe(3)
    while frame.f_globals.get("__name__", "").startswith(("torch.", "treadle.tasks.inspection")):
        frame = frame.f_back
    return f"{frame.f_code.co_qualname}:{frame.f_lasti}"


def counted_weight(index: Tensor, ignore_index: int, class_weights: Tensor | None) -> Tensor:
    """Return what a class-index loss divides its sum by."""
    counted = index != ignore_index
    if class_weights is None:
        return counted.sum() if is_tracing() else counted.count_nonzero()
    return (class_weights.to(index.device)[index.long() * counted] * counted).sum()


def _class_count(
    input: Tensor, target: Tensor, weight: Any = None, size_average: Any = None,
    ignore_index: int = -100, *others: Any, **options: Any,
) -> Any:  # fmt: skip
    if target.is_floating_point():
        return target.numel() // target.shape[min(1, target.ndim - 1)]
    return counted_weight(target, ignore_index, weight)
