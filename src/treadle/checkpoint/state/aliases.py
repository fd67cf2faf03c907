"""Keep one object one over a load, where attributes share it, as `current` and `records[-1]` may.

An object's place is an attribute and an index: 0 for its value, then one for each object inside.
"""

from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np
import torch

from treadle.checkpoint.state.attribute_scan import UNSTORABLE, Holder, Reading
from treadle.checkpoint.state.packing import digest, pack
from treadle.checkpoint.state.structure import STRUCTURE
from treadle.checkpoint.state.tracking import Key, Origin

_IMMUTABLE = tuple, frozenset, np.generic, complex, Enum, torch.dtype, torch.device


def objects_in(reading: Reading) -> list[Any]:
    """Return the objects that an attribute's packed form stands for, by index."""
    is_object = type(reading.packed) is tuple and reading.packed is not UNSTORABLE
    return [reading.value, *reading.inner] if is_object else []


def find(holders: Mapping[str, Holder], origins: Mapping[Key, Origin]) -> dict[Key, list[Any]]:
    """For each changed attribute, list `[index, *place]` for the objects whose home is elsewhere.

    The home is a place that held the object before any fit, if there is one: the script may hold
    it too.
    """
    places: dict[int, list[tuple[bool, Key, int]]] = {}
    for path, holder in holders.items():
        for name, reading in holder.readings.items():
            objects = [] if name in STRUCTURE else objects_in(reading)
            origin = origins.get((path, name))
            old = set(map(id, objects_in(origin.reading) if origin else objects))
            for index, each in enumerate(objects):
                if not isinstance(each, _IMMUTABLE):
                    places.setdefault(id(each), []).append((id(each) in old, (path, name), index))
    found: dict[Key, list[Any]] = {}
    for shared in places.values():
        _, home, at = max(shared, key=lambda place: place[0])
        for is_old, key, index in shared:
            if not is_old and (key, index) != (home, at):
                found.setdefault(key, []).append([index, *home, at])
    return found


def targets(reading: Reading, aliases: list[Any], holders: Mapping[str, Holder]) -> list[Any]:
    """Return the objects of a loaded attribute, with those at their homes in place of copies."""
    objects = objects_in(reading)
    homes = {(path, name) for _, path, name, _ in aliases if path in holders}
    there = {(path, name): objects_in(holders[path].reading(name)) for path, name in homes}
    for index, path, name, at in aliases:
        with suppress(LookupError):  # The script may have edited or removed the home.
            if digest(pack(home := there[path, name][at])) == digest(pack(objects[index])):
                objects[index] = home
    return objects
