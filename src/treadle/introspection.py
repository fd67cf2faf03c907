"""Whose code an object is, and which names it uses."""

import sys
from functools import lru_cache
from types import CodeType, FunctionType, MemberDescriptorType
from typing import Any


@lru_cache(1024)
def is_users(module: Any) -> bool:
    """Return whether a module's name is one of the user's, and not of a library with caches."""
    package = str(module).partition(".")[0]
    library = package in ("torch", "treadle") or package in sys.stdlib_module_names
    return not library and not is_installed(package)


def home_of(value: Any) -> str:
    """Return the name of the module that defines a function, a class, or an object's class."""
    return str((value if isinstance(value, FunctionType | type) else type(value)).__module__)


def is_installed(package: str) -> bool:
    """Return whether a package was imported from site-packages."""
    names = getattr(sys.modules.get(package), "__dict__", {})
    place = names.get("__file__") or names.get("__path__")
    return package != "__main__" and any(f"{x}-packages" in str(place) for x in ("site", "dist"))


def names_in(code: CodeType) -> list[str]:
    """Return the names of the globals and attributes that code uses, inner functions included."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in names_in(each))]


def slots_of(kind: type) -> list[str]:
    """Return the names of the attributes that a class keeps in `__slots__`."""
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for each in members for name, m in each if isinstance(m, MemberDescriptorType)]
