"""See through a loss of the user's own that hands its target on to `cross_entropy` or `nll_loss`.

Sequence models nearly always flatten their output in such a function. Taken for a mean over the
samples, its value would depend on the batch size, and the metrics would score the padding.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle.internals import version

# These keep each value once. Comparing values instead would let a batch that happens to have no
# padding pass a mask off as a reshape.
_REARRANGING = frozenset({
    "view", "reshape", "flatten", "ravel", "contiguous", "squeeze", "unsqueeze", "transpose",
    "permute", "t", "T", "mT", "long", "to", "detach", "clone",
})  # fmt: skip


class _Calls(TorchFunctionMode):
    """Lists the options and the result of each class-index loss that gets the whole target."""

    def __init__(self, target: Tensor) -> None:
        super().__init__()
        self._forms = [target]
        self.seen: list[tuple[dict[str, Any], Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        named = func.__self__ if getattr(func, "__name__", "") == "__get__" else func
        if getattr(named, "__name__", "") in _REARRANGING and args and self._is_target(args[0]):
            self._forms.append(result)
        elif func in (F.cross_entropy, F.nll_loss) and self._is_target(args[1]):
            self.seen.append((kwargs, result))  # They hand all their options on as keywords.
        return result

    def _is_target(self, value: Any) -> bool:
        return any(value is form for form in self._forms)


class _Shifts(_Calls):
    """Follows the target through the padding and the slice with which a model may shift it."""

    shifted = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if func in (F.pad, Tensor.__getitem__) and self._is_target(args[0]):
            last = args[1][-1] if type(args[1]) is tuple and args[1] else None
            shifts = isinstance(last, slice) and last == slice(1, None)
            self._forms += [result] if shifts or func is F.pad else []
            self.shifted |= shifts
        return result


def watched_model(call: Callable[[], Any], labels: Tensor) -> tuple[Any, bool]:
    """Run a model that carries its loss, and tell whether it scores each place on the next label.

    The class of the result decides only where the loss is out of sight: Bart's decoder gives a
    `CausalLMOutput` and does not shift, while Reformer shifts and gives none.
    """
    with _Shifts(labels) as calls:
        result = call()
    return result, calls.shifted if calls.seen else "CausalLM" in type(result).__name__


def watched_call(
    function: Callable[..., Tensor], prediction: Any, target: Tensor
) -> tuple[Tensor, dict[str, Any]]:
    """Call a loss, and give its value and the options of the torch loss that got `target`.

    `ignore_index` holds whatever else the function does. `reduction` and `weight` are given only
    if it returns that loss untouched, and has no class weights, which may change at each call.

    >>> import torch
    >>> loss = lambda scores, y: F.cross_entropy(scores.flatten(0, 1), y.flatten(), ignore_index=0)
    >>> watched_call(loss, torch.zeros(1, 2, 3), torch.tensor([[2, 0]]))[1]
    {'ignore_index': 0, 'reduction': 'mean', 'weight': None}
    """
    with _Calls(target) as calls:
        loss = function(prediction, target)
    if len({options["ignore_index"] for options, _ in calls.seen}) != 1:
        return loss, {}
    options, result = calls.seen[-1]
    found = {"ignore_index": options["ignore_index"]}
    if result is not loss or version(result) or options["weight"] is not None:
        return loss, found
    return loss, found | {"reduction": options["reduction"], "weight": None}
