"""Run the user's code once more than a plain loop would, and then restore all that it changed.

`Undo` is the one way to do that. Only the rollback of a non-finite update, which every step pays
for, has cheaper means: `OptimizerBackup` and the step's copy of the buffers.
"""

import logging
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from treadle.generators import get_state, is_generator, set_state
from treadle.internals import version
from treadle.internals.interception import BeforeWrites, set_version
from treadle.introspection import (
    ABSENT,
    BINDINGS,
    home_of,
    is_users,
    is_wrapper,
    set_attribute,
    slots_of,
    variables_of,
    walk,
)
from treadle.randomness import CPU, RandomState, equal

# Larger tensors are copied only when they are about to be written to; larger arrays never.
COPIED_VALUES = 2**18
MOST_OBJECTS = 500_000
# A lazy module's first call changes its class.
_SKIPPED = ModuleType, logging.Logger, Dataset, DataLoader, nn.modules.lazy.LazyModuleMixin
# A closure may reach the loop through `trainer`, and a hook FSDP or the compiler.
_MACHINERY = "treadle.", "torch.distributed.", "torch._"


class Undo:
    """The state that can be reached from `roots`, and the RNG state, as they are now.

    That is attributes, containers, closures, the globals and class attributes that the user's own
    functions name, generators, arrays and tensors.

    Attributes:
        complete: False if the roots reach what cannot be restored: an iterator, an open file or a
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
        # By storage: the address of a copy-on-write tensor changes with its first write.
        self._large: dict[torch.UntypedStorage, list[Tensor]] = {}
        objects = walk(enumerate(roots), lambda _, item: enumerate(self._note(item)), {})
        if next(islice(objects, MOST_OBJECTS, None), None):
            self.complete = False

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
        """Return whether any of the state has changed, other than RNG state."""
        return (
            any(not _identical(read(), old) for read, _, old in self._slots)
            or any(not _same_memory(tensor, data) for tensor, data, _ in self._tensors)
            or any(not equal(live, old) for live, old in self._values)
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
        """Return whether any generator, global or private, has advanced."""
        own = [(g, old) for g, old in self._generators if torch_too or type(old) is not Tensor]
        return self.random.changed(torch_too) or any(not equal(get_state(g), o) for g, o in own)

    def restore(self) -> None:
        """Restore everything."""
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
            set_state(generator, state)
        self.random.restore()

    def _slot(self, read: Callable[[], list[Any]], write: Callable[[Any], Any]) -> list[Any]:
        self._slots.append((read, write, old := read()))
        return old

    def _note(self, item: Any) -> Iterable[Any]:
        """Record one object's own state, and return the objects that it holds."""
        if isinstance(item, dict):
            return self._slot(partial(_flat, item), partial(_refill_dict, item))
        if isinstance(item, list | set | deque):
            return self._slot(partial(list, item), partial(_refill, item))
        if isinstance(item, tuple | frozenset):
            return item
        if isinstance(item, Tensor):
            self._note_tensor(item)
        elif isinstance(item, np.ndarray):
            if item.flags.writeable and item.size <= COPIED_VALUES and item.dtype != object:
                self._values.append((item, item.copy()))
        elif is_generator(item):
            self._generators.append((item, get_state(item)))
        elif isinstance(item, FunctionType):
            return [vars(item), *self._note_variables(item)]
        elif isinstance(item, BINDINGS):
            return variables_of(item).values()
        elif isinstance(item, type):
            return [*self._note_variables(item), *item.__bases__] if is_users(home_of(item)) else ()
        elif isinstance(item, Iterator | threading.Thread):
            self.complete = False
        elif hasattr(item, "__self__") and not hasattr(item, "__dict__"):  # As `seen.append` is.
            return [item.__self__]
        elif not _is_skipped(item):
            slots = self._note_variables(item) if slots_of(type(item)) else ()
            return [getattr(item, "__dict__", None), type(item), *slots]
        return ()

    def _note_variables(self, owner: Any) -> list[Any]:
        return self._slot(lambda: _flat(variables_of(owner)), partial(_reassign, owner))

    def _note_tensor(self, tensor: Tensor) -> None:
        if not _is_plain(tensor) or tensor.is_inference():
            return
        data = tensor.data
        self._tensors.append((tensor, data, version(tensor)))
        if tensor.numel() > COPIED_VALUES:
            self._large.setdefault(data.untyped_storage(), []).append(data)
        elif 0 not in data.stride():
            self._values.append((data, data.clone()))

    def _before_write(self, tensor: Tensor) -> None:
        if _is_plain(tensor):
            for data in self._large.pop(tensor.untyped_storage(), ()):
                self._values += [] if 0 in data.stride() else [(data, data.clone())]


def _is_plain(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)


def _is_skipped(item: Any) -> bool:
    home = home_of(item)
    holds_state = isinstance(item, nn.Module) or is_wrapper(item) or home == "treadle.optim.scalar"
    return (home.startswith(_MACHINERY) and not holds_state) or isinstance(item, _SKIPPED)


def _flat(mapping: dict[Any, Any]) -> list[Any]:
    return [*mapping, *mapping.values()]


def _pairs(flat: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(flat, flat[len(flat) // 2 :], strict=False)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _refill_dict(mapping: dict[Any, Any], flat: list[Any]) -> None:
    mapping.clear()
    for key, value in _pairs(flat):  # A Counter's `update` would count the pairs.
        mapping[key] = value


def _reassign(owner: Any, flat: list[Any]) -> None:
    now = variables_of(owner)
    for name, value in (dict.fromkeys(now, ABSENT) | dict(_pairs(flat))).items():
        if now.get(name, ABSENT) is not value:
            set_attribute(owner, name, value)


def _identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _same_memory(tensor: Tensor, data: Tensor) -> bool:
    same_view = tensor.shape == data.shape and tensor.storage_offset() == data.storage_offset()
    return same_view and tensor.untyped_storage() is data.untyped_storage()
