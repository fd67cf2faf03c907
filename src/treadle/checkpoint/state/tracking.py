"""Find out which attributes of the user's objects a fit changes, and so are state.

Nothing is intercepted: all attributes are read when a fit starts, and again at each checkpoint.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from treadle.checkpoint.state import structure
from treadle.checkpoint.state.attribute_scan import UNSTORABLE, AttributeScan, Holder, Reading
from treadle.checkpoint.state.packing import digest
from treadle.checkpoint.state.scalar_search import find_scalars, holder_of_scalar
from treadle.checkpoint.state.structure import GROUPS, LAYERS, TENSORS
from treadle.engine.checkpointer import Checkpointer
from treadle.engine.fit import FitState
from treadle.engine.parts import Parts
from treadle.internals import buffer_slots, unsaved_buffer_names
from treadle.internals.module_attributes import layer_slots
from treadle.introspection import is_treadles, is_wrapper
from treadle.nested import leaves
from treadle.optim.groups import held_by, members_of
from treadle.optim.scalar import Scalar

Key = tuple[str, Any]  # The path of a holder, and the attribute's name.


class Origin(NamedTuple):
    """An attribute before any fit changed it, and the task, say, that it was then under."""

    reading: Reading
    root: Any


class Changes:
    """A trainer's record of its attributes. One is state from the time that a fit changes it.

    Attributes:
        origins: The attributes that are state.
        start: All attributes as they were when the fit in progress began.
        begun: The digests of those that are state, once that fit's `before_fit` had run.
        layers: The sets of layers that a load has taken out of a module, for a later one.
        scalars: The Scalars that were found, by path.
        scheduled: The ids of the Scalars that the present fit's schedule drives, and saves.
        reported: The attributes that a warning has named.
    """

    # So much of the attributes' tensors is copied at the start of a fit, for `reset` to go back to.
    copied_bytes = 2**28

    def __init__(self) -> None:
        self.origins: dict[Key, Origin] = {}
        self.start: dict[str, Holder] | None = None
        self.begun: dict[Key, str] = {}
        self.layers: dict[tuple[str, str], Any] = {}
        self.scalars: dict[str, Scalar] = {}
        self.scheduled: set[int] = set()
        self.reported: set[str] = set()

    def find_scalars(self, parts: Parts, **inputs: Any) -> None:
        """Add any new Scalars that the trainer or `inputs` reach."""
        known = set(map(id, self.scalars.values()))
        for path, scalar in find_scalars(_roots(parts, parts.events.callbacks) | inputs).items():
            if id(scalar) not in known:
                self.scalars[key := f"Scalar({path})"] = scalar
                self.origins.pop((key, "value"), None)

    def add(self, parts: Parts, key: Key, reading: Reading) -> Origin:
        """Make an attribute state. `reading` is its value before any change."""
        self.origins[key] = Origin(reading, self._searched(parts).get(key[0].partition(".")[0]))
        return self.origins[key]

    def scan(self, parts: Parts) -> dict[str, Holder]:
        """Read all attributes. During a fit, those that differ from its start become state."""
        roots = self._searched(parts)
        holders = AttributeScan(roots, self._saved_elsewhere(parts)).holders
        if parts.strategy.whole_model:
            _read_structure(parts, holders)
        for path, scalar in self.scalars.items():
            if id(scalar) not in self.scheduled:
                holders[path] = holder_of_scalar(scalar)
        for key, origin in list(self.origins.items()):
            if origin.root is not roots.get(key[0].partition(".")[0]):  # `configure` replaced it.
                del self.origins[key]
        if self.start is None:
            return holders
        room = self.copied_bytes
        for path, holder in holders.items():
            if (first := self.start.get(path)) is None:
                self.start[path] = first = holder._replace(readings={})
                for name, reading in holder.readings.items():
                    if (size := _size(reading.packed)) <= room:
                        first.readings[name], room = reading.copied(), room - size
                    else:
                        first.readings[name] = reading._replace(packed=UNSTORABLE)
                continue
            for name in first.readings | holder.readings:
                before = first.reading(name)
                if (
                    before.digest != holder.reading(name).digest
                    and (path, name) not in self.origins
                ):
                    self.add(parts, (path, name), before)
        return holders

    def _searched(self, parts: Parts) -> dict[str, Any]:
        """Return what runs in an update, less the transforms that treadle adds for a while."""
        transforms = parts.events.transforms
        return _roots(parts, (t for t in transforms if is_wrapper(t) or not is_treadles(t)))

    def _saved_elsewhere(self, parts: Parts) -> set[int]:
        saved: list[Any] = [*held_by(parts.optimizer), *parts.model.parameters()]
        for module in parts.model.modules():
            unsaved = unsaved_buffer_names(module)
            saved += (t for name, t in buffer_slots(module).items() if name not in unsaved)
        saved += parts.optimizer.state, *(scalar.tensor for scalar in self.scalars.values())
        return set(map(id, saved)) - {id(None)}


class StateTracker(Checkpointer):
    """The checkpointer of a trainer without a run: it only tracks attributes, for snapshots."""

    @contextmanager
    def track(self, fit: FitState) -> Iterator[None]:
        changes, schedule = fit.parts.changes, fit.settings.schedule
        changes.start = {}
        changes.scheduled = set(map(id, schedule if isinstance(schedule, Mapping) else ()))
        try:
            _begin(fit)
            yield
        finally:
            changes.scan(fit.parts)
            changes.start, changes.scheduled, changes.begun = None, set(), {}

    def resume(self, fit: FitState) -> bool:
        _begin(fit)
        return True


def _begin(fit: FitState) -> None:
    """Take in new Scalars and layers, and record what has changed so far."""
    changes, settings = fit.parts.changes, fit.settings
    changes.find_scalars(fit.parts, model_kwargs=settings.model_kwargs, train=settings.train)
    holders = changes.scan(fit.parts)
    keys = (key for key in changes.origins if key[0] in holders)
    changes.begun = {key: holders[key[0]].reading(key[1]).digest for key in keys}


def parameter_names(parts: Parts) -> dict[Tensor, str]:
    """Return the names of the task's and the model's parameters, as before any pruning."""
    named = parts.modes.task.parameters() | dict(parts.model.named_parameters())
    return {parameter: name.removesuffix("_orig") for name, parameter in named.items()}


def _roots(parts: Parts, callbacks: Iterable[Any]) -> dict[str, Any]:
    roots = {"model": parts.model, "task": parts.task, "optimizer": parts.optimizer}
    for index, member in enumerate(members_of(parts.optimizer)):
        if member is not parts.optimizer:
            roots[f"optimizer#{index}"] = member
    for callback in callbacks:
        name = type(callback).__name__
        while name in roots:
            name += "+"
        roots[name] = callback
    return roots


def _read_structure(parts: Parts, holders: dict[str, Holder]) -> None:
    for path, (owner, readings, _) in holders.items():
        if isinstance(owner, nn.Module):
            readings[TENSORS] = _as_json(structure.tensors_of(owner))
            children = dict(layer_slots(owner))
            readings[LAYERS] = Reading(children, UNSTORABLE, structure.layers_of(owner))
        elif path == "optimizer":
            readings[GROUPS] = _as_json(structure.groups_of(owner, parameter_names(parts)))


def _as_json(value: Any) -> Reading:
    return Reading(value, text := json.dumps(value), digest(text))


def _size(packed: Any) -> int:
    arrays = leaves(packed, (Tensor, np.ndarray)) if type(packed) is tuple else ()
    return sum(each.nbytes for each in arrays)
