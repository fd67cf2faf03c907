"""Reach the tensors inside tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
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
        items = [map_leaves(function, item, kind) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapped = {key: map_leaves(function, item, kind) for key, item in value.items()}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return mapped
        rebuilt = copy.copy(value)
        for key, item in mapped.items():
            rebuilt[key] = item
        return rebuilt
    if _is_record(value):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            item = map_leaves(function, getattr(value, field.name), kind)
            object.__setattr__(instance, field.name, item)  # It may be frozen.
        return instance
    return value


def _is_record(value: Any) -> bool:
    # torch 2.11 cannot trace `is_dataclass(None)`.
    return value is not None and dataclasses.is_dataclass(value) and not isinstance(value, type)


def leaves(value: Any, kind: Any = Tensor) -> list[Any]:
    """List the instances of `kind` in `value`, in the order that `map_leaves` visits them.

    >>> leaves({"a": (1, 2.0), "b": [3]}, int)
    [1, 3]
    """
    if isinstance(value, kind):
        return [value]
    if isinstance(value, (tuple, list)):
        items = value
    elif isinstance(value, Mapping):
        items = list(value.values())
    elif _is_record(value):
        items = [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        return []
    found = []
    for item in items:
        if isinstance(item, kind):
            found.append(item)
        else:
            found += leaves(item, kind)
    return found
