"""The Scalars, and the attributes of the user's objects, that fits have changed."""

import json
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from treadle.checkpoint.state import structure
from treadle.checkpoint.state.holders import (
    ABSENT,
    HOOK,
    UNSTORABLE,
    WRAPPERS,
    Holder,
    Reading,
    Survey,
    place_of,
    put,
)
from treadle.checkpoint.state.plain_values import NotPlainError, digest, unpack
from treadle.checkpoint.state.scalar_search import find_scalars, holder_of_scalar
from treadle.checkpoint.state.structure import GROUPS, LAYERS, STRUCTURE, TENSORS
from treadle.copies import ATOMS, host_copy
from treadle.engine.parts import Parts
from treadle.errors import RunError, SettingError, TreadleWarning
from treadle.internals import buffer_slots, unsaved_buffer_names
from treadle.internals.module_attributes import layer_slots
from treadle.nested import leaves
from treadle.optim.scalar import Scalar
from treadle.protocols import Stateful

# So much of the attributes' tensors is copied at the start of a fit, for `reset` to go back to.
COPIED_BYTES = 2**28
SHOWN = 5

Key = tuple[str, Any]  # The path of a holder, and the attribute's name.


class Origin(NamedTuple):
    """An attribute before any fit changed it, and the task, say, that it was then under."""

    reading: Reading
    root: Any


class Changes:
    """What a trainer knows of its attributes. One is state from the time that a fit changes it.

    Attributes:
        origins: The attributes that are state.
        start: All attributes as they were when the fit in progress began.
        begun: The digests of those that are state, once that fit's `before_fit` had run.
        layers: The sets of layers that a load has taken out of a module, for a later one.
        scalars: The Scalars that were found, by path.
        scheduled: The ids of the Scalars that the present fit's schedule drives, and saves.
        reported: The attributes that a warning has named.
    """

    def __init__(self) -> None:
        self.origins: dict[Key, Origin] = {}
        self.start: dict[str, Holder] | None = None
        self.begun: dict[Key, str] = {}
        self.layers: dict[tuple[str, str], Any] = {}
        self.scalars: dict[str, Scalar] = {}
        self.scheduled: set[int] = set()
        self.reported: set[str] = set()


