"""Find the Scalars that a fit can read or set, each under a path that a new process finds too."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from treadle.checkpoint.state.holders import SEQUENCES, WRAPPERS, Holder, Reading, attributes_of
from treadle.copies import ATOMS
from treadle.introspection import home_of, is_users, names_in
from treadle.optim.scalar import Scalar
from treadle.protocols import Callback

# A longer container holds data.
LONGEST = 1000

References = Iterator[tuple[Any, Any]]


def find_scalars(roots: Mapping[str, Any]) -> dict[str, Scalar]:
    """Return, by path, the Scalars that the roots hold or that their code names.

    >>> beta = Scalar()
    >>> find_scalars({"loss": lambda x, weights=[beta]: x * weights[0].tensor})
    {'loss.__defaults__.0.0': Scalar(1.0, name='scalar')}
    """
    found: dict[str, Scalar] = {}
    seen: dict[int, Any] = {}
    by_tensor = {id(getattr(each, "tensor", each)): each for each in list(Scalar.instances)}
    links = _Links()
    for root in roots.items():
        waiting = deque([root])
        while waiting and len(found) < len(by_tensor):
            path, value = waiting.popleft()
            value = by_tensor.get(id(value), value)
            if type(value) in ATOMS or id(value) in seen:
                continue
            seen[id(value)] = value
            with suppress(Exception):  # A proxy can fail at any look.
                if isinstance(value, Scalar):
                    found[path] = value
                else:
                    waiting += [(f"{path}.{name}", item) for name, item in links.of(value)]
    return found


def holder_of_scalar(scalar: Scalar) -> Holder:
    """Return a Scalar as the holder of one attribute, its value."""
    value = scalar.present_value()
    return Holder(scalar, {"value": Reading(value, value, repr(value))}, False)


class _Links:
    """What each object refers to. Of code, only the user's is followed to its globals."""

    def __init__(self) -> None:
        self._users: dict[str, bool] = {}

    def of(self, value: Any) -> References:
        if isinstance(value, (*SEQUENCES, dict)):
            if len(value) <= LONGEST:  # Hooks are keyed by a counter of the whole process.
                items = enumerate(attributes_of(value).items())
                yield from ((key if type(key) is str else at, item) for at, (key, item) in items)
        elif isinstance(value, type):
            for base in value.__mro__:
                if self._is_users(base.__module__):
                    yield from ((f"{base.__name__}.{n}", item) for n, item in vars(base).items())
        elif isinstance(value, FunctionType):
            yield from attributes_of(value).items()
            if self._is_users(home_of(value)):
                yield from self._named(value.__globals__, names_in(value.__code__), set())
        elif isinstance(value, nn.Module):
            yield from (*value.named_children(), *vars(value).items(), ("class", type(value)))
        elif not isinstance(value, Tensor | ModuleType) and not _is_machinery(value):
            yield from (*attributes_of(value).items(), ("class", type(value)))

    def _named(self, space: dict[str, Any], names: list[str], seen: set[int]) -> References:
        """Yield the globals of these names, also those of imported modules, as in `config.beta`."""
        seen.add(id(space))
        for name in names:
            value = space.get(name)
            if not issubclass(type(value), ModuleType):
                yield name, value
            elif id(inner := vars(value)) not in seen and self._is_users(inner.get("__name__")):
                yield from ((f"{name}.{n}", item) for n, item in self._named(inner, names, seen))

    def _is_users(self, module: Any) -> bool:
        package = str(module).partition(".")[0]
        if package not in self._users:
            library = package in ("torch", "treadle") or package in sys.stdlib_module_names
            self._users[package] = is_users(package) or (not library and _imports_treadle(package))
        return self._users[package]


def _imports_treadle(package: str) -> bool:
    wanted = {id(sys.modules["treadle"]), id(Scalar)}
    modules = (m for name, m in sys.modules.copy().items() if name.partition(".")[0] == package)
    return any(wanted & set(map(id, getattr(m, "__dict__", {}).values())) for m in modules)


def _is_machinery(value: Any) -> bool:
    """Return whether `value` is a trainer or a part of one, or a logger, which links to all."""
    home = home_of(value)
    holds_users = home.startswith((*WRAPPERS, "treadle.data")) or isinstance(value, Callback)
    return home.startswith(("treadle.", "logging")) and not holds_users
