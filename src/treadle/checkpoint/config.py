"""The user's config: turn it into plain data that is equal in every process, and compare two."""

import dataclasses
import inspect
import math
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import numpy as np
import torch

from treadle.checkpoint.redaction import REDACTED, is_secret, redact, redact_arguments
from treadle.errors import SettingError

CONFIG = "config"
MOST_ELEMENTS = 1000
MOST_DEPTH = 32
_AS_TEXT = (date, time, timedelta, Decimal, Fraction, complex, range, slice, UUID, np.dtype)


def plain_config(config: object, secrets: set[str]) -> dict[str, Any]:
    """Return a copy of `config` in JSON's types. Secrets are left out, and added to `secrets`.

    >>> plain_config(Namespace(sizes=(8, 4), act=torch.nn.GELU, api_key="abc"), set())
    {'sizes': [8, 4], 'act': 'GELU', 'api_key': '<redacted>'}
    """
    if _fields(config) is None:
        raise SettingError(
            "Run's config must be a mapping, a dataclass or a namespace, not "
            f"{type(config).__name__}. Pass a dict of your settings."
        )
    return _plain(config, (CONFIG,), secrets)


def flatten(config: Mapping[str, Any], prefix: str = CONFIG) -> dict[str, Any]:
    """Return the values of a nested config by their dotted names.

    >>> flatten({"model": {"width": 8}, "tags": ["a"]})
    {'config.model.width': 8, 'config.tags': ['a']}
    """
    flat: dict[str, Any] = {}
    for key, value in config.items():
        name = f"{prefix}.{key}"
        flat |= flatten(value, name) if isinstance(value, dict) and value else {name: value}
    return flat


def refused_changes(
    stored: Mapping[str, Any], found: Mapping[str, Any], allow: Collection[str]
) -> dict[str, tuple[Any, Any]]:
    """Return the old and new value of each changed key that no name in `allow` covers."""
    return {
        name: pair
        for name, pair in _changes(stored, found, CONFIG)
        if not any(f"{name}.".startswith(f"{allowed}.") for allowed in allow)
    }


class _Absent:
    def __repr__(self) -> str:
        return "absent"


def _changes(stored: Any, found: Any, name: str) -> Iterator[tuple[str, tuple[Any, Any]]]:
    if isinstance(stored, dict) and isinstance(found, dict):
        for key in stored | found:
            pair = stored.get(key, _Absent()), found.get(key, _Absent())
            yield from _changes(*pair, f"{name}.{key}")
    elif stored != found:
        yield name, (stored, found)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """Return the named values of anything that is a group of settings."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        # Attributes that were assigned later are settings too.
        later = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)} | later
    if isinstance(value, partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    for method in ("_asdict", "model_dump"):  # A named tuple, or a pydantic model.
        if hasattr(type(value), method):
            return getattr(value, method)()
    return None


def _plain(value: Any, place: tuple[str, ...], secrets: set[str]) -> Any:
    if len(place) > MOST_DEPTH:
        raise _refusal(place[:3], "contains itself")
    if (fields := _fields(value)) is not None:
        plain = {}
        for key, item in fields.items():
            name = str(_plain(key, place, secrets))
            if name in plain:
                raise _refusal(place, f"has two keys that read {name!r}")
            if is_secret(name, item):
                secrets.add(str(item))
                item = REDACTED
            plain[name] = _plain(item, (*place, name), secrets)
        return plain
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        if math.prod(value.shape) > MOST_ELEMENTS:
            raise _refusal(place, f"is an array of over {MOST_ELEMENTS} elements")
        return _plain(value.tolist(), (*place, "values"), secrets)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, (str, PurePath, torch.dtype, *_AS_TEXT)):
        return redact(value.as_posix() if isinstance(value, PurePath) else str(value))
    if isinstance(value, torch.device):
        return value.type  # Its index differs from rank to rank.
    if isinstance(value, Sequence | Set) and not isinstance(value, bytes):
        items = [_plain(item, (*place, str(n)), secrets) for n, item in enumerate(value)]
        if isinstance(value, Sequence) and all(isinstance(item, str) for item in items):
            return list(redact_arguments(items))  # It may be a command line.
        # The order of a set of strings differs from process to process.
        return sorted(items, key=repr) if isinstance(value, Set) else items
    if isinstance(value, type) or inspect.isroutine(value):
        # Without its module, which is `__main__` in one process and not in another.
        name = value.__name__
        if name == "<lambda>" or inspect.ismethod(value) or _is_closure(value):
            raise _refusal(place, "is a lambda, a closure or a bound method")
        return name
    raise _refusal(place, f"is a {type(value).__name__}, which is not plain data")


def _is_closure(function: Any) -> bool:
    local = "<locals>" in function.__qualname__ and not function.__module__.startswith("torch.")
    return local and bool(getattr(function, "__closure__", None))


def _refusal(place: tuple[str, ...], problem: str) -> SettingError:
    return SettingError(
        f"{'.'.join(place)} {problem}, so a resume could not compare it. Put a name or the "
        "arguments that make it in the config instead, or leave it out."
    )