class Attributes(Stateful):
    """Saves and loads the attributes that fits have changed. Any other is a setting, and stays."""

    def __init__(self, parts: Parts) -> None:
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
            changes.start, changes.scheduled, changes.begun = None, set(), {}

    def look(self, inputs: Mapping[str, Any]) -> None:
        """Take in new Scalars and layers, and note what has changed so far."""
        self._find_scalars(inputs)
        holders, changes = self._observe(), self._changes
        keys = (key for key in changes.origins if key[0] in holders)
        changes.begun = {key: _reading(holders[key[0]], key[1]).digest for key in keys}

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
                    # What `before_fit` has made, it makes again. An optimizer may save a tensor.
                    again = now.digest == self._changes.begun.get((path, name))
                    again |= isinstance(now.value, Tensor) and now.value is origin.reading.value
                    entry |= {"layers": now.digest} if name == LAYERS else {}
                    lost.append(entry | {"declared": holders[path].declares or again})
                continue
            places = {id(each): at for at, each in enumerate(origin.reading.inner)}
            first = _reading(start[path], name) if path in start else origin.reading
            entry |= {
                "class": type(owner).__name__,
                "value": now.packed,
                "in_place": now.value is origin.reading.value,
                "inner": [places.get(id(each), -1) for each in now.inner] if places else [],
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
            holders = self._observe()
            for key in (key for key in keys if key[1] == name and key[0] in holders):
                owner, now = holders[key[0]].owner, _reading(holders[key[0]], name)
                entry, origin = wanted.get(key, {}), changes.origins.get(key)
                if name == LAYERS:
                    changes.layers[key[0], now.digest] = now.value
                    value: Any = changes.layers.get((key[0], entry.get("layers", "")))
                    if origin and (value is not None or not entry):
                        layer_slots(owner).clear()
                        layer_slots(owner).update(value if entry else origin.reading.value)
                    continue
                if origin is None and now.digest == entry.get("origin"):
                    origin = changes.origins[key] = Origin(now, self._root(key[0]))
                if origin is None or (entry and "value" not in entry):
                    continue
                packed = entry.get("value", origin.reading.packed)
                if digest(packed) != now.digest:
                    value = json.loads(packed)
                    with suppress(NotPlainError):  # The load that follows says what differs.
                        if name == TENSORS:
                            structure.set_tensors(owner, value, parts.device)
                        else:
                            structure.set_groups(owner, value, self._names())
        if keys and ("optimizer", GROUPS) not in keys and parts.strategy.whole_model:
            with suppress(SettingError):  # The next fit says so.
                parts.sync_param_groups()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        changes, failed, replaced = self._changes, [], []
        if not (state["changed"] or changes.origins or changes.start):
            return
        if changes.start is None:
            self._find_scalars({})
        self.reshape(state)
        holders = self._observe()
        for key in changes.origins.keys() - {_key(e) for e in (*state["changed"], *state["lost"])}:
            if (
                key[0] in holders
                and key[1] not in STRUCTURE
                and not self._revert(holders[key[0]], key)
            ):
                failed.append(place_of(key[0], holders[key[0]].owner, key[1]))
        for entry in state["changed"]:
            if (holder := _holder_of(entry, holders)) is None or entry["name"] in STRUCTURE:
                continue
            key, now = _key(entry), _reading(holder, entry["name"])
            if key not in changes.origins:
                changes.origins[key] = Origin(_copied(now), self._root(key[0]))
                if changes.start is None and _was_edited(now, entry, "origin"):
                    replaced.append(entry["place"])
            like = changes.origins[key].reading
            inner = dict(enumerate(like.inner))
            targets = [like.value if entry["in_place"] else None, *map(inner.get, entry["inner"])]
            try:
                self._put(holder, key[1], entry["value"], targets, like.value, entry["buffer"])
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
        missing += [
            entry["path"] for entry in state.get("hooks", ()) if entry["path"] not in holders
        ]
        layers = {path: _reading(holder, LAYERS).digest for path, holder in holders.items()}
        lost = [e for e in state["lost"] if e.get("layers", "") != layers.get(e["path"])]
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
            missing + self._unreported(lost),
            "The run had changed {}, which cannot be restored. It goes on with the script's "
            "values, and so may differ from an unbroken run.",
        )
        # What this process's `before_fit` has set, and the run knows nothing of, stays.
        keys = self._changes.origins.keys() - set(map(_key, kept))
        return {"changed": kept, "lost": [{"path": path, "name": name} for path, name in keys]}

    def warn_of_lost(self, state: dict[str, Any]) -> None:
        """Name, once each, the attributes that `state` had to leave out."""
        warn_of(
            self._unreported(state["lost"]),
            "{} changed during the fit and cannot be stored, so a resume would start from the "
            "script's values. Hold state as numbers, strings and tensors, or lists and dicts of "
            "them; or save it yourself, in a module's get_extra_state or a task's state_dict. "
            "Make layers before the fit.",
        )

    def _unreported(self, lost: list[dict[str, Any]]) -> list[str]:
        places = {entry["place"] for entry in lost if not entry["declared"]}
        new = sorted(places - self._changes.reported)
        self._changes.reported |= places
        return new

    def _find_scalars(self, inputs: Mapping[str, Any]) -> None:
        parts, known = self._parts, self._changes.scalars
        roots = self._roots(parts.events.callbacks)
        have = set(map(id, known.values()))
        for path, scalar in find_scalars(roots | dict(inputs)).items():
            if id(scalar) not in have:
                known[key := f"Scalar({path})"] = scalar
                self._changes.origins.pop((key, "value"), None)

    def _roots(self, callbacks: Iterable[Any]) -> dict[str, Any]:
        parts = self._parts
        roots = {"model": parts.model, "task": parts.task, "optimizer": parts.optimizer}
        for callback in callbacks:
            name = type(callback).__name__
            while name in roots:
                name += "+"
            roots[name] = callback
        return roots

    def _trained(self) -> dict[str, Any]:
        """Return what runs in an update, less the transforms that treadle adds for a while."""
        homes = ((each, type(each).__module__) for each in self._parts.events.transforms)
        return self._roots(t for t, m in homes if m.startswith(WRAPPERS) or m[:8] != "treadle.")

    def _root(self, path: str) -> Any:
        return self._trained().get(path.partition(".")[0])

    def _names(self) -> dict[Tensor, str]:
        """Return the parameters' names, as they are before any pruning."""
        named = self._parts.modes.task.parameters() | dict(self._parts.model.named_parameters())
        return {parameter: name.removesuffix("_orig") for name, parameter in named.items()}

    def _read_structure(self, holders: dict[str, Holder]) -> None:
        for path, (owner, readings, _) in holders.items():
            plain: dict[str, Any] = {}
            if isinstance(owner, nn.Module):
                plain[TENSORS] = structure.tensors_of(owner)
                children = dict(layer_slots(owner))
                readings[LAYERS] = Reading(children, UNSTORABLE, structure.layers_of(owner))
            elif path == "optimizer":
                plain[GROUPS] = structure.groups_of(owner, self._names())
            for name, value in plain.items():
                readings[name] = Reading(value, text := json.dumps(value), digest(text))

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
        saved.add(id(parts.optimizer.state))
        holders = Survey(self._trained(), saved).holders
        if parts.strategy.whole_model:
            self._read_structure(holders)
        for path, scalar in changes.scalars.items():
            if id(scalar) not in changes.scheduled:
                holders[path] = holder_of_scalar(scalar)
        for key, origin in list(changes.origins.items()):
            if origin.root is not self._root(key[0]):  # `configure` has replaced it.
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
            self._put(holder, key[1], origin.packed, [origin.value, *origin.inner], origin.value)
        except NotPlainError:
            return False
        return True

    def _put(
        self, holder: Holder, name: Any, packed: Any, into: Any, like: Any, buffer: bool = False
    ) -> None:
        now = _reading(holder, name)
        if digest(packed) == now.digest and (now.value is like or into[0] is None):
            return
        device = self._parts.device
        value = ABSENT if _is_absent(packed) else unpack(packed, device, iter(into), like)
        if value is not now.value:
            put(holder.owner, name, value, buffer=buffer)


def without(state: dict[str, Any], root: str) -> dict[str, Any]:
    """Return `state` less the attributes of the task or the optimizer. Their structure stays."""
    return {
        kind: [e for e in each if e["path"].split(".")[0] != root or e.get("name") in STRUCTURE]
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
    """Return the state for another number of ranks: what differs from rank to rank is lost."""
    first, *others = ({(*_key(e), digest(e["value"])): e for e in s["changed"]} for s in states)
    shared = set(first).intersection(*others)
    own = [entry | {"declared": False} for key, entry in first.items() if key not in shared]
    changed = [entry for key, entry in first.items() if key in shared]
    return states[0] | {"changed": changed, "lost": states[0]["lost"] + own}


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
    found = None if entry["name"] in STRUCTURE else _setting(reading)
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
