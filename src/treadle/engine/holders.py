"""Find the objects that hold a model's, a loss's or a task's state, each under a stable path."""

import dis
import inspect
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from treadle.copies import ATOMS
from treadle.engine.plain_values import LONGEST, NotPlainError, digest, pack
from treadle.engine.task_modules import RESTING
from treadle.internals import buffer_slots, unsaved_buffer_names
from treadle.internals.module_attributes import plain_attributes
from treadle.optim.scalar import Scalar
from treadle.protocols import Callback

ABSENT: Any = ("absent",)
UNSTORABLE: Any = ("unstorable",)
SEQUENCES = list, tuple, deque
# The state of these is saved in its own way.
SAVED_APART = Callback, Scalar, Dataset, DataLoader, torch.optim.Optimizer
# treadle's objects that wrap the user's code.
WRAPPERS = "treadle.tasks", "treadle.sklearn"


class Reading(NamedTuple):
    """An attribute at one moment: the object, its packed form, and a digest of it."""

    value: Any
    packed: Any
    digest: str


class Holder(NamedTuple):
    """An object and its attributes. `declares` is whether it has its own way to save state."""

    owner: Any
    readings: dict[Any, Reading]
    declares: bool


class Survey:
    """Reads the attributes of some objects, and of the user's objects that those hold.

    Args:
        roots: The objects, by name.
        saved: The ids of tensors that a checkpoint holds anyway.

    Attributes:
        holders: What was found, by path.
    """

    def __init__(self, roots: Mapping[str, Any], saved: Collection[int]) -> None:
        self.holders: dict[str, Holder] = {}
        self._saved = saved
        self._seen: set[int] = set()
        for name, root in roots.items():
            declares = not isinstance(root, nn.Module) and _saves_itself(root)
            self._waiting = deque([(name, root, declares)])
            while self._waiting:
                self._visit(*self._waiting.popleft())

    def _visit(self, path: str, owner: Any, declares: bool) -> None:
        if id(owner) in self._seen:
            return
        self._seen.add(id(owner))
        if isinstance(owner, nn.Module):
            declares = type(owner).get_extra_state is not nn.Module.get_extra_state
            self._waiting += [(f"{path}.{n}", m, False) for n, m in owner.named_children()]
        readings = {}
        for name, value in _attributes(owner, self._saved).items():
            if _is_bookkeeping(owner, name, value):
                leads_on = _is_open(value, owner) or _is_container(value)
            else:
                readings[name] = reading = self._read(value, owner)
                leads_on = reading.packed is UNSTORABLE and reading.digest.startswith("<")
            if leads_on and isinstance(value, (*SEQUENCES, dict)) and name not in readings:
                items = value.items() if isinstance(value, dict) else enumerate(value)
                place = place_of(path, owner, name)
                opened = ((key, item) for key, item in items if _is_open(item, owner))
                self._waiting += [(f"{place}[{key!r}]", item, declares) for key, item in opened]
            elif leads_on:
                own = declares or (_is_treadles(type(owner)) and _saves_itself(value))
                self._waiting.append((place_of(path, owner, name), value, own))
        self.holders[path] = Holder(owner, readings, declares)

    def _read(self, value: Any, owner: Any) -> Reading:
        """Read one attribute. The digest of one that holds further attributes begins with `<`."""
        if id(value) not in self._saved:
            # RuntimeError: a list that holds itself, or a tensor that has escaped from vmap.
            with suppress(NotPlainError, RuntimeError):
                return Reading(value, packed := pack(value), digest(packed))
        if _is_container(value):
            mark = "<dict>" if isinstance(value, dict) else f"<{len(value)} items>"
        elif _is_open(value, owner):
            code = getattr(getattr(value, "__func__", value), "__code__", type(value))
            mark = f"<{id(code)}>"
        else:
            mark = _outline(value)
        return Reading(value, UNSTORABLE, mark)


def place_of(path: str, owner: Any, name: Any) -> str:
    """Return the path of an attribute or an item."""
    return f"{path}[{name!r}]" if isinstance(owner, (*SEQUENCES, dict)) else f"{path}.{name}"


