"""Call the user's code once more than a plain loop would, and leave no trace of that call."""

import logging
import operator
import random
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from treadle.generators import can_be_moved, move_to, position
from treadle.internals import version
from treadle.internals.interception import BeforeWrites, set_version
from treadle.introspection import is_users, names_in, slots_of
from treadle.randomness import CPU, set_torch_state, torch_state

# Larger tensors are copied only when they are about to be written to; larger arrays never.
COPIED_VALUES = 2**18
MOST_OBJECTS = 500_000
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_LEFT_ALONE = (ModuleType, logging.Logger, Dataset, DataLoader)
_ONE_WAY = (Iterator, threading.Thread)
# A closure may reach the loop through `trainer`, and a hook FSDP or the compiler.
_MACHINERY = ("treadle.", "torch.distributed.", "torch._")
_OWN_PARTS = (
    "treadle.tasks.", "treadle.transforms.", "treadle.optim.scalar", "treadle.sklearn.",
    "treadle.multi_optimizer.phases",
)  # fmt: skip


class RandomState:
    """The global RNG state of torch, NumPy and Python at one moment."""

    def __init__(self, device: torch.device) -> None:
        self._torch = {each: torch_state(each) for each in {CPU, device}}
        self._numpy, self._python = np.random.get_state(), random.getstate()

    def changed(self, torch_too: bool = True) -> bool:
        """Return whether anything has been drawn since."""
        if torch_too and any(not torch_state(d).equal(old) for d, old in self._torch.items()):
            return True
        return random.getstate() != self._python or not _equal(np.random.get_state(), self._numpy)

    def restore(self) -> None:
        """Go back to that moment."""
        for device, state in self._torch.items():
            set_torch_state(device, state)
        np.random.set_state(self._numpy)
        random.setstate(self._python)


