"""The Scalars and the plain attributes of the model, loss and task that fits have changed."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from treadle.copies import ATOMS, host_copy
from treadle.engine.holders import (
    ABSENT,
    UNSTORABLE,
    Holder,
    Reading,
    Survey,
    place_of,
    put,
)
from treadle.engine.plain_values import NotPlainError, digest, unpack
from treadle.engine.scalar_search import find_scalars
from treadle.errors import TreadleWarning
from treadle.internals import buffer_slots, unsaved_buffer_names
from treadle.nested import leaves
from treadle.optim.scalar import Scalar
from treadle.protocols import Stateful

# So much of the attributes' tensors is copied at the start of a fit, for `reset` to go back to.
COPIED_BYTES = 2**28
SHOWN = 5

Key = tuple[str, Any]  # The path of a holder, and the attribute's name.


class Trained(Protocol):
    """The parts of a trainer that its attributes are found through."""

    model: nn.Module
    task: Any
    optimizer: torch.optim.Optimizer
    device: torch.device
    events: Any
    changes: "Changes"


class Origin(NamedTuple):
    """An attribute before any fit changed it, and the model or task that it was then under."""

    reading: Reading
    root: Any


class Changes:
    """What a trainer knows of its attributes. One is state from the time that a fit changes it.

    Attributes:
        origins: The attributes that are state.
        start: All attributes as they were when the fit in progress began.
        scalars: The Scalars that were found, by path.
        scheduled: The ids of the Scalars that the present fit's schedule drives, and saves.
        reported: The attributes that a warning has named.
    """

    def __init__(self) -> None:
        self.origins: dict[Key, Origin] = {}
        self.start: dict[str, Holder] | None = None
        self.scalars: dict[str, Scalar] = {}
        self.scheduled: set[int] = set()
        self.reported: set[str] = set()


class Attributes(Stateful):
    """Saves and loads the attributes that fits have changed. Any other is a setting, and stays."""

    def __init__(self, parts: Trained) -> None:
        self._parts, self._changes = parts, parts.changes

    @contextmanager
    def watching(self, scheduled: Iterable[Any], inputs: Mapping[str, Any]) -> Iterator[None]:
        """Take for state whatever changes in the block. `inputs` may hold further Scalars."""
        changes = self._changes
        changes.start, changes.scheduled = {}, set(map(id, scheduled))
        try:
            self.look(inputs)
            yield
        finally:
            self._observe()
            changes.start, changes.scheduled = None, set()

    def look(self, inputs: Mapping[str, Any]) -> None:
        """Take in new Scalars and layers, and note what has changed so far."""
        self._find_scalars(inputs)
        self._observe()

    def state_dict(self) -> dict[str, Any]:
        entries, lost, start = [], [], self._changes.start or {}
        holders = self._observe() if self._changes.origins or start else {}
        for (path, name), origin in self._changes.origins.items():
            if path not in holders:
                continue
            owner, now = holders[path].owner, _reading(holders[path], name)
            entry = {"path": path, "name": name, "place": place_of(path, owner, name)}
            if now.packed is UNSTORABLE:
                if now.digest != origin.reading.digest or path not in start:
                    lost.append(entry | {"declared": holders[path].declares})
                continue
            first = _reading(start[path], name) if path in start else origin.reading
            entry |= {
                "class": type(owner).__name__,
                "value": now.packed,
                "in_place": now.value is origin.reading.value,
                "buffer": isinstance(owner, nn.Module) and name in unsaved_buffer_names(owner),
                "origin": _setting(origin.reading),
                "start": _setting(first),
            }
            entries.append(entry)
        return {"changed": entries, "lost": lost}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        changes, failed, replaced = self._changes, [], []
        if not (state["changed"] or changes.origins or changes.start):
            return
        if changes.start is None:
            self._find_scalars({})
        holders = self._observe()
        for key in changes.origins.keys() - {_key(e) for e in (*state["changed"], *state["lost"])}:
            if key[0] in holders and not self._revert(holders[key[0]], key):
                failed.append(place_of(key[0], holders[key[0]].owner, key[1]))
        for entry in state["changed"]:
            if (holder := _holder_of(entry, holders)) is None:
                continue
            key, now = _key(entry), _reading(holder, entry["name"])
            if key not in changes.origins:
                changes.origins[key] = Origin(_copied(now), self._root(key[0]))
                if changes.start is None and _was_edited(now, entry, "origin"):
                    replaced.append(entry["place"])
            like = changes.origins[key].reading.value
            try:
                self._put(holder, key[1], entry["value"], like, entry["in_place"], entry["buffer"])
            except NotPlainError:
                failed.append(entry["place"])
        warn_of(replaced, "The loaded state replaces the values that were set for {}.")
        warn_of(failed, "{} could not be set to the loaded state, and kept the present values.")

    def to_resume(self, state: dict[str, Any], keep_edits: bool | None) -> dict[str, Any]:
        """Return what to load of a checkpoint's `state`, and warn of what differs from the run.

        `keep_edits` is whether a starting value that the script has changed wins over the run's
        latest value. It is `None` if the starting values are not comparable.
        """
        start, kept, edited, missing = self._changes.start or {}, [], [], []
        holders = self._observe()
        for entry in state["changed"]:
            if _holder_of(entry, holders) is None:
                missing.append(entry["place"])
                continue
            first = _reading(start[entry["path"]], entry["name"])
            if keep_edits is not None and _was_edited(first, entry, "start"):
                edited.append(entry["place"])
                if keep_edits:
                    continue
            kept.append(entry)
        if not keep_edits:
            warn_of(
                edited,
                "The script starts {} from other values than the run did. The run had changed "
                "them since, and goes on with its own. Run(allow='attributes') keeps the script's.",
            )
        warn_of(
            missing + self._unreported(state["lost"]),
            "The run had changed {}, which cannot be restored. It goes on with the script's "
            "values, and so may differ from an unbroken run.",
        )
        # What this process's `before_fit` has set, and the run knows nothing of, stays.
        return {"changed": kept, "lost": [{"path": p, "name": n} for p, n in self._changes.origins]}

    def warn_of_lost(self, state: dict[str, Any]) -> None:
        """Name, once each, the attributes that `state` had to leave out."""
        warn_of(
            self._unreported(state["lost"]),
            "{} changed during the fit and cannot be stored, so a resume would start from the "
            "script's values. Hold state as numbers, strings and tensors, or lists and dicts of "
            "them; or save it yourself, in a module's get_extra_state or a task's state_dict.",
        )

    def _unreported(self, lost: list[dict[str, Any]]) -> list[str]:
        places = {entry["place"] for entry in lost if not entry["declared"]}
        new = sorted(places - self._changes.reported)
        self._changes.reported |= places
        return new

    def _find_scalars(self, inputs: Mapping[str, Any]) -> None:
        parts, known = self._parts, self._changes.scalars
        roots = {"model": parts.model, "task": parts.task}
        for callback in parts.events.callbacks:
            name = type(callback).__name__
            while name in roots:
                name += "+"
            roots[name] = callback
        have = set(map(id, known.values()))
        for path, scalar in find_scalars(roots | dict(inputs)).items():
            if id(scalar) not in have:
                known[key := f"Scalar({path})"] = scalar
                self._changes.origins.pop((key, "value"), None)

    def _root(self, path: str) -> Any:
        return self._parts.task if path.startswith("task") else None

    def _observe(self) -> dict[str, Holder]:
        """Read all attributes. During a fit, those that differ from its start become state."""
        parts, changes = self._parts, self._changes
        saved = {id(p) for group in parts.optimizer.param_groups for p in group["params"]}
        saved.update(map(id, parts.model.parameters()))
        for module in parts.model.modules():
            unsaved = unsaved_buffer_names(module)
            saved.update(id(t) for n, t in buffer_slots(module).items() if n not in unsaved)
        saved.update(id(scalar.tensor) for scalar in changes.scalars.values())
        saved.discard(id(None))
        holders = Survey({"model": parts.model, "task": parts.task}, saved).holders
        for path, scalar in changes.scalars.items():
            if id(scalar) not in changes.scheduled:
                value = scalar.present_value()
                holders[path] = Holder(scalar, {"value": Reading(value, value, repr(value))}, False)
        for key, origin in list(changes.origins.items()):
            if origin.root is not self._root(key[0]):  # `configure` has replaced the task.
                del changes.origins[key]
        if changes.start is None:
            return holders
        room = COPIED_BYTES
        for path, holder in holders.items():
            if (first := changes.start.get(path)) is None:
                copies = {}
                for name, reading in holder.readings.items():
                    size = _size(reading.packed)
                    copies[name] = _copied(reading) if size <= room else _uncopied(reading)
                    room -= size if size <= room else 0
                changes.start[path] = holder._replace(readings=copies)
                continue
            for name in first.readings | holder.readings:
                before = _reading(first, name)
                if before.digest != _reading(holder, name).digest:
                    changes.origins.setdefault((path, name), Origin(before, self._root(path)))
        return holders

    def _revert(self, holder: Holder, key: Key) -> bool:
        """Put an attribute back as it was before any fit changed it. Return whether that worked."""
        origin = self._changes.origins.pop(key).reading
        try:
            if origin.packed is UNSTORABLE:
                put(holder.owner, key[1], origin.value)
                return not isinstance(origin.value, Tensor | np.ndarray) or (
                    origin.value is not _reading(holder, key[1]).value
                )
            self._put(holder, key[1], origin.packed, origin.value, True, False)
        except NotPlainError:
            return False
        return True

    def _put(
        self, holder: Holder, name: Any, packed: Any, like: Any, in_place: bool, buffer: bool
    ) -> None:
        now = _reading(holder, name)
        if digest(packed) == now.digest and (now.value is like or not in_place):
            return
        value = ABSENT if _is_absent(packed) else unpack(packed, self._parts.device, like, in_place)
        if value is not now.value:
            put(holder.owner, name, value, buffer=buffer)


def common(states: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the state for another number of ranks: what differs from rank to rank is lost."""
    first, *others = ({(*_key(e), digest(e["value"])): e for e in s["changed"]} for s in states)
    shared = set(first).intersection(*others)
    own = [entry | {"declared": False} for key, entry in first.items() if key not in shared]
    changed = [entry for key, entry in first.items() if key in shared]
    return {"changed": changed, "lost": states[0]["lost"] + own}