def put(owner: Any, name: Any, value: Any, *, buffer: bool = False) -> None:
    """Set one of the attributes that a survey reads, or with `ABSENT` delete it."""
    table: Any = getattr(owner, "__dict__", {})
    if isinstance(owner, Scalar):
        owner.value = value
    elif isinstance(owner, FunctionType) and name in owner.__code__.co_freevars:
        if value is not ABSENT:
            _cells(owner)[name].cell_contents = value
    elif isinstance(owner, nn.Module) and name in dict(owner.named_parameters(recurse=False)):
        if value is not ABSENT:
            getattr(owner, name).data = value
    elif isinstance(owner, nn.Module) and name in buffer_slots(owner):
        delattr(owner, name) if value is ABSENT else buffer_slots(owner).update({name: value})
    elif isinstance(owner, nn.Module) and buffer:
        table.pop(name, None)
        owner.register_buffer(name, value, persistent=False)
    elif isinstance(owner, tuple | partial | MethodType) or (
        isinstance(owner, SEQUENCES) and (value is ABSENT or name >= len(owner))
    ):
        if _attributes(owner, ()).get(name, ABSENT) is not value:
            raise NotPlainError
    elif isinstance(owner, (*SEQUENCES, dict)) or name not in _slots(type(owner)):
        table = owner if isinstance(owner, (*SEQUENCES, dict)) else table
        table.pop(name, None) if value is ABSENT else table.__setitem__(name, value)
    elif value is not ABSENT:
        object.__setattr__(owner, name, value)


def _attributes(owner: Any, saved: Collection[int]) -> dict[Any, Any]:
    if isinstance(owner, nn.Module):
        tensors = dict(owner.named_parameters(recurse=False)) | buffer_slots(owner)
        unsaved = unsaved_buffer_names(owner)
        own = {
            n: t
            for n, t in tensors.items()
            if id(t) not in saved and (t is not None or n in unsaved)
        }
        return {n: v for n, v in plain_attributes(owner).items() if n != RESTING} | own
    if isinstance(owner, dict):
        return dict(owner)
    if isinstance(owner, SEQUENCES):
        return dict(enumerate(owner))
    if isinstance(owner, MethodType):
        return {"self": owner.__self__}
    if isinstance(owner, partial):
        return {"func": owner.func, "args": owner.args, "keywords": owner.keywords}
    found = dict(getattr(owner, "__dict__", {}))
    for name in _slots(type(owner)):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(owner, name)
    for name, cell in _cells(owner).items() if isinstance(owner, FunctionType) else ():
        with suppress(ValueError):  # It has no value yet.
            found[name] = cell.cell_contents
    return found


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


@lru_cache(256)
def _slots(kind: type) -> list[str]:
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for each in members for name, m in each if isinstance(m, MemberDescriptorType)]


def _is_container(value: Any) -> bool:
    if not isinstance(value, (*SEQUENCES, dict)) or len(value) > LONGEST:
        return False
    return not isinstance(value, dict) or set(map(type, value)) <= ATOMS


def _is_open(value: Any, owner: Any) -> bool:
    """Return whether the attributes of `value` are state: those of a library's client are not."""
    if isinstance(value, nn.Module | SimpleNamespace | Namespace | MethodType | partial):
        return True
    if isinstance(value, (*SAVED_APART, Tensor, type, ModuleType)):
        return False
    module = _home(value)
    if module.startswith("treadle."):
        return module.startswith(WRAPPERS)
    package = module.partition(".")[0]
    if package == "torch" or package in sys.stdlib_module_names:
        return False
    # A loss or a task that treadle was given, and the parts of one package, are always open.
    given = _home(owner).startswith(WRAPPERS)
    return given or package == _home(owner).partition(".")[0] or not _is_installed(package)


def _home(value: Any) -> str:
    return str((value if isinstance(value, FunctionType) else type(value)).__module__)


def _is_installed(package: str) -> bool:
    module = sys.modules.get(package)
    place = getattr(module, "__file__", None) or getattr(module, "__path__", "")
    return package != "__main__" and any(f"{x}-packages" in str(place) for x in ("site", "dist"))


def _outline(value: Any) -> str:
    """Return text that changes when an object is replaced, or when its plain attributes do."""
    if isinstance(value, Scalar):
        return "Scalar"
    marks = [str(id(value))]
    if isinstance(value, (*SEQUENCES, dict, set)):
        marks.append(str(len(value)))
    elif not isinstance(value, (*SAVED_APART, Tensor, type, ModuleType)):
        package = _home(value).partition(".")[0]
        if package != "treadle" and package not in sys.stdlib_module_names:
            for item in _attributes(value, ()).values():
                with suppress(NotPlainError, RuntimeError):
                    marks.append(digest(pack(item)))
    return " ".join(marks)


