"""Observe, with `TorchFunctionMode`s, how a user's loss or model uses its arguments.

Metrics and shape alignment follow what a real call does, never a name or a guess from values.
"""

import math
from collections.abc import Callable
from typing import Any, TypeGuard, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from treadle.metrics.accumulator import Scores
from treadle.nested import leaves

# These only rearrange or convert values, so their result is still the target.
_REARRANGING = frozenset({
    "view", "reshape", "flatten", "ravel", "contiguous", "squeeze", "unsqueeze", "transpose",
    "permute", "t", "T", "mT", "long", "to", "detach", "clone", "pad",
})  # fmt: skip
# These take only a dtype or a shape from their second argument.
_LIKE_OTHER = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})
_SCORES: dict[str, Scores] = {
    **dict.fromkeys(("sigmoid", "log_sigmoid", "softmax", "log_softmax"), "logits"),
    **dict.fromkeys(("cross_entropy", "nll_loss", "binary_cross_entropy_with_logits"), "logits"),
    **dict.fromkeys(("binary_cross_entropy", "log"), "probabilities"),
    **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"), "values"),
}
_CLASS_LOSSES = frozenset({"cross_entropy", "nll_loss", "multi_margin_loss"})
_ALONG_CLASSES = frozenset({"softmax", "log_softmax", "logsumexp", "gather"})
# An axis keeps its stride in the first kind, and its place in row-major order in the second.
_PERMUTING = frozenset({
    "transpose", "permute", "t", "T", "mT", "movedim", "moveaxis", "swapaxes", "swapdims",
})  # fmt: skip
_RESHAPING = frozenset({
    "view", "reshape", "flatten", "squeeze", "unsqueeze", "__getitem__", "narrow", "index_select",
})  # fmt: skip


class PredictionUses(TorchFunctionMode):
    """Records what a prediction is used as, and which of its axes holds the classes.

    >>> prediction = torch.zeros(3, 3, 3)
    >>> with PredictionUses() as uses:
    ...     _ = F.cross_entropy(prediction.flatten(0, 1), torch.zeros(9, dtype=torch.int64))
    >>> uses.scores(prediction), uses.class_axis(prediction)
    ('logits', -1)
    """

    def __init__(self) -> None:
        super().__init__()
        self._scores: list[tuple[StorageWeakRef, Scores]] = []
        self._axis_ids = WeakIdKeyDictionary()  # For each tensor, an object for each axis.
        self._in_loss: set[object] = set()
        self._normalized: set[object] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(func), kwargs or {}
        if name in _SCORES and args and (storage := _storage(args[0])) is not None:
            self._scores.append((storage, _SCORES[name]))
        result = func(*args, **kwargs)
        source = args[0] if args else kwargs.get("input")
        if not _has_axes(source):
            return result
        if name in _CLASS_LOSSES:
            self._in_loss.add(self._axes(source)[1])
        axis = args[1] if len(args) > 1 else kwargs.get("dim")
        if name in _ALONG_CLASSES and type(axis) is int:
            self._normalized.add(self._axes(source)[axis])
        if _has_axes(result) and result not in self._axis_ids:
            sliced = name == "__getitem__" and not leaves(args[1], (Tensor, list))
            by_stride = sliced or name in _PERMUTING
            if by_stride or name in _RESHAPING or result.shape == source.shape:
                known = dict(zip(_layout(source, by_stride), self._axes(source), strict=True))
                self._axis_ids[result] = [
                    known.get(at) or object() for at in _layout(result, by_stride)
                ]
        return result

    def _axes(self, tensor: Tensor) -> list[object]:
        if len(self._axis_ids.get(tensor, ())) != tensor.ndim:
            self._axis_ids[tensor] = [object() for _ in tensor.shape]
        return cast(list[object], self._axis_ids[tensor])

    def scores(self, prediction: Any) -> Scores | None:
        """Return what it and its views were used as, if that was only one thing."""
        own = _storage(prediction)
        found = {scores for storage, scores in self._scores if own is not None and storage == own}
        return found.pop() if len(found) == 1 else None

    def class_axis(self, prediction: Any) -> int | None:
        """Return 1 or -1, if only one of those two axes was seen to hold the classes."""
        if not _has_axes(prediction) or prediction.ndim < 3:
            return None
        for used in (self._in_loss, self._normalized):
            if found := [axis for axis in (1, -1) if self._axes(prediction)[axis] in used]:
                return found[0] if len(found) == 1 else None
        return None


def _storage(value: Any) -> StorageWeakRef | None:
    plain = type(value) is Tensor and value.layout == torch.strided
    return StorageWeakRef(value.untyped_storage()) if plain else None


