"""Record the reductions and divisions in a loss: the candidates for its normalizer."""

import math
import sys
from collections import Counter
from functools import lru_cache
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle.internals.tracing import is_tracing

_ELEMENTWISE = (
    "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "gaussian_nll_loss",
    "soft_margin_loss", "hinge_embedding_loss", "kl_div", "binary_cross_entropy",
    "binary_cross_entropy_with_logits", "margin_ranking_loss",
)  # fmt: skip
_BY_ROWS = (
    "ctc_loss", "triplet_margin_loss", "triplet_margin_with_distance_loss", "cosine_embedding_loss",
    "multi_margin_loss", "multilabel_margin_loss", "multilabel_soft_margin_loss",
)  # fmt: skip
_NAMES = {
    "classes": ("cross_entropy", "nll_loss"),
    "nanmean": ("nanmean",),
    "sum": ("sum", "nansum", "count_nonzero"),
    "divisor": ("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"),
    "reciprocal": ("reciprocal", "__rdiv__", "__rtruediv__"),
    "mean": ("mean", *_ELEMENTWISE),
    "rows": _BY_ROWS,
    "factor": ("mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__"),
}
_FAMILIES = {
    getattr(owner, name): family
    for family, names in _NAMES.items()
    for name in names
    for owner in (torch, Tensor, F)
    if hasattr(owner, name)
}

# The weight of a nonzero loss with no targets, such as a bare penalty: it still makes an update.
NEGLIGIBLE_WEIGHT = 1e-12
# The families to record for a kind of count, where its own is not enough.
_WATCHED = {
    "sum": ("sum", "divisor", "mean", "classes", "rows"),  # A loss may have reduction="sum".
    "total": ("mean", "divisor"),
    "divisor": ("divisor", "reciprocal"),
    "scale": ("divisor",),
    "axis": ("mean",),
    "rows": ("rows", "mean"),  # A loss may have reduction="batchmean".
}


class CountIndex(NamedTuple):
    """Identifies one count among those of its kind, from one call of the loss to the next.

    Eager code uses the call site, since branches may add or remove other counts. Traced code has no
    call sites, and uses `from_end`.

    Attributes:
        from_end: How many counts of its kind follow it.
        site: The function of its call, and the place in that.
        from_end_at_site: How many of those have the same site.
    """

    from_end: int = 0
    site: str = ""
    from_end_at_site: int = 0


class Count(NamedTuple):
    """One call that reduces or divides.

    Attributes:
        value: The number of things that it averages, the sum that it makes, or its divisor. To
            multiply by a scalar, a `"factor"`, is to divide by its reciprocal.
        node: The autograd node that it made, if any.
    """

    kind: str
    value: Any
    result: Tensor
    node: Any
    site: str