def _is_treadles(kind: type) -> bool:
    return kind.__module__.startswith(WRAPPERS)


def _saves_itself(value: Any) -> bool:
    save = getattr(type(value), "state_dict", None)
    return not str(getattr(save, "__module__", "torch.")).startswith(("torch.", "treadle."))


def _is_bookkeeping(owner: Any, name: Any, value: Any) -> bool:
    """Return whether treadle set the attribute, other than to a number that it was given."""
    if isinstance(owner, FunctionType):
        return name == "__wrapped__" or _home(owner).startswith("treadle.")
    assigned, arguments = _own_names(type(owner))
    if name in arguments and type(value) in (int, float):
        return False
    return name in assigned or _is_treadles(type(owner))


@lru_cache(256)
def _own_names(kind: type) -> tuple[set[str], set[str]]:
    """Return the attributes that treadle's bases of a class assign, and their arguments."""
    assigned: set[str] = set()
    arguments: set[str] = set()
    for base in filter(_is_treadles, kind.__mro__):
        for method in vars(base).values():
            if isinstance(method, FunctionType):
                for load, store in pairwise(dis.get_instructions(method)):
                    if store.opname == "STORE_ATTR" and load.argrepr.split()[-1:] == ["self"]:
                        assigned.add(store.argval)
        arguments |= set(inspect.signature(vars(base).get("__init__", lambda: None)).parameters)
    return assigned, arguments


def find_scalars(roots: Mapping[str, Any]) -> dict[str, Scalar]:
    """Return, by path, the Scalars that the roots hold or that their code names."""
    found: dict[str, Scalar] = {}
    seen: dict[int, Any] = {}
    by_tensor = {id(getattr(each, "tensor", each)): each for each in list(Scalar.instances)}
    for root in roots.items():
        waiting = deque([root])
        while waiting and len(found) < len(by_tensor):
            path, value = waiting.popleft()
            value = by_tensor.get(id(value), value)
            if type(value) in ATOMS or id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, Scalar):
                found[path] = value
            else:
                waiting += [(f"{path}.{name}", item) for name, item in _references(value)]
    return found


def _references(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, (*SEQUENCES, dict)):
        if isinstance(value, dict) and len(value) <= LONGEST:  # Hooks are numbered by a counter.
            items = enumerate(list(value.items()))
            yield from ((key if type(key) is str else at, item) for at, (key, item) in items)
        elif len(value) <= LONGEST:
            yield from enumerate(list(value))
    elif isinstance(value, type):
        for base in value.__mro__:
            if not _is_framework(base.__module__):
                yield from ((f"{base.__name__}.{n}", item) for n, item in vars(base).items())
    elif isinstance(value, property | staticmethod | classmethod):
        yield "function", value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, FunctionType):
        yield from _attributes(value, ()).items()
        yield from (("defaults", value.__defaults__), ("keywords", value.__kwdefaults__))
        if not _is_framework(_home(value)):
            names = _names(value.__code__)
            yield from _named(value.__globals__, names, set())
    elif isinstance(value, nn.Module):
        yield from (*value.named_children(), *vars(value).items(), ("class", type(value)))
    elif not isinstance(value, Tensor | ModuleType):
        home = _home(value)
        if (
            home.startswith((*WRAPPERS, "treadle.data"))
            or not home.startswith("treadle.")
            or isinstance(value, Callback)
        ):
            yield from (*_attributes(value, ()).items(), ("class", type(value)))
            if isinstance(value, MethodType):
                yield "function", value.__func__


def _named(space: dict[str, Any], names: list[str], seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield the globals of these names, also those of imported modules, as in `config.beta`."""
    seen.add(id(space))
    for name in names:
        value = space.get(name)
        if not isinstance(value, ModuleType):
            yield name, value
        elif id(vars(value)) not in seen and not _is_framework(value.__name__):
            yield from ((f"{name}.{n}", item) for n, item in _named(vars(value), names, seen))


def _names(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _is_framework(module: Any) -> bool:
    """Return whether a module is one whose globals cannot be the user's."""
    package = str(module).partition(".")[0]
    return package in ("torch", "treadle", "numpy") or package in sys.stdlib_module_names
