"""Find the objects that hold the state of the user's code, each under a stable path."""

import dis
import inspect
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise
from types import (
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from treadle.checkpoint.state.plain_values import LONGEST, NotPlainError, digest, pack
from treadle.copies import ATOMS
from treadle.generators import is_private
from treadle.internals import buffer_slots, unsaved_buffer_names
from treadle.internals.module_attributes import hooks_of, optimizer_attributes, plain_attributes
from treadle.introspection import home_of, is_installed, is_users, slots_of
from treadle.model.task_modules import RESTING
from treadle.optim.scalar import Scalar
from treadle.protocols import Callback, Transform

ABSENT: Any = ("absent",)
UNSTORABLE: Any = ("unstorable",)
SEQUENCES = list, tuple, deque
# The state of these is saved in its own way.
SAVED_APART = Callback, Scalar, Dataset, DataLoader, torch.optim.Optimizer
# treadle's objects that wrap the user's code.
WRAPPERS = (
    "treadle.tasks",
    "treadle.multi_optimizer.phases",
    "treadle.sklearn",
    "treadle.transforms",
)
# They hold code, and cannot be given another.
BINDINGS = MethodType, partial, staticmethod, classmethod, property
DEFAULTS = "__defaults__", "__kwdefaults__"
HOOK = "<hook "


class Reading(NamedTuple):
    """An attribute at one moment: the object, its packed form, a digest, the objects inside."""

    value: Any
    packed: Any
    digest: str
    inner: Sequence[Any] = ()


class Holder(NamedTuple):
    """An object and its attributes. `declares` is whether it has its own way to save state."""

    owner: Any
    readings: dict[Any, Reading]
    declares: bool


class Survey:
    """Reads the attributes of some objects, and of the user's objects that those hold.

    Args:
        roots: The objects, by name.
        saved: The ids of tensors that a checkpoint holds anyway, and of objects to leave out.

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
        if id(owner) in self._seen or id(owner) in self._saved:
            return
        self._seen.add(id(owner))
        if isinstance(owner, nn.Module):
            declares = type(owner).get_extra_state is not nn.Module.get_extra_state
            self._waiting += [(f"{path}.{n}", m, False) for n, m in owner.named_children()]
        if isinstance(owner, nn.Module | torch.optim.Optimizer):
            self._waiting += [(path + name, hook, False) for name, hook in _hooks(owner).items()]
        self._waiting += [
            (f"{path}.<{base.__name__}>", base, declares)
            for base in (owner if isinstance(owner, type) else type(owner)).__mro__
            if id(base) not in self._seen and is_users(base.__module__)
        ]
        readings = {}
        for name, value in attributes_of(owner, self._saved).items():
            if _is_bookkeeping(owner, name, value):
                leads_on = _is_open(value, owner) or _is_container(value)
                if _is_declared_transform(owner):
                    leads_on = _is_open(value, owner) and not isinstance(value, nn.Module)
            else:
                reading = self._read(value, owner)
                leads_on = reading.packed is UNSTORABLE and reading.digest.startswith("<")
                # A global that is a library's object, such as a progress bar, is not the loss's.
                if reading.packed is not UNSTORABLE or leads_on or name not in _globals(owner):
                    readings[name] = reading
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
            # Also a list that holds itself, a tensor that has escaped from vmap, a dead proxy.
            with suppress(Exception):
                inner: list[Any] = []
                return Reading(value, packed := pack(value, inner), digest(packed), inner)
        if isinstance(value, torch.optim.Optimizer) and id(value.state) not in self._saved:
            return Reading(value, UNSTORABLE, f"{id(value)} {len(value.state)}")
        try:
            return Reading(value, UNSTORABLE, _mark(value, owner))
        except Exception:  # Its own `len` or attributes may raise; only its identity is known then.
            return Reading(value, UNSTORABLE, str(id(value)))


def _hooks(owner: Any) -> dict[str, Any]:
    """Return the user's hooks by name, since torch's keys count those of the whole process."""
    found: dict[str, Any] = {}
    for hook in hooks_of(owner):
        code = getattr(hook, "func", hook)
        if is_users(getattr(code, "__module__", "builtins")):
            name = f".{HOOK}{getattr(code, '__name__', type(code).__name__)}>"
            while name in found:
                name += "+"
            found[name] = hook
    return found


def place_of(path: str, owner: Any, name: Any) -> str:
    """Return the path of an attribute or an item."""
    return f"{path}[{name!r}]" if isinstance(owner, (*SEQUENCES, dict)) else f"{path}.{name}"


def put(owner: Any, name: Any, value: Any, *, buffer: bool = False) -> None:
    """Set one of the attributes that a survey reads, or with `ABSENT` delete it."""
    table: Any = getattr(owner, "__globals__" if name in _globals(owner) else "__dict__", {})
    if isinstance(owner, Scalar):
        owner.value = value
    elif isinstance(owner, FunctionType) and name in owner.__code__.co_freevars:
        if value is not ABSENT:
            _cells(owner)[name].cell_contents = value
    elif isinstance(owner, type):
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)
    elif isinstance(owner, nn.Module) and name in dict(owner.named_parameters(recurse=False)):
        if value is not ABSENT:
            getattr(owner, name).data = value
    elif isinstance(owner, nn.Module) and name in buffer_slots(owner):
        if value is not ABSENT:
            buffer_slots(owner)[name] = value
        elif name in unsaved_buffer_names(owner):
            delattr(owner, name)
    elif isinstance(owner, nn.Module) and buffer:
        table.pop(name, None)
        owner.register_buffer(name, value, persistent=False)
    elif (
        isinstance(owner, (tuple, *BINDINGS))
        or name in DEFAULTS
        or (isinstance(owner, SEQUENCES) and (value is ABSENT or name >= len(owner)))
    ):
        now = attributes_of(owner).get(name, ABSENT)
        if now is not value and digest(pack(now)) != digest(pack(value)):
            raise NotPlainError
    elif isinstance(owner, (*SEQUENCES, dict)) or name not in slots_of(type(owner)):
        table = owner if isinstance(owner, (*SEQUENCES, dict)) else table
        table.pop(name, None) if value is ABSENT else table.__setitem__(name, value)
    elif value is not ABSENT:
        object.__setattr__(owner, name, value)


def attributes_of(owner: Any, saved: Collection[int] = ()) -> dict[Any, Any]:
    """Return what an object holds, by name, less a module's tensors whose ids are in `saved`."""
    if isinstance(owner, nn.Module):
        tensors = dict(owner.named_parameters(recurse=False)) | dict(buffer_slots(owner).items())
        unsaved = unsaved_buffer_names(owner)
        own = {
            n: t
            for n, t in tensors.items()
            if id(t) not in saved and (t is not None or n in unsaved)
        }
        return {n: v for n, v in plain_attributes(owner).items() if n != RESTING} | own
    if isinstance(owner, dict):
        return dict(dict.items(owner))  # A subclass's own `items` may load things.
    if isinstance(owner, SEQUENCES):
        return dict(enumerate(owner))
    if isinstance(owner, MethodType):
        return {"self": owner.__self__, "function": owner.__func__}
    if isinstance(owner, staticmethod | classmethod | property):
        return {"function": owner.fget if isinstance(owner, property) else owner.__func__}
    if isinstance(owner, torch.optim.Optimizer):
        return optimizer_attributes(owner)
    if isinstance(owner, partial):
        return {"func": owner.func, "args": owner.args, "keywords": owner.keywords}
    if isinstance(owner, type):
        held = vars(owner).items()
        return {name: item for name, item in held if name == "__call__" or name[:2] != "__"}
    found = dict(getattr(owner, "__dict__", {}))
    found |= {n: owner.__globals__[n] for n in _globals(owner) if n in owner.__globals__}
    for name in slots_of(type(owner)):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(owner, name)
    if isinstance(owner, FunctionType):
        found |= {name: held for name in DEFAULTS if (held := getattr(owner, name))}
        for name, cell in _cells(owner).items():
            with suppress(ValueError):  # It has no value yet.
                found[name] = cell.cell_contents
    return found


def _globals(owner: Any) -> tuple[str, ...]:
    """Return the names of the globals that `owner` uses, if it is a function of the user's."""
    own = isinstance(owner, FunctionType) and is_users(owner.__globals__.get("__name__"))
    return _global_names(owner.__code__) if own else ()


@lru_cache(1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    own = (step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return tuple(sorted(set(own).union(*inner)))


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _is_container(value: Any) -> bool:
    if not isinstance(value, (*SEQUENCES, dict)) or len(value) > LONGEST:
        return False
    return not isinstance(value, dict) or set(map(type, dict.keys(value))) <= ATOMS


def _is_open(value: Any, owner: Any) -> bool:
    """Return whether the attributes of `value` are state: those of a library's client are not."""
    if isinstance(value, (nn.Module, SimpleNamespace, Namespace, *BINDINGS)):
        return True
    if isinstance(value, (*SAVED_APART, Tensor, type, ModuleType)):
        return isinstance(value, type) and is_users(value.__module__)
    module = home_of(value)
    if module.startswith("treadle."):
        return module.startswith(WRAPPERS)
    package = module.partition(".")[0]
    if package == "torch" or package in sys.stdlib_module_names:
        return False
    # A loss or a task that treadle was given, and the parts of one package, are always open.
    given = home_of(owner).startswith(WRAPPERS)
    return given or package == home_of(owner).partition(".")[0] or not is_installed(package)


def _mark(value: Any, owner: Any) -> str:
    """Return text that changes with a value that is not plain, unless it is read part by part."""
    if _is_container(value):
        return "<dict>" if isinstance(value, dict) else f"<{len(value)} items>"
    if _is_open(value, owner):
        function = value.__func__ if isinstance(value, MethodType) else value
        kind = value if isinstance(value, type) else type(value)
        return f"<{id(function.__code__ if isinstance(function, FunctionType) else kind)}>"
    marks = [str(id(value))]
    if isinstance(value, (*SEQUENCES, dict, set)):
        marks.append(str(len(value)))
    elif not isinstance(value, (*SAVED_APART, Tensor, type, ModuleType)):
        package = home_of(value).partition(".")[0]
        if package != "treadle" and package not in sys.stdlib_module_names:
            for item in attributes_of(value).values():
                with suppress(NotPlainError, RuntimeError):
                    marks.append(digest(pack(item)))
    return " ".join(marks)


def _is_treadles(kind: type) -> bool:
    return home_of(kind).startswith(WRAPPERS)


def _saves_itself(value: Any) -> bool:
    save = getattr(type(value), "state_dict", None)
    return not str(getattr(save, "__module__", "torch.")).startswith(("torch.", "treadle."))


def _is_declared_transform(owner: Any) -> bool:
    return isinstance(owner, Transform) and type(owner).state_dict is not Transform.state_dict


def _is_bookkeeping(owner: Any, name: Any, value: Any) -> bool:
    """Return whether treadle set the attribute, other than to a number that it was given."""
    if isinstance(owner, FunctionType):
        return name == "__wrapped__" or home_of(owner).startswith("treadle.")
    assigned, arguments = _own_names(owner.__class__)
    if name in arguments and type(value) in (int, float):
        return False
    if _is_declared_transform(owner):
        return not is_private(value)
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