class Counts(TorchFunctionMode):
    """Records the counts of the given kinds (by default all) inside the block. It is traceable.

    >>> with Counts(["classes"]) as counts:
    ...     _ = F.cross_entropy(torch.zeros(3, 2), torch.tensor([0, -100, 1]))
    >>> counts.weight("classes", CountIndex(), torch.tensor(0.7))
    tensor(2)

    Attributes:
        reductions: With `keep`, each reduction to a scalar that has a graph, with a copy of its
            result, the size of its input, and the first elements of each floating argument.
    """

    def __init__(self, kinds: list[str] | None = None, keep: bool = False) -> None:
        super().__init__()
        self._keep = keep
        self.reductions: list[tuple[Count, tuple[Tensor, int, list[Tensor]]]] = []
        self._kinds = [*_NAMES, *_WATCHED] if kinds is None else kinds
        self._families = ["factor", *(f for k in self._kinds for f in _WATCHED.get(k, [k]))]
        self.found: list[Count] = []
        self._zeros: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _FAMILIES and _FAMILIES[func] in self._families and isinstance(result, Tensor):
            record = self._record_factors if _FAMILIES[func] == "factor" else self._record
            record(func, result, args, kwargs or {})
        return result

    def _record_factors(self, func: Any, result: Tensor, args: Any, kwargs: dict[str, Any]) -> None:
        if not result.ndim and any(type(each) in (int, float) and not each for each in args):
            self._zeros.append(result)
        for each in args if "factor" in self._kinds else ():
            if isinstance(each, Tensor):
                if each.ndim or each.is_complex():
                    continue
            elif not isinstance(each, (int, float)):
                continue
            value = 1 / each if isinstance(each, Tensor) or each != 0 else math.inf
            node, site = (None, "") if is_tracing() else (result.grad_fn, _call_site())
            kept = result if result.numel() == 1 else torch.empty(0)  # It may be an activation.
            self.found.append(Count("factor", value, kept, node, site))

    def _record(self, func: Any, result: Tensor, args: Any, kwargs: dict[str, Any]) -> None:
        kind, given = _FAMILIES[func], [*args, *kwargs.values()]
        options = [each for each in given if isinstance(each, str)]
        value = given[1] if kind == "divisor" else given[0]
        if kind in ("divisor", "reciprocal"):
            # Activations are often scaled by a constant, which is not a normalizer.
            single = value.numel() == 1 if isinstance(value, Tensor) else result.numel() == 1
            kind = ("divisor" if result.numel() == 1 else "scale") if single else ""
        elif "none" in options or (result.numel() != 1 and kind != "mean"):
            kind = ""
        elif "sum" in options or kind == "sum":
            kind, value = "sum", result
        elif "batchmean" in options:
            kind = "rows"
        elif result.numel() != 1:
            kind = "axis"
        # Dynamo forbids appending to a list inside an activation-checkpointed block.
        if not kind or (kind in ("axis", "scale") and kind not in self._kinds):
            return
        if kind == "classes":
            value = _class_count(*args, **kwargs)
        elif kind == "nanmean":
            value = (~value.isnan()).sum()
        elif kind == "rows":
            axes = slice(1) if "batchmean" in options else slice(int(func is F.ctc_loss), -1)
            value = math.prod(value.shape[axes])
        elif kind in ("mean", "axis"):
            value = value.numel() // max(result.numel(), 1)
        node, site = (None, "") if is_tracing() else (result.grad_fn, _call_site())
        self.found.append(Count(kind, value, result, node, site))
        if self._keep and node is not None and kind not in ("divisor", "scale", "axis"):
            tensors = [each.detach() for each in given if isinstance(each, Tensor)]
            heads = [_head(t) for t in tensors if t.is_floating_point() and _is_dense(t)]
            kept = result.detach().clone(), tensors[0].numel(), heads
            self.reductions.append((self.found[-1], kept))

    def of(self, kind: str) -> list[Count]:
        """Return the counts of a kind. A `"total"` is the sum inside a mean, such as a mask's."""
        if kind == "total":
            return [each._replace(value=each.result * each.value) for each in self.of("mean")]
        return [each for each in self.found if each.kind == kind]

    def indexed(self, kind: str) -> list[tuple[CountIndex, Count]]:
        """Return the counts of a kind with their indices, the last first."""
        found, seen = [], Counter[str]()
        for from_end, each in enumerate(reversed(self.of(kind))):
            found.append((CountIndex(from_end, each.site, seen[each.site]), each))
            seen[each.site] += 1
        return found

    def weight(self, kind: str, index: CountIndex, loss: Tensor) -> Any:
        """Return the value of one count, or `None` if this call of the loss did not make it."""
        if any(loss is zero for zero in self._zeros):  # As in `output.sum() * 0`.
            return 0
        found, from_end = self.of(kind), index.from_end
        if there := [each for each in found if each.site and each.site == index.site]:
            found, from_end = there, index.from_end_at_site
        if len(found) <= from_end:
            return 0 if not is_tracing() and loss == 0 else None
        count = found[-1 - from_end].value
        if not isinstance(count, Tensor):
            return count
        if count.ndim or count.requires_grad:
            count = count.detach().reshape(())
        if kind not in ("sum", "total"):
            return count
        # A divisor is often clamped to 1, and its numerator may then still have a gradient.
        empty = torch.full_like(loss, NEGLIGIBLE_WEIGHT, dtype=torch.float32)
        for each in self.of("divisor"):
            empty = torch.where((each.result.abs() > 0) & (each.value <= 1), 1, empty)
        return torch.where(count == 0, empty * (loss.abs() > 0), count).reshape(())


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _head(tensor: Tensor, most: int = 4096) -> Tensor:
    """Return a copy of the first elements, without flattening all of a transposed tensor."""
    if tensor.numel() > most:
        tensor = tensor[: most // tensor[0].numel() + 1]
    return tensor.flatten()[:most].to(torch.float32, copy=True)


def _call_site() -> str:
    frame: Any = sys._getframe(3)
    while frame.f_globals.get("__name__", "").startswith(("torch.", "treadle.tasks.inspection")):
        frame = frame.f_back
    return _site(frame.f_code, frame.f_lasti)


@lru_cache(1024)
def _site(code: CodeType, offset: int) -> str:
    """Name an instruction by its place in the source, which stays if its function is outlined."""
    line, _, start, end = next(islice(code.co_positions(), offset // 2, None))
    return f"{code.co_qualname}:{(line or 0) - code.co_firstlineno}:{start}:{end}"


def counted_weight(index: Tensor, ignore_index: int, class_weights: Tensor | None) -> Tensor:
    """Return the denominator of `cross_entropy` or `nll_loss` with `reduction="mean"`."""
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
