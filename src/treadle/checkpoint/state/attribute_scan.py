"""Read the attributes of the user's objects, each under a path that a new process finds too.

Checkpoints store these paths, so their spelling and the order of the walk must not change.
"""

import dis
import inspect
import sys
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from treadle.checkpoint.state.packing import LONGEST, NotPlainError, digest, pack
from treadle.copies import ATOMS, host_copy
from treadle.generators import is_private
from treadle.internals import buffer_slots, unsaved_buffer_names
from treadle.internals.module_attributes import hooks_of, optimizer_attributes, plain_attributes
from treadle.introspection import (
    ABSENT,
    BINDINGS,
    CONTAINERS,
    SEQUENCES,
    attributes_of,
    globals_of,
    is_framework,
    is_treadles,
    is_users,
    is_wrapper,
    package_of,
    set_attribute,
    walk,
)
from treadle.model.task_modules import RESTING
from treadle.optim.scalar import Scalar
from treadle.protocols import Callback, Transform

UNSTORABLE: Any = ("unstorable",)
HOOK = "<hook "
# The state of these is saved in its own way, or not at all.
_OPAQUE = Callback, Scalar, Dataset, DataLoader, Optimizer, Tensor, type, ModuleType

Place = tuple[str, bool]  # An object's path, and its `Holder.declares`.


class Reading(NamedTuple):
    """An attribute at one moment: the object, its packed form, a digest, the objects inside."""

    value: Any
    packed: Any
    digest: str
    inner: Sequence[Any] = ()

    def copied(self) -> "Reading":
        """Return the reading with a packed form that later writes do not reach."""
        shares_memory = type(self.packed) is tuple and self.packed is not UNSTORABLE
        return self._replace(packed=host_copy(self.packed)) if shares_memory else self


class Holder(NamedTuple):
    """An object and its attributes. `declares` is whether it has its own way to save state."""

    owner: Any
    readings: dict[Any, Reading]
    declares: bool

    def reading(self, name: Any) -> Reading:
        """Return one attribute. The digest of an absent one shows any default of its class."""
        if name in self.readings:
            return self.readings[name]
        default = getattr(type(self.owner), name, ABSENT) if isinstance(name, str) else ABSENT
        return Reading(
            ABSENT, ABSENT, f"absent {digest(default) if type(default) in ATOMS else ''}"
        )


class AttributeScan:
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
        seen = dict.fromkeys(saved)
        for name, root in roots.items():
            declares = not isinstance(root, nn.Module) and _saves_itself(root)
            list(walk([((name, declares), root)], self._visit, seen))

    def _visit(self, place: Place, owner: Any) -> Iterator[tuple[Place, Any]]:
        """Record one object's attributes, and yield the objects that hold further ones."""
        path, declares = place
        if isinstance(owner, nn.Module):
            declares = type(owner).get_extra_state is not nn.Module.get_extra_state
            yield from (((f"{path}.{n}", False), child) for n, child in owner.named_children())
        if isinstance(owner, nn.Module | Optimizer):
            yield from (((path + name, False), hook) for name, hook in _hooks(owner).items())
        for base in (owner if isinstance(owner, type) else type(owner)).__mro__:
            if is_users(base.__module__):
                yield (f"{path}.<{base.__name__}>", declares), base
        readings = {}
        for name, value in _own_attributes(owner, self._saved).items():
            if not _is_bookkeeping(owner, name, value):
                reading = self._read(value, owner)
                follows = reading.packed is UNSTORABLE and reading.digest.startswith("<")
                # A global that is a library's object, such as a progress bar, is not the loss's.
                if reading.packed is not UNSTORABLE or follows or name not in globals_of(owner):
                    readings[name] = reading
            elif _is_stateful_transform(owner):
                follows = _is_open(value, owner) and not isinstance(value, nn.Module)
            else:
                follows = _is_open(value, owner) or _is_container(value)
            if follows and isinstance(value, CONTAINERS) and name not in readings:
                for key, item in attributes_of(value).items():
                    if _is_open(item, owner):
                        yield (f"{place_of(path, owner, name)}[{key!r}]", declares), item
            elif follows:
                own = declares or (is_wrapper(type(owner)) and _saves_itself(value))
                yield (place_of(path, owner, name), own), value
        self.holders[path] = Holder(owner, readings, declares)

    def _read(self, value: Any, owner: Any) -> Reading:
        """Read one attribute. The digest of one that holds further attributes begins with `<`."""
        if id(value) not in self._saved:
            # Also a list that holds itself, a tensor that has escaped from vmap, a dead proxy.
            with suppress(Exception):
                inner: list[Any] = []
                return Reading(value, packed := pack(value, inner), digest(packed), inner)
        if isinstance(value, Optimizer) and id(value.state) not in self._saved:
            return Reading(value, UNSTORABLE, f"{id(value)} {len(value.state)}")
        try:
            return Reading(value, UNSTORABLE, _fingerprint(value, owner))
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
    return f"{path}[{name!r}]" if isinstance(owner, CONTAINERS) else f"{path}.{name}"