class Undo:
    """The state that can be reached from `roots`, and the RNG state, as they are now.

    That is attributes, containers, closures, the globals and class attributes that the user's own
    functions name, generators, arrays and tensors.

    Attributes:
        complete: False if the roots reach what cannot be put back: an iterator, an open file or a
            thread. Code that holds such a thing must not be called for a trial.
        random: The global RNG state.

    >>> model = nn.BatchNorm1d(1)
    >>> with Undo([model]).trial():
    ...     model.calls = len(model(torch.tensor([[1.0], [3.0]])))
    >>> model.running_mean, hasattr(model, "calls")
    (tensor([0.]), False)
    """

    def __init__(self, roots: Iterable[Any], device: torch.device = CPU) -> None:
        self.complete = True
        self.random = RandomState(device)
        # For each piece of state: how to read it, how to write it, and what it was.
        self._slots: list[tuple[Callable[[], Any], Callable[[Any], Any], Any]] = []
        self._generators: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor, int]] = []
        self._values: list[tuple[Any, Any]] = []
        self._large: dict[int, list[Tensor]] = {}
        seen: dict[int, Any] = {}
        waiting = list(roots)
        while waiting and len(seen) < MOST_OBJECTS:
            item = waiting.pop()
            if type(item) not in _ATOMS and id(item) not in seen:
                seen[id(item)] = item
                waiting += self._note(item)
        self.complete &= not waiting

    def recording(self) -> AbstractContextManager[Any]:
        """Return a context in which writes to large tensors are recorded too."""
        return BeforeWrites(self._before_write) if self._large else nullcontext()

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Run a block, and then restore. It can be used again."""
        try:
            with self.recording():
                yield
        finally:
            self.restore()

    def changed(self) -> bool:
        """Return whether any of the state has changed, the generators' aside."""
        return (
            any(not _identical(read(), old) for read, _, old in self._slots)
            or any(not _same_memory(tensor, data) for tensor, data, _ in self._tensors)
            or any(not _equal(live, old) for live, old in self._values)
        )

    def gained(self) -> bool:
        """Return whether anything now holds a new object, other than a count or a flag."""
        for read, _, old in self._slots:
            known = set(map(id, old))
            if any(
                id(new) not in known and not isinstance(new, int | str | None) for new in read()
            ):
                return True
        return False

    def drew(self, torch_too: bool = True) -> bool:
        """Return whether any generator, global or private, has moved."""
        own = [(g, old) for g, old in self._generators if torch_too or type(old) is not Tensor]
        return self.random.changed(torch_too) or any(not _equal(position(g), o) for g, o in own)

    def restore(self) -> None:
        """Put everything back."""
        for read, write, old in self._slots:
            if not _identical(read(), old):
                write(old)
        for live, old in self._values:
            live[...] = old
        for tensor, data, writes in self._tensors:
            if not _same_memory(tensor, data):
                tensor.data = data
            if version(tensor) != writes:
                set_version(tensor, writes)
        for generator, state in self._generators:
            move_to(generator, state)
        self.random.restore()

    def _slot(self, read: Callable[[], list[Any]], write: Callable[[Any], Any]) -> list[Any]:
        self._slots.append((read, write, old := read()))
        return old

    def _note(self, item: Any) -> Iterable[Any]:
        """Record one object's own state, and return the objects that it holds."""
        if isinstance(item, dict):
            return self._slot(lambda: [*item, *item.values()], partial(_refill_dict, item))
        if isinstance(item, list | set | deque):
            return self._slot(partial(list, item), partial(_refill, item))
        if isinstance(item, tuple | frozenset):
            return item
        if isinstance(item, Tensor):
            self._note_tensor(item)
        elif isinstance(item, np.ndarray):
            if item.flags.writeable and item.size <= COPIED_VALUES and item.dtype != object:
                self._values.append((item, item.copy()))
        elif can_be_moved(item):
            self._generators.append((item, position(item)))
        elif isinstance(item, FunctionType):
            return self._note_function(item)
        elif isinstance(item, MethodType):
            return item.__self__, item.__func__
        elif isinstance(item, partial):
            return item.func, item.args, item.keywords
        elif isinstance(item, staticmethod | classmethod | property):
            return [item.fget if isinstance(item, property) else item.__func__]
        elif isinstance(item, type):
            return self._note_class(item)
        elif isinstance(item, _ONE_WAY):
            self.complete = False
        elif hasattr(item, "__self__") and not hasattr(item, "__dict__"):  # As `seen.append` is.
            return [item.__self__]
        elif not _is_left_alone(item):
            held = [getattr(item, "__dict__", None), type(item)]
            for name in filter(partial(hasattr, item), slots_of(type(item))):
                held += self._slot(partial(_attribute, item, name), partial(_set, item, name))
            return held
        return ()

    def _note_tensor(self, tensor: Tensor) -> None:
        if not _is_plain(tensor) or tensor.is_inference():
            return
        data = tensor.data
        self._tensors.append((tensor, data, version(tensor)))
        if tensor.numel() > COPIED_VALUES:
            self._large.setdefault(data.untyped_storage().data_ptr(), []).append(data)
        elif 0 not in data.stride():
            self._values.append((data, data.clone()))

    def _before_write(self, tensor: Tensor) -> None:
        if _is_plain(tensor):
            for data in self._large.pop(tensor.untyped_storage().data_ptr(), ()):
                self._values += [] if 0 in data.stride() else [(data, data.clone())]

    def _note_function(self, function: FunctionType) -> list[Any]:
        held: list[Any] = [function.__defaults__, function.__kwdefaults__, vars(function)]
        for cell in function.__closure__ or ():
            held += self._slot(partial(_contents, cell), partial(_fill, cell))
        if is_users(function.__module__):
            held += self._note_names(
                function.__globals__, dict.fromkeys(names_in(function.__code__)), None
            )
        return held

    def _note_class(self, kind: type) -> list[Any]:
        if not is_users(kind.__module__):
            return []
        return [*self._note_names(vars(kind), list(vars(kind)), kind), *kind.__bases__]

    def _note_names(self, space: Any, names: Iterable[str], owner: type | None) -> list[Any]:
        present = [name for name in names if name in space]

        def write(values: list[Any]) -> None:
            put = space.__setitem__ if owner is None else partial(setattr, owner)
            for name, value in zip(present, values, strict=True):
                if space.get(name) is not value:
                    put(name, value)

        return self._slot(lambda: [space.get(name) for name in present], write)


def _is_plain(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)


def _is_left_alone(item: Any) -> bool:
    if isinstance(item, nn.modules.lazy.LazyModuleMixin):  # Its first call changes its class.
        return True
    home = str(type(item).__module__)
    machinery = home.startswith(_MACHINERY) and not home.startswith(_OWN_PARTS)
    return (machinery and not isinstance(item, nn.Module)) or isinstance(item, _LEFT_ALONE)


def _attribute(item: Any, name: str) -> list[Any]:
    return [getattr(item, name, None)]


def _set(item: Any, name: str, values: list[Any]) -> None:
    object.__setattr__(item, name, values[0])


def _contents(cell: Any) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # The variable is yet to be assigned.
        return []


def _fill(cell: Any, contents: list[Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]
    else:
        del cell.cell_contents


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _refill_dict(mapping: dict[Any, Any], flat: list[Any]) -> None:
    mapping.clear()
    half = len(flat) // 2
    for key, value in zip(flat[:half], flat[half:], strict=True):
        mapping[key] = value


def _identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _same_memory(tensor: Tensor, data: Tensor) -> bool:
    return tensor.data_ptr() == data.data_ptr() and tensor.shape == data.shape


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return bool(((first == second) | ((first != first) & (second != second))).all())
    if isinstance(first, np.ndarray):
        return first.tobytes() == second.tobytes()
    if isinstance(first, dict):
        return all(_equal(value, second[key]) for key, value in first.items())
    if isinstance(first, tuple) and first and isinstance(first[0], str):  # NumPy's legacy state.
        return all(map(_equal, first, second))
    return bool(first == second)
