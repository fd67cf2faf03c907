"""Name the callbacks' states, and tell which of several callbacks of one class each belongs to."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from itertools import islice
from numbers import Number
from pathlib import PurePath
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from treadle.errors import TreadleWarning
from treadle.introspection import attributes_of, is_treadles
from treadle.protocols import Callback

# Beside the states of a group, each member's `settings_of`.
SETTINGS = "#settings"
_ITEMS = 64  # The first so many items of a container stand for it.
_SETTINGS = WeakIdKeyDictionary()
Settings = dict[str, str]


def named(callbacks: Iterable[Callback]) -> dict[str, Callback]:
    """Return callbacks by the name of their class, followed from the second on by `#2`, `#3`..."""
    members, counts = {}, Counter[str]()
    for callback in callbacks:
        name = type(callback).__name__
        counts[name] += 1
        members[name if counts[name] == 1 else f"{name}#{counts[name]}"] = callback
    return members


def is_undeclared(callback: Callback) -> bool:
    """Return whether a callback is the user's own, and does not say what its state is."""
    ours = [base for base in type(callback).__mro__ if is_treadles(base)]
    return ours[0] is Callback and type(callback).state_dict is Callback.state_dict


def settings_of(callback: Callback) -> Settings:
    """Return a digest of each attribute as it was at the first call, which must precede any fit."""
    stateless = type(callback).state_dict is Callback.state_dict and not is_undeclared(callback)
    if stateless or hasattr(callback, "owns_state"):
        return {}
    if callback not in _SETTINGS:
        digests = _SETTINGS.setdefault(callback, {})
        for name, value in attributes_of(callback).items():
            with suppress(Exception):  # Such as a sparse tensor, or a proxy of a dead object.
                digests[name] = hashlib.sha256(ascii(_summary(value, 3)).encode()).hexdigest()[:8]
    return _SETTINGS[callback]


def _summary(value: Any, depth: int) -> Any:
    if isinstance(value, str | bytes | Number | np.generic | PurePath | Enum | range | type | None):
        return value
    if type(value) is np.ndarray or type(value) is Tensor:
        return str(value[(slice(2),) * value.ndim]), tuple(value.shape)
    if isinstance(value, set | frozenset):
        return sorted(ascii(_summary(item, 0)) for item in value)
    name = [getattr(value, "__name__", "") if callable(value) else "", type(value).__name__]
    if isinstance(value, FunctionType):  # Lambdas have no names of their own.
        name += [*value.__code__.co_names, _summary(value.__code__.co_consts, 1)]
    items = islice(attributes_of(value).items(), _ITEMS) if depth else ()
    return name, [(_summary(key, 0), _summary(item, depth - 1)) for key, item in items]


def renamed(states: Mapping[str, Any], members: Mapping[str, Callback]) -> dict[str, Any]:
    """Return a group's states under their owners' present names, and the others under unused ones.

    States from before `SETTINGS` was stored go by position.
    """
    stored = {name: each for name, each in states.get(SETTINGS, {}).items() if name in states}
    owners: dict[str, str] = {}
    for kind in dict.fromkeys(name.split("#")[0] for name in stored):
        before = {name: each for name, each in stored.items() if name.split("#")[0] == kind}
        now = {name: settings_of(m) for name, m in members.items() if type(m).__name__ == kind}
        owners |= {name: f"{name}#absent" for name in before if now} | _pairs(kind, before, now)
    return {owners.get(name, name): state for name, state in states.items() if name != SETTINGS}


def _pairs(kind: str, before: dict[str, Settings], now: dict[str, Settings]) -> dict[str, str]:
    """Return the present name for each earlier one that has a match. It consumes both dicts."""
    pairs = {}
    for old in list(before):  # Those that are alike in everything keep their order.
        if new := next((name for name in now if now[name] == before[old]), None):
            pairs[old] = new
            del before[old], now[new]
    # What was edited, or differs in every launch, does not count against a match.
    items = [{item for each in side.values() for item in each.items()} for side in (before, now)]
    shared = items[0] & items[1]
    olds, news = ({n: shared & set(each.items()) for n, each in s.items()} for s in (before, now))
    for old, marks in olds.items():
        alike = [name for name in news if news[name] == marks]
        if marks and len(alike) == 1 == list(olds.values()).count(marks):
            pairs[old] = alike[0]
            del before[old], now[alike[0]]
    same = len(before) == len(now)
    if before and now and len(before) + len(now) > 2:
        warnings.warn(
            f"The attributes of {len(now)} {kind} callbacks do not show which of {len(before)} "
            f"saved states is whose, so they {'go by position' if same else 'start afresh'}. Give "
            "each an attribute that tells it apart and stays the same, such as a name.",
            TreadleWarning,
            stacklevel=2,
        )
    return pairs | (dict(zip(before, now, strict=True)) if same else {})
