"""Walk the objects that the user's code refers to, and tell that code from a library's.

`walk`, `attributes_of` and `set_attribute` are the one way into the user's objects. `Undo`, the
scan of attributes for a checkpoint and the search for Scalars differ only in what they follow.
"""

import dis
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, TypeVar

import torch

Label = TypeVar("Label")

# The value of an attribute that does not exist. Checkpoints store it in this form.
ABSENT: Any = ("absent",)
SEQUENCES = list, tuple, deque
CONTAINERS = (*SEQUENCES, dict)
# These hold code, and cannot be assigned to.
BINDINGS = MethodType, partial, staticmethod, classmethod, property
_DEFAULTS = "__defaults__", "__kwdefaults__"
_LEAVES = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_WRAPPERS = (
    "treadle.tasks",
    "treadle.multi_optimizer.phases",
    "treadle.sklearn",
    "treadle.transforms",
)


def home_of(value: Any) -> str:
    """Return the name of the module that defines a function, a class, or an object's class."""
    return str((value if isinstance(value, FunctionType | type) else type(value)).__module__)


def package_of(value: Any) -> str:
    """Return the top-level package of `home_of(value)`."""
    return home_of(value).partition(".")[0]


def is_treadles(value: Any) -> bool:
    """Return whether treadle defines a function, a class, or an object's class."""
    return home_of(value).startswith("treadle.")


def is_wrapper(value: Any) -> bool:
    """Return whether `value` is a task, transform or estimator of treadle's: it holds user code."""
    return home_of(value).startswith(_WRAPPERS)


def is_framework(package: str) -> bool:
    """Return whether a package is torch, treadle or part of the standard library."""
    return package in ("torch", "treadle") or package in sys.stdlib_module_names


@lru_cache(1024)
def is_users(module: Any) -> bool:
    """Return whether a module's name is one of the user's, and not of a library with caches."""
    package = str(module).partition(".")[0]
    names = getattr(sys.modules.get(package), "__dict__", {})
    place = str(names.get("__file__") or names.get("__path__"))
    installed = package != "__main__" and ("site-packages" in place or "dist-packages" in place)
    return not is_framework(package) and not installed


def walk(
    roots: Iterable[tuple[Label, Any]],
    follow: Callable[[Label, Any], Iterable[tuple[Label, Any]]],
    seen: dict[int, Any],
) -> Iterator[tuple[Label, Any]]:
    """Yield each object that the roots reach, once, breadth first. Numbers and strings are skipped.

    Args:
        roots: Objects, each after a label such as its path.
        follow: Takes a label and its object, and returns the pairs to go on to.
        seen: The objects to skip, by id. Those that are visited are added.

    >>> items = lambda path, owner: ((f"{path}.{n}", x) for n, x in attributes_of(owner).items())
    >>> [path for path, _ in walk([("root", {"a": [1], "b": 2})], items, {})]
    ['root', 'root.a']
    """
    waiting = deque(roots)
    while waiting:
        label, item = pair = waiting.popleft()
        if type(item) not in _LEAVES and id(item) not in seen:
            seen[id(item)] = item
            waiting += follow(label, item)
            yield pair


def attributes_of(owner: Any) -> dict[Any, Any]:
    """Return a container's items, or another object's `__dict__` and `variables_of`."""
    if isinstance(owner, dict):
        return dict(dict.items(owner))  # A subclass's own `items` may load things.
    if isinstance(owner, SEQUENCES):
        return dict(enumerate(owner))
    own = {} if isinstance(owner, (type, *BINDINGS)) else getattr(owner, "__dict__", {})
    return dict(own) | variables_of(owner)


def variables_of(owner: Any) -> dict[str, Any]:
    """Return what an object holds elsewhere than in an instance's `__dict__`.

    That is a function's globals, defaults and closure, a class's attributes and methods, the parts
    of a bound method or a partial, and slots.
    """
    if isinstance(owner, MethodType):
        return {"self": owner.__self__, "function": owner.__func__}
    if isinstance(owner, staticmethod | classmethod | property):
        return {"function": owner.fget if isinstance(owner, property) else owner.__func__}
    if isinstance(owner, partial):
        return {"func": owner.func, "args": owner.args, "keywords": owner.keywords}
    if isinstance(owner, type):
        held, code = vars(owner).items(), (FunctionType, *BINDINGS)
        return {name: item for name, item in held if name[:2] != "__" or isinstance(item, code)}
    found = {n: owner.__globals__[n] for n in globals_of(owner) if n in owner.__globals__}
    for name in slots_of(type(owner)):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(owner, name)
    if isinstance(owner, FunctionType):
        found |= {name: default for name in _DEFAULTS if (default := getattr(owner, name))}
        for name, cell in _cells(owner).items():
            with suppress(ValueError):  # It has no value yet.
                found[name] = cell.cell_contents
    return found


def set_attribute(owner: Any, name: Any, value: Any) -> None:
    """Set one of `attributes_of(owner)`, or with `ABSENT` delete it, bypassing `__setattr__`."""
    if isinstance(owner, FunctionType) and name in owner.__code__.co_freevars:
        owner, name = _cells(owner)[name], "cell_contents"
    if isinstance(owner, type | CellType) or (
        isinstance(owner, FunctionType) and name in _DEFAULTS
    ):
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)
    elif name in slots_of(type(owner)) and not isinstance(owner, CONTAINERS):
        slot = getattr(type(owner), name)
        slot.__delete__(owner) if value is ABSENT else slot.__set__(owner, value)
    else:
        table: Any = owner
        if not isinstance(owner, CONTAINERS):
            table = owner.__globals__ if name in globals_of(owner) else vars(owner)
        table.pop(name, None) if value is ABSENT else table.__setitem__(name, value)


def globals_of(owner: Any) -> tuple[str, ...]:
    """Return the names of the globals that `owner` uses, if it is a function of the user's."""
    own = isinstance(owner, FunctionType) and is_users(owner.__globals__.get("__name__"))
    return _global_names(owner.__code__) if own else ()


def slots_of(kind: type) -> list[str]:
    """Return the names of the attributes that a class keeps in `__slots__`."""
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for each in members for name, m in each if isinstance(m, MemberDescriptorType)]


@lru_cache(1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    own = (step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return tuple(sorted(set(own).union(*inner)))


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
