"""List and map the tensors inside tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor


def map_leaves(function: Callable[[Any], Any], value: Any, kind: Any = Tensor) -> Any:
    """Rebuild `value` with `function` applied to each instance of `kind` in it.

    Containers keep their types, and anything else is passed through.

    >>> map_leaves(str, {"a": (1, 2.0), "b": [3]}, int)
    {'a': ('1', 2.0), 'b': ['3']}
    """
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (tuple, list)):
        return sequence_like(value, [map_leaves(function, item, kind) for item in value])
    if (named := named_items(value)) is None:
        return value
    return with_items(value, {key: map_leaves(function, item, kind) for key, item in named.items()})


def named_items(value: Any) -> Mapping[Any, Any] | None:
    """Return a mapping, or the fields of a dataclass. Anything else has none."""
    if value is None or isinstance(value, (int, float, str)):  # Far quicker than what follows.
        return None
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def with_items(value: Any, items: dict[Any, Any]) -> Any:
    """Return a copy of a mapping or a dataclass, with these in place of its `named_items`."""
    if type(value) is dict or (
        isinstance(value, Mapping) and not isinstance(value, MutableMapping)
    ):
        return items
    rebuilt = copy.copy(value)
    for key, item in items.items():
        if isinstance(value, Mapping):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)  # It may be frozen.
    return rebuilt


def sequence_like(value: Sequence[Any], items: list[Any]) -> Any:
    """Return `items` in a list, a tuple or a named tuple of the type of `value`."""
    kind: Any = type(value)
    return kind(*items) if hasattr(value, "_fields") else kind(items)


def leaves(value: Any, kind: Any = Tensor) -> list[Any]:
    """Return the instances of `kind` in `value`, in the order that `map_leaves` visits them.

    >>> leaves({"a": (1, 2.0), "b": [3]}, int)
    [1, 3]
    """
    if isinstance(value, kind):
        return [value]
    if isinstance(value, (tuple, list)):
        items = value
    elif (named := named_items(value)) is not None:
        items = list(named.values())
    else:
        return []
    found = []
    for item in items:
        if isinstance(item, kind):
            found.append(item)
        else:
            found += leaves(item, kind)
    return found
