"""Save and load the Scalars, and the attributes of the user's objects, that fits have changed."""

import json
import re
import warnings
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor, nn

from treadle.checkpoint.state import aliases, structure
from treadle.checkpoint.state.attribute_scan import HOOK, UNSTORABLE, Holder, Reading, place_of, put
from treadle.checkpoint.state.packing import NotPlainError, digest, unpack
from treadle.checkpoint.state.structure import GROUPS, LAYERS, STRUCTURE, TENSORS
from treadle.checkpoint.state.tracking import Changes, Key, parameter_names
from treadle.engine.parts import Parts
from treadle.errors import RunError, SettingError, TreadleWarning
from treadle.internals import unsaved_buffer_names
from treadle.internals.module_attributes import layer_slots
from treadle.introspection import ABSENT
from treadle.protocols import Stateful

SHOWN = 5


class Attributes(Stateful):
    """The part `"attributes"` of a checkpoint. One that no fit changed is a setting, and stays."""

    def __init__(self, parts: Parts, changes: Changes | None = None) -> None:
        self._parts = parts
        self._changes: Changes = changes or parts.changes

    def state_dict(self) -> dict[str, Any]:
        entries, lost, start = [], [], self._changes.start or {}
        holders = self._changes.scan(self._parts) if self._changes.origins or start else {}
        shared = aliases.find(holders, self._changes.origins) if self._changes.origins else {}
        for (path, name), origin in self._changes.origins.items():
            if path not in holders:
                continue
            owner, now = holders[path].owner, holders[path].reading(name)
            entry = {"path": path, "name": name, "place": place_of(path, owner, name)}
            if now.packed is UNSTORABLE:
                if now.digest != origin.reading.digest or path not in start:
                    # What `before_fit` has made, it makes again. An optimizer may save a tensor.
                    again = now.digest == self._changes.begun.get((path, name))
                    again |= isinstance(now.value, Tensor) and now.value is origin.reading.value
                    entry |= {"layers": now.digest} if name == LAYERS else {}
                    lost.append(entry | {"declared": holders[path].declares or again})
                continue
            places = {id(each): at for at, each in enumerate(origin.reading.inner)}
            first = start[path].reading(name) if path in start else origin.reading
            entry |= {
                "class": type(owner).__name__,
                "value": now.packed,
                "in_place": now.value is origin.reading.value,
                "inner": [places.get(id(each), -1) for each in now.inner] if places else [],
                "aliases": shared.get((path, name), []),
                "buffer": isinstance(owner, nn.Module) and name in unsaved_buffer_names(owner),
                "origin": _setting(origin.reading),
                "start": _setting(first),
            }
            entries.append(entry)
        hooks = [{"path": path} for path in holders if path.rpartition(".")[2].startswith(HOOK)]
        return {"changed": entries, "lost": lost, "hooks": hooks}

    def reshape(self, state: dict[str, Any]) -> None:
        """Restore the modules' layers and tensors, and the optimizer's groups, from `state`.

        One that began otherwise than that of `state` is left as it is.
        """
        changes, parts = self._changes, self._parts
        wanted = {_key(e): e for e in (*state["changed"], *state["lost"]) if e["name"] in STRUCTURE}
        keys = [key for key in wanted | changes.origins if key[1] in STRUCTURE]
        for name in sorted({key[1] for key in keys}, key=STRUCTURE.index):
            holders = self._changes.scan(self._parts)
            for key in (key for key in keys if key[1] == name and key[0] in holders):
                owner, now = holders[key[0]].owner, holders[key[0]].reading(name)
                entry, origin = wanted.get(key, {}), changes.origins.get(key)
                if name == LAYERS:
                    changes.layers[key[0], now.digest] = now.value
                    value: Any = changes.layers.get((key[0], entry.get("layers", "")))
                    if origin and (value is not None or not entry):
                        layer_slots(owner).clear()
                        layer_slots(owner).update(value if entry else origin.reading.value)
                    continue
                if origin is None and now.digest == entry.get("origin"):
                    origin = changes.add(parts, key, now)
                if origin is None or (entry and "value" not in entry):
                    continue
                packed = entry.get("value", origin.reading.packed)
                if digest(packed) != now.digest:
                    value = json.loads(packed)
                    with suppress(NotPlainError):  # The load that follows says what differs.
                        if name == TENSORS:
                            structure.set_tensors(owner, value, parts.device)
                        else:
                            structure.set_groups(owner, value, parameter_names(parts))
        if keys and ("optimizer", GROUPS) not in keys and parts.strategy.whole_model:
            with suppress(SettingError):  # The next fit says so.
                parts.sync_param_groups()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        changes, failed, replaced = self._changes, [], []
        if not (state["changed"] or changes.origins or changes.start):
            return
        if changes.start is None:
            changes.find_scalars(self._parts)
        self.reshape(state)
        holders = self._changes.scan(self._parts)
        stored = {_key(entry) for entry in (*state["changed"], *state["lost"])}
        for path, name in changes.origins.keys() - stored:
            if (
                path in holders
                and name not in STRUCTURE
                and not self._revert(holders[path], (path, name))
            ):
                failed.append(place_of(path, holders[path].owner, name))
        for entry in state["changed"]:
            if (holder := _holder_of(entry, holders)) is None or entry["name"] in STRUCTURE:
                continue
            key, now = _key(entry), holder.reading(entry["name"])
            if key not in changes.origins:
                changes.add(self._parts, key, now.copied())
                if changes.start is None and _was_edited(now, entry, "origin"):
                    replaced.append(entry["place"])
            like = changes.origins[key].reading
            inner = dict(enumerate(like.inner))
            targets = [like.value if entry["in_place"] else None, *map(inner.get, entry["inner"])]
            try:
                self._put(holder, key[1], entry["value"], targets, like.value, entry["buffer"])
            except NotPlainError:
                failed.append(entry["place"])
        self._share_again([entry for entry in state["changed"] if entry.get("aliases")])
        _warn_of(replaced, "The loaded state replaces the values that were set for {}.")
        _warn_of(failed, "{} could not be set to the loaded state, and kept the present values.")

    def _share_again(self, entries: list[dict[str, Any]]) -> None:
        """Replace the copies that were loaded by the objects that they are copies of."""
        holders = self._changes.scan(self._parts) if entries else {}
        for entry in entries:
            if holder := _holder_of(entry, holders):
                now = holder.reading(entry["name"])
                if now.digest == digest(entry["value"]):
                    into = aliases.targets(now, entry["aliases"], holders)
                    value = unpack(entry["value"], self._parts.device, iter(into))
                    put(holder.owner, entry["name"], value)

    def to_resume(self, state: dict[str, Any], keep_edits: bool | None) -> dict[str, Any]:
        """Return what to load of a checkpoint's `state`, and warn of what differs from the run.

        `keep_edits` is whether a starting value that the script has changed wins over the run's
        latest value. It is `None` if the starting values are not comparable.
        """
        start, kept, edited = self._changes.start or {}, [], []
        holders = self._changes.scan(self._parts)
        missing = [hook["path"] for hook in state.get("hooks", ()) if hook["path"] not in holders]
        layers = {path: holder.reading(LAYERS).digest for path, holder in holders.items()}
        lost = [e for e in state["lost"] if e.get("layers", "") != layers.get(e["path"])]
        for entry in state["changed"]:
            if _holder_of(entry, holders) is None:
                missing.append(entry["place"])
                continue
            first = start[entry["path"]].reading(entry["name"])
            if keep_edits is not None and _was_edited(first, entry, "start"):
                edited.append(entry["place"])
                if keep_edits:
                    continue
            kept.append(entry)
        if not keep_edits:
            _warn_of(
                edited,
                "The script starts {} from other values than the run did. The run had changed "
                "them since, and goes on with its own. Run(allow='attributes') keeps the script's.",
            )
        _warn_of(
            missing + self._unreported(lost),
            "The run had changed {}, which cannot be restored. It goes on with the script's "
            "values, and so may differ from an unbroken run. To keep such state, save it in a "
            "module's get_extra_state or in the state_dict of a task or a callback.",
        )
        # What this process's `before_fit` has set, and the run knows nothing of, stays.
        keys = self._changes.origins.keys() - set(map(_key, kept))
        return {"changed": kept, "lost": [{"path": path, "name": name} for path, name in keys]}

    def warn_of_lost(self, state: dict[str, Any]) -> None:
        """Name, once each, the attributes that `state` had to leave out."""
        _warn_of(
            self._unreported(state["lost"]),
            "{} changed during the fit and cannot be stored, so a resume would start from the "
            "script's values. Hold state as numbers, strings and tensors, or lists and dicts of "
            "them; or save it yourself, in a module's get_extra_state or in the state_dict of a "
            "task or a callback. Make layers before the fit.",
        )

    def _unreported(self, lost: list[dict[str, Any]]) -> list[str]:
        places = {entry["place"] for entry in lost if not entry["declared"]}
        new = sorted(places - self._changes.reported)
        self._changes.reported |= places
        return new

    def _revert(self, holder: Holder, key: Key) -> bool:
        """Restore an attribute's value from before any fit. Return whether that worked."""
        origin = self._changes.origins.pop(key).reading
        try:
            if origin.packed is UNSTORABLE:
                put(holder.owner, key[1], origin.value)
                return not isinstance(origin.value, Tensor | np.ndarray) or (
                    origin.value is not holder.reading(key[1]).value
                )
            self._put(holder, key[1], origin.packed, [origin.value, *origin.inner], origin.value)
        except NotPlainError:
            return False
        return True

    def _put(
        self, holder: Holder, name: Any, packed: Any, into: Any, like: Any, buffer: bool = False
    ) -> None:
        now = holder.reading(name)
        if digest(packed) == now.digest and (now.value is like or into[0] is None):
            return
        device = self._parts.device
        absent = type(packed) is tuple and packed[0] == ABSENT[0]
        value = ABSENT if absent else unpack(packed, device, iter(into), like)
        if value is not now.value:
            put(holder.owner, name, value, buffer=buffer)


