"""For verification: run a function, list all that it returned and changed, and undo it."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from treadle.engine.gradients import BatchGradients
from treadle.engine.step import StepResult
from treadle.introspection import home_of
from treadle.nested import named_items
from treadle.undo import Undo


class Effect(NamedTuple):
    """A result, or the change in a value. `rounding` is the norm of an ulp of each element."""

    change: Tensor
    rounding: float


# By the `id` of what holds the value, and by its name. What is not listed has not changed.
Effects = dict[tuple[int, str], Effect]
Changes = Sequence[tuple[Any, list[str]]]
_ABSENT = object()


class Trials(Undo):
    """The state that each trial starts from, and that is put back after it.

    Args:
        inputs: The tensors that compiled code may write to, which no dispatch mode sees it do.
        changes: Containers, and objects with some of their attributes, that are known to change,
            whether or not the roots reach them.
    """

    def __init__(
        self,
        roots: Sequence[Any],
        inputs: Sequence[Tensor],
        device: torch.device,
        changes: Changes = (),
    ) -> None:
        self._holders: list[Any] = []  # One for each slot.
        self._private: set[int] = set()
        self._names: dict[int, str] = {}
        super().__init__([*roots, *inputs], device)
        self._names |= names_of(roots)
        for item, attributes in changes:
            if isinstance(item, dict | list | set | deque):
                self._note(item)
            self._slot(partial(_attributes, item, attributes), partial(_assign, item, attributes))
            self._holders.append({})
        # On the host, since they may be most of what a device holds.
        self._inputs = {id(t): (t, _copy(t)) for t in inputs if t.layout == torch.strided}
        self._constants = [each for each in inputs if not each.requires_grad]
        for tensor, old in self._inputs.values():
            if type(tensor) not in (Tensor, nn.Parameter):
                _same(tensor, old)  # If a subclass cannot do this, let it raise before any trial.
            elif self._large:
                self._large.pop(tensor.untyped_storage(), None)

    def run(
        self, function: Callable[[], Any], moved: Iterable[tuple[Tensor, Tensor]] = ()
    ) -> Effects:
        """Return the effects of `function`, with each input in `moved` set to another value."""
        try:
            start = self._inputs.copy()
            for tensor, value in moved:
                tensor.data.copy_(value)
                start[id(tensor)] = tensor, _copy(tensor)
            result = function()
            copies = {id(live): (live, old) for live, old in self._values}
            for tensor, data, _ in self._tensors:
                if copy := copies.pop(id(data), None):
                    start.setdefault(id(tensor), (tensor, copy[1]))
            return dict(self._effects(result, start | copies))
        finally:
            self.restore()

    def restore(self) -> None:
        super().restore()
        for tensor, old in self._inputs.values():
            if not _same(tensor, old):
                tensor.data.copy_(old)
        for tensor in self._constants:
            if tensor.requires_grad and tensor.is_leaf:  # A loss has differentiated by it.
                tensor.requires_grad_(False).grad = None
        torch.clear_autocast_cache()  # It may hold casts of moved weights.

    def _note(self, item: Any) -> Iterable[Any]:
        if isinstance(item, torch.optim.Optimizer) or home_of(type(item)).startswith("treadle."):
            self._private.add(id(getattr(item, "__dict__", None)))  # Eager code keeps notes there.
        if isinstance(item, dict):
            self._names |= {
                id(v): f"the tensor {k!r}"
                for k, v in item.items()
                if isinstance(k, str) and torch.is_tensor(v)
            }
        held = super()._note(item)
        self._holders += [item] * (len(self._slots) - len(self._holders))
        return held

    def _effects(
        self, result: Any, start: Mapping[int, tuple[Any, Any]]
    ) -> Iterator[tuple[tuple[int, str], Effect]]:
        for name, value in _flatten("", _described(result)):
            yield (0, f"the {name or 'result'}"), _effect(value)
        for key, (live, old) in start.items():
            if _is_numeric(live) and not _same(live, old):
                name = self._names.get(key, f"a tensor of shape {tuple(live.shape)}")
                yield (key, f"the change in {name}"), _effect(live, old)
        for holder, (read, _, old) in zip(self._holders, self._slots, strict=True):
            now = read()
            if id(holder) in self._private or [*map(id, now)] == [*map(id, old)]:
                continue
            before, after = _by_key(holder, old), _by_key(holder, now)
            after["len()"], before["len()"] = len(after), len(before)
            for key, value in after.items():
                if value is not (was := before.get(key)):
                    label = self._names.get(id(was), f"the Python value {key!r}")
                    was = start[id(was)][1] if id(was) in start else was
                    for name, each in _flatten(label, value):
                        yield (id(holder), f"the change in {name}"), _effect(each, was)


def _attributes(item: Any, names: list[str]) -> list[Any]:
    return [*names, *(getattr(item, name, _ABSENT) for name in names)]


def _assign(item: Any, names: list[str], old: list[Any]) -> None:
    for name, value in zip(names, old[len(names) :], strict=True):
        if getattr(item, name, _ABSENT) is not value:
            delattr(item, name) if value is _ABSENT else setattr(item, name, value)


def _by_key(holder: Any, contents: list[Any]) -> dict[Any, Any]:
    half = len(contents) // 2
    if isinstance(holder, dict):
        return dict(zip(contents[:half], contents[half:], strict=True))
    return {} if isinstance(holder, set) else dict(enumerate(contents))


def names_of(roots: Sequence[Any]) -> dict[int, str]:
    """Name, by `id`, the tensors of the modules and optimizers among the roots."""
    names: dict[int, str] = {}
    for root in roots:
        if isinstance(root, nn.Module):
            named = [*root.named_parameters(), *root.named_buffers()]
            names = {id(tensor): repr(name) for name, tensor in named} | names
        elif isinstance(root, torch.optim.Optimizer):
            for parameter, state in root.state.items():
                owner = names.get(id(parameter), "a parameter")
                names |= {id(v): f"{k} of {owner}" for k, v in state.items() if torch.is_tensor(v)}
    return names


def _described(result: Any) -> Any:
    """Name the parts of a stage's result. One that nobody will use is only a NaN."""
    if isinstance(result, StepResult):
        applied, loss, weight, norm, *_ = result.numbers.tolist()
        found = {"loss": loss, "loss's weight": weight, "gradient norm": norm}
        return found | {"log": result.logs, "output": result.outputs} if applied else _UNUSED
    if isinstance(result, BatchGradients):
        found = result._asdict()
        return {"gradient of": found.pop("gradients")} | found if result.weight != 0 else _UNUSED
    return result