def put(owner: Any, name: Any, value: Any, *, buffer: bool = False) -> None:
    """Set an attribute, or with `ABSENT` delete it. `buffer` makes a new one a buffer."""
    is_module = isinstance(owner, nn.Module)
    if isinstance(owner, Scalar):
        owner.value = value
    elif is_module and name in dict(owner.named_parameters(recurse=False)):
        if value is not ABSENT:
            getattr(owner, name).data = value
    elif is_module and name in buffer_slots(owner):
        if value is not ABSENT:
            buffer_slots(owner)[name] = value
        elif name in unsaved_buffer_names(owner):
            delattr(owner, name)
    elif is_module and buffer:
        vars(owner).pop(name, None)
        owner.register_buffer(name, value, persistent=False)
    elif isinstance(owner, (tuple, *BINDINGS)) or (
        isinstance(owner, SEQUENCES) and (value is ABSENT or name >= len(owner))
    ):
        now = attributes_of(owner).get(name, ABSENT)
        if now is not value and digest(pack(now)) != digest(pack(value)):
            raise NotPlainError
    else:
        set_attribute(owner, name, value)


def _own_attributes(owner: Any, saved: Collection[int] = ()) -> dict[Any, Any]:
    """Return an object's attributes, less torch's, Python's and the tensors in `saved`."""
    if isinstance(owner, nn.Module):
        tensors = dict(owner.named_parameters(recurse=False)) | dict(buffer_slots(owner).items())
        unsaved = unsaved_buffer_names(owner)
        own = {
            name: tensor
            for name, tensor in tensors.items()
            if id(tensor) not in saved and (tensor is not None or name in unsaved)
        }
        return {n: v for n, v in plain_attributes(owner).items() if n != RESTING} | own
    if isinstance(owner, Optimizer):
        return optimizer_attributes(owner)
    found = attributes_of(owner)
    if isinstance(owner, type):
        return {
            name: item for name, item in found.items() if name == "__call__" or name[:2] != "__"
        }
    return found


def _is_container(value: Any) -> bool:
    if not isinstance(value, CONTAINERS) or len(value) > LONGEST:
        return False
    return not isinstance(value, dict) or set(map(type, dict.keys(value))) <= ATOMS


def _is_open(value: Any, owner: Any) -> bool:
    """Return whether the attributes of `value` are state: those of a library's client are not."""
    if isinstance(value, (nn.Module, SimpleNamespace, Namespace, *BINDINGS)):
        return True
    if isinstance(value, _OPAQUE):
        return isinstance(value, type) and is_users(value.__module__)
    if is_framework(package := package_of(value)):
        return is_wrapper(value)
    # A loss or a task that treadle was given, and the parts of one package, are always open.
    return is_wrapper(owner) or package == package_of(owner) or is_users(package)


def _fingerprint(value: Any, owner: Any) -> str:
    """Return text that changes with a value that is not plain, unless it is read part by part."""
    if _is_container(value):
        return "<dict>" if isinstance(value, dict) else f"<{len(value)} items>"
    if _is_open(value, owner):
        function = value.__func__ if isinstance(value, MethodType) else value
        kind = value if isinstance(value, type) else type(value)
        return f"<{id(function.__code__ if isinstance(function, FunctionType) else kind)}>"
    marks = [str(id(value))]
    if isinstance(value, (*CONTAINERS, set)):
        marks.append(str(len(value)))
    elif not (
        isinstance(value, _OPAQUE)
        or is_treadles(value)
        or package_of(value) in sys.stdlib_module_names
    ):
        for item in _own_attributes(value).values():
            with suppress(NotPlainError, RuntimeError):
                marks.append(digest(pack(item)))
    return " ".join(marks)


def _saves_itself(value: Any) -> bool:
    save = getattr(type(value), "state_dict", None)
    return not str(getattr(save, "__module__", "torch.")).startswith(("torch.", "treadle."))


def _is_stateful_transform(owner: Any) -> bool:
    return isinstance(owner, Transform) and type(owner).state_dict is not Transform.state_dict


def _is_bookkeeping(owner: Any, name: Any, value: Any) -> bool:
    """Return whether treadle set the attribute, other than to a number that it was given."""
    if isinstance(owner, FunctionType):
        return name == "__wrapped__" or is_treadles(owner)
    if type(value) in (int, float) and name in _arguments_of_bases(owner.__class__):
        return False
    if _is_stateful_transform(owner):
        return not is_private(value)
    return is_wrapper(type(owner)) or name in _assigned_by_bases(owner.__class__)


@lru_cache(256)
def _arguments_of_bases(kind: type) -> set[str]:
    """Return the arguments of treadle's bases of a class."""
    inits = [vars(base).get("__init__") for base in filter(is_wrapper, kind.__mro__)]
    return {name for init in inits if init for name in inspect.signature(init).parameters}


@lru_cache(256)
def _assigned_by_bases(kind: type) -> set[str]:
    """Return the attributes that treadle's bases of a class assign. It takes milliseconds."""
    assigned: set[str] = set()
    for base in filter(is_wrapper, kind.__mro__):
        for method in vars(base).values():
            if isinstance(method, FunctionType):
                for load, store in pairwise(dis.get_instructions(method)):
                    if store.opname == "STORE_ATTR" and load.argrepr.split()[-1:] == ["self"]:
                        assigned.add(store.argval)
    return assigned