def without(state: dict[str, Any], root: str) -> dict[str, Any]:
    """Return `state` less the attributes of the task or the optimizer. Their structure stays."""
    return {
        kind: [
            e for e in each if re.split("[.#]", e["path"])[0] != root or e.get("name") in STRUCTURE
        ]
        for kind, each in state.items()
    }


def unbuilt(state: dict[str, Any], problem: RunError) -> RunError:
    """Return the error for a run whose weights do not fit, since it has made layers."""
    places = [entry["path"] for entry in state["lost"] if entry["name"] == LAYERS]
    cause = f"made or replaced layers in {', '.join(places)}" if places else "changed its model"
    return RunError(
        f"The run {cause} during the fit, and only your code can do that again. Have the script "
        "do it before the trainer is made, as by calling the model on one batch, and not again in "
        "the fit. Then resume with Run(path, resume=True, allow=['model', 'optimizer']), which "
        f"keeps the weights and the optimizer's state. {str(problem).partition(' Pass strict')[0]}"
    )


def common(states: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the state for another world size: what differs from rank to rank is lost."""
    first, *others = ({(*_key(e), digest(e["value"])): e for e in s["changed"]} for s in states)
    shared = set(first).intersection(*others)
    own = [entry | {"declared": False} for key, entry in first.items() if key not in shared]
    changed = [entry for key, entry in first.items() if key in shared]
    return states[0] | {"changed": changed, "lost": states[0]["lost"] + own}


def _warn_of(places: Collection[str], message: str) -> None:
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


def _setting(reading: Reading) -> str | None:
    """Return the digest of a value that a script gives alike each time that it runs."""
    random = type(reading.packed) is tuple and reading.packed[0] == "generator"
    return None if random or reading.packed is UNSTORABLE else reading.digest


def _was_edited(reading: Reading, entry: dict[str, Any], moment: str) -> bool:
    found = None if entry["name"] in STRUCTURE else _setting(reading)
    known = found is not None and entry[moment] is not None
    return known and found not in (entry[moment], digest(entry["value"]))