_UNUSED = {"loss": math.nan}


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if _is_numeric(value):
        yield name, value
    elif isinstance(value, str):
        yield f"{name} ({value!r})", 1
    else:
        items = dict(enumerate(value)) if isinstance(value, tuple | list) else named_items(value)
        for key, item in (items or {}).items():
            yield from _flatten(f"{name} {key!r}" if name else _first_name(key), item)


def _first_name(key: Any) -> str:
    return key if isinstance(key, str) else f"result {key}"


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, Tensor | int | float)


def _effect(value: Any, old: Any = None) -> Effect:
    value = _copy(value)
    inexact = value.is_floating_point() or value.is_complex()
    ulp = torch.finfo(value.dtype).eps if inexact else 0.0
    value = value.to(torch.promote_types(value.dtype, torch.float32) if inexact else torch.float64)
    rounding = ulp * finite_norm(value)
    if _is_numeric(old) and (old := _tensor(old).to(value)).shape == value.shape:
        value -= old if old.sum().isfinite() else old.nan_to_num(0, 0, 0)
    return Effect(value, rounding)


def finite_norm(tensor: Tensor) -> float:
    """Return the 2-norm of the finite elements."""
    if math.isfinite(quick := float(torch.linalg.vector_norm(tensor))):
        return quick
    return float(torch.linalg.vector_norm(tensor.abs().nan_to_num(0, 0), dtype=torch.float64))


def _copy(value: Any) -> Tensor:
    return _tensor(value).to("cpu", copy=True)


def _tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().to_dense()
    return torch.from_numpy(np.array(float(value) if isinstance(value, int) else value))


def _same(live: Any, old: Any) -> bool:
    if not isinstance(live, Tensor):
        return bool(live.tobytes() == old.tobytes())
    live, old = live.detach().cpu(), old.cpu()
    if (equal := bool(live.equal(old))) or live.shape != old.shape or not old.sum().isnan():
        return equal
    return bool(((live == old) | (live.isnan() & old.isnan())).all())