def warn_of(places: Collection[str], message: str) -> None:
    """Warn with the names of some attributes in the message's braces, if there are any."""
    if places:
        more = f" and {len(places) - SHOWN} more" if len(places) > SHOWN else ""
        names = ", ".join(sorted(places)[:SHOWN]) + more
        warnings.warn(message.format(names), TreadleWarning, stacklevel=2)


def _key(entry: dict[str, Any]) -> Key:
    return entry["path"], entry["name"]


def _holder_of(entry: dict[str, Any], holders: dict[str, Holder]) -> Holder | None:
    holder = holders.get(entry["path"])
    # A layer's class changes when it is sharded, or when a lazy one is built.
    if holder is None or entry["path"].startswith("model"):
        return holder
    return holder if type(holder.owner).__name__ == entry["class"] else None


def _reading(holder: Holder, name: Any) -> Reading:
    if name in holder.readings:
        return holder.readings[name]
    default = getattr(type(holder.owner), name, ABSENT) if isinstance(name, str) else ABSENT
    return Reading(ABSENT, ABSENT, f"absent {digest(default) if type(default) in ATOMS else ''}")


def _is_absent(packed: Any) -> bool:
    return type(packed) is tuple and packed[0] == ABSENT[0]


def _setting(reading: Reading) -> str | None:
    """Return the digest of a value that a script gives alike each time that it runs."""
    random = type(reading.packed) is tuple and reading.packed[0] == "generator"
    return None if random or reading.packed is UNSTORABLE else reading.digest


def _was_edited(reading: Reading, entry: dict[str, Any], moment: str) -> bool:
    found = _setting(reading)
    return None not in (found, entry[moment]) and found not in (
        entry[moment],
        digest(entry["value"]),
    )


def _size(packed: Any) -> int:
    if type(packed) is not tuple:
        return 0
    return sum(each.nbytes for each in leaves(packed, (Tensor, np.ndarray)))


def _copied(reading: Reading) -> Reading:
    if type(reading.packed) is not tuple or reading.packed is UNSTORABLE:
        return reading
    return reading._replace(packed=host_copy(reading.packed))


def _uncopied(reading: Reading) -> Reading:
    return reading._replace(packed=UNSTORABLE)
