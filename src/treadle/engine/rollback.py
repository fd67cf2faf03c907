"""Roll back what a non-finite step has changed."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from treadle.internals import buffer_slots, copy_each
from treadle.internals.eager_calls import flatten
from treadle.internals.tracing import is_tracing
from treadle.model.task_modules import TaskModules

Saved = list[tuple[Tensor, Tensor]]
Method = TypeVar("Method")
_CONDITIONAL: list[Any] = []


def conditional(after_update: Method) -> Method:
    """Declare that an `after_update` changes nothing unless its argument `applied` is true.

    Traced code then passes that, and needs no `only_if`. An override does not inherit this.
    """
    _CONDITIONAL.append(after_update)
    return after_update


def is_conditional(method: Any) -> bool:
    """Return whether a bound method has been declared `conditional`."""
    return getattr(method, "__func__", None) in _CONDITIONAL


def only_if(condition: Tensor, change: Callable[[], None], changed: list[Tensor]) -> None:
    """Make a `change` in place, but only if `condition` holds, in traced code.

    The change is always made, and each `changed` tensor then takes its new or its old value. The
    compiler fuses the two, and makes no copies.
    """
    saved = [(tensor, tensor.clone()) for tensor in changed]
    change()
    for tensor, old in saved:
        tensor.copy_(torch.where(condition, tensor, old))


def with_task(model: nn.Module, task: Any) -> nn.Module:
    """Join to the model the modules of its task and its loss, whose buffers may change too."""
    return nn.ModuleList([model, *TaskModules(task, model).following().values()])


class Buffers:
    """The tensors that a forward pass may change before any check can run, as BatchNorm does."""

    def __init__(self, model: nn.Module, others: Sequence[Tensor]) -> None:
        # Held by where they are kept, since a module may replace its buffer with a new tensor.
        holders = map(buffer_slots, model.modules())
        slots = [(holder, name) for holder in holders for name, _ in holder.items()]
        loose: dict[str, Tensor | None] = {str(index): t for index, t in enumerate(others)}
        slots += [(loose, name) for name in loose]
        self._slots = [(holder, name) for holder, name in slots if _can_change(holder[name])]
        # A mask of -inf, or a running minimum that starts at inf, is no sign of trouble.
        self._watched = [slot for slot in self._slots if _is_finite_float(slot[0][slot[1]])]

    def present(self) -> list[Tensor]:
        """Return the live buffers, in the order of `save`."""
        return _present(self._slots)

    def save(self) -> Saved:
        """Return each buffer with a copy."""
        if not (tensors := _present(self._slots)):
            return []
        if is_tracing() or tensors[0].is_cpu:
            return [(t, (t.detach() if t.requires_grad else t).clone()) for t in tensors]
        saved = [(tensor, torch.empty_like(tensor)) for tensor in tensors]
        with torch.no_grad():
            for live, copies in _by_kind(saved):  # One kernel for each dtype.
                copy_each(copies, live)
        return saved

    def magnitudes(self) -> list[Tensor]:
        """Return scalars that are all finite if the buffers are."""
        if not (watched := _present(self._watched)):
            return []
        if is_tracing():
            return [tensor.abs().max() for tensor in watched]
        return [torch.linalg.vector_norm(flatten(watched), math.inf)]

    def restore(self, saved: Saved, unless: Any = None) -> None:
        """Restore the saved values, `unless` the step was finite."""
        if unless is not None and is_tracing():
            for tensor, (_, old) in zip(_present(self._slots), saved, strict=True):
                if tensor.shape == old.shape:
                    tensor.copy_(torch.where(unless, tensor, old))
        elif saved and not unless:
            for (holder, name), (tensor, old) in zip(self._slots, saved, strict=False):
                if tensor.shape == old.shape:
                    tensor.data.copy_(old)
                else:  # It was resized in place, as an observer's is by its first batch.
                    tensor.data = old.clone()
                holder[name] = tensor


def _by_kind(saved: Saved) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
    """Return the buffers and their copies, for each dtype and device."""
    kinds: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
    for tensor, old in saved:
        live, copies = kinds.setdefault((old.dtype, old.device), ([], []))
        live.append(tensor)
        copies.append(old)
    return kinds.values()


def _present(slots: list[tuple[dict[str, Tensor | None], str]]) -> list[Tensor]:
    tensors = [holder[name] for holder, name in slots]
    return [tensor for tensor in tensors if tensor is not None]


def _can_change(tensor: Tensor | None) -> bool:
    if tensor is None or nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return False
    expanded = any(
        size > 1 and not gap for size, gap in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return not expanded and not tensor.is_inference()


def _is_finite_float(tensor: Tensor | None) -> bool:
    if tensor is None or not tensor.is_floating_point() or not tensor.numel():
        return False
    return bool(tensor.isfinite().all())
