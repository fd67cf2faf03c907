"""Find the Scalars that a fit can read or set, each under a path that a new process finds too."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from treadle.checkpoint.state.attribute_scan import Holder, Reading
from treadle.introspection import (
    CONTAINERS,
    attributes_of,
    home_of,
    is_framework,
    is_users,
    is_wrapper,
    walk,
)
from treadle.optim.scalar import Scalar
from treadle.protocols import Callback

# A longer container holds data.
LONGEST = 1000

References = Iterable[tuple[Any, Any]]
IsSearched = Callable[[Any], bool]


def find_scalars(roots: Mapping[str, Any]) -> dict[str, Scalar]:
    """Return, by path, the Scalars that the roots hold or that their code names.

    >>> beta = Scalar()
    >>> find_scalars({"loss": lambda x, weights=[beta]: x * weights[0].tensor})
    {'loss.__defaults__.0.0': Scalar(1.0, name='scalar')}
    """
    found: dict[str, Scalar] = {}
    seen: dict[int, Any] = {}
    by_tensor = {id(getattr(each, "tensor", each)): each for each in list(Scalar.instances)}
    is_searched = cache(_may_hold_scalars)

    def follow(path: str, owner: Any) -> References:
        with suppress(Exception):  # A proxy can fail at any access.
            return [(f"{path}.{name}", item) for name, item in _references(owner, is_searched)]
        return ()

    for root in roots.items() if by_tensor else ():
        for path, value in walk([root], follow, seen):
            scalar = by_tensor.get(id(value), value)
            if issubclass(type(scalar), Scalar) and all(s is not scalar for s in found.values()):
                found[path] = scalar
            if len(found) == len(by_tensor):
                return found
    return found


def holder_of_scalar(scalar: Scalar) -> Holder:
    """Return a Scalar as the holder of one attribute, its value."""
    value = scalar.present_value()
    return Holder(scalar, {"value": Reading(value, value, repr(value))}, False)


def _references(owner: Any, is_searched: IsSearched) -> Iterator[tuple[Any, Any]]:
    """Yield what an object refers to. Checkpoints store these names, joined into paths."""
    if isinstance(owner, CONTAINERS):
        if len(owner) <= LONGEST:  # Hooks are keyed by a counter of the whole process.
            items = enumerate(attributes_of(owner).items())
            yield from ((key if type(key) is str else at, item) for at, (key, item) in items)
    elif isinstance(owner, type):
        for base in owner.__mro__:
            if is_searched(base.__module__):
                yield from ((f"{base.__name__}.{n}", item) for n, item in vars(base).items())
    elif isinstance(owner, FunctionType):
        yield from attributes_of(owner).items()
        if is_searched(home_of(owner)):
            yield from _globals(owner.__globals__, _names_in(owner.__code__), is_searched, set())
    elif isinstance(owner, nn.Module):
        yield from (*owner.named_children(), *vars(owner).items(), ("class", type(owner)))
    elif not isinstance(owner, Tensor | ModuleType) and not _is_machinery(owner):
        yield from (*attributes_of(owner).items(), ("class", type(owner)))


def _globals(
    space: dict[str, Any], names: list[str], is_searched: IsSearched, seen: set[int]
) -> References:
    """Yield the globals of these names, also those of imported modules, as in `config.beta`."""
    seen.add(id(space))
    for name in names:
        value = space.get(name)
        if not issubclass(type(value), ModuleType):
            yield name, value
        elif id(inner := vars(value)) not in seen and is_searched(inner.get("__name__")):
            yield from ((f"{name}.{n}", x) for n, x in _globals(inner, names, is_searched, seen))


def _names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _may_hold_scalars(module: Any) -> bool:
    """Return whether a module is the user's, or of an installed package that imports treadle."""
    package = str(module).partition(".")[0]
    if is_framework(package) or is_users(package):
        return is_users(package)
    wanted = {id(sys.modules["treadle"]), id(Scalar)}
    modules = (m for name, m in sys.modules.copy().items() if name.partition(".")[0] == package)
    return any(wanted & set(map(id, getattr(m, "__dict__", {}).values())) for m in modules)


def _is_machinery(value: Any) -> bool:
    """Return whether `value` is a trainer or a part of one, or a logger, which links to all."""
    home = home_of(value)
    holds_users = (
        is_wrapper(value) or home.startswith("treadle.data") or isinstance(value, Callback)
    )
    return home.startswith(("treadle.", "logging")) and not holds_users