def _has_axes(value: Any) -> TypeGuard[Tensor]:
    dense = type(value) is Tensor and value.layout == torch.strided and not value.is_nested
    return dense and value.ndim > 1


def _layout(tensor: Tensor, by_stride: bool) -> list[tuple[int, int]]:
    """Return the size of each axis, with its stride in memory or in row-major order."""
    shape = tensor.shape
    row_major = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return list(zip(shape, tensor.stride() if by_stride else row_major, strict=True))


class ClassTargets(TorchFunctionMode):
    """Traces a target into `cross_entropy` or `nll_loss`, for its `ignore_index` and shift.

    >>> target = torch.tensor([[1, 2, 0]])
    >>> with ClassTargets(target) as seen:
    ...     _ = F.cross_entropy(torch.zeros(1, 3, 2), target[:, 1:], ignore_index=0)
    >>> seen.ignore_index, seen.shifted
    (0, True)
    """

    def __init__(self, target: Tensor) -> None:
        super().__init__()
        self._forms: list[tuple[Tensor, bool]] = [(target, False)]
        self._ignored: set[int] = set()
        self._uses: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        scores = func in (F.cross_entropy, F.nll_loss)
        given = args[scores] if len(args) > scores else None
        for shifted in [shifted for form, shifted in self._forms if form is given][:1]:
            name = _name(func)
            if scores:  # Both pass all their options as keywords.
                self._ignored.add(kwargs["ignore_index"])
                self._uses.add("next" if shifted else "own")
            elif name in _REARRANGING:
                self._forms.append((result, shifted))
            elif name == "__getitem__" and type(args[1]) is tuple and type(args[1][-1]) is slice:
                if args[1][-1] == slice(1, None):
                    self._forms.append((result, True))
                    self._uses.add("next")
                elif args[1][-1] == slice(None, -1):
                    self._uses.add("previous")
        return result

    @property
    def ignore_index(self) -> int | None:
        """The `ignore_index` that was used, if there was only one."""
        return next(iter(self._ignored)) if len(self._ignored) == 1 else None

    @property
    def shifted(self) -> bool | None:
        """Whether each position is scored on the next token; `None` if no use was seen."""
        return self._uses == {"next"} if self._uses else None


class WouldBroadcast(Exception):
    """The loss was about to pair each prediction with every target."""


class BroadcastDetector(TorchFunctionMode):
    """Raises `WouldBroadcast` when an operation combines `(N, 1)` and `(N,)` into `(N, N)`.

    Attributes:
        met: Whether any operation has taken both the prediction and the target.
    """

    def __init__(self, prediction: Tensor, target: Tensor) -> None:
        super().__init__()
        self._longer = prediction.ndim > target.ndim
        # What each tensor was computed from. Holding it keeps its id from being reused.
        self._origins = {id(prediction): (prediction, {"prediction"})}
        self._origins[id(target)] = target, {"target"}
        self.met = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name(func)
        tensors = leaves(args[:1] if name in _LIKE_OTHER else (args, kwargs))
        known = [self._origins[id(tensor)] for tensor in tensors if id(tensor) in self._origins]
        predicted = [tensor for tensor, origin in known if "prediction" in origin]
        given = [tensor for tensor, origin in known if "prediction" not in origin]
        pairs = [(p, t) if self._longer else (t, p) for p in predicted for t in given]
        self.met |= bool(pairs)
        wide = [a for a, b in pairs if b.ndim and a.shape == (*b.shape, 1)]
        if wide and (name.endswith("_loss") or name.startswith(("binary_cross", "kl_div"))):
            raise WouldBroadcast
        try:
            result = func(*args, **kwargs or {})
        except RuntimeError:
            if wide:
                raise WouldBroadcast from None
            raise
        made = leaves(result)
        for a in wide:
            crossed = a.numel() * a.shape[-2]
            if any(tensor.ndim == a.ndim and tensor.numel() == crossed for tensor in made):
                raise WouldBroadcast
        for tensor in made if known else ():
            self._origins[id(tensor)] = tensor, set().union(*(origin for _, origin in known))
        return result


def differ_by_a_column(prediction: Any, target: Any) -> bool:
    """Return whether two tensors have shapes such as `(N, 1)` and `(N,)`."""
    if not isinstance(prediction, Tensor) or not isinstance(target, Tensor):
        return False
    shorter, longer = prediction.shape, target.shape
    if len(shorter) > len(longer):
        shorter, longer = longer, shorter
    return len(longer) == len(shorter) + 1 > 1 and longer == (*shorter, 1)


def _name(func: Callable[..., Any]) -> str:
    named: Any = func
    named = named.__self__ if getattr(named, "__name__", "") == "__get__" else named
    return getattr(named, "__name__", "")
