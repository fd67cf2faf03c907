"""Carry the attributes of callbacks without `state_dict` over a resume.

Only a run's checkpoints hold them. Snapshots do not, so what a callback records in a trial stays.
"""

from typing import Any

from treadle.checkpoint.state.attributes import Attributes
from treadle.checkpoint.state.callback_names import (
    SETTINGS,
    is_undeclared,
    named,
    renamed,
    settings_of,
)
from treadle.checkpoint.state.tracking import Changes
from treadle.engine.parts import Parts
from treadle.protocols import Callback


class _OwnChanges(Changes):
    """What one fit changes in a callback and the objects that it holds, but not in its class."""

    copied_bytes = 0

    def __init__(self, parts: Parts, callback: Callback) -> None:
        super().__init__()
        self._callback, self.start = callback, {}
        self.scan(parts)

    def _searched(self, parts: Parts) -> dict[str, Any]:
        return {type(self._callback).__name__: self._callback}

    def _saved_elsewhere(self, parts: Parts) -> set[int]:
        trained = (holder.owner for holder in parts.changes.start.values())
        others = *trained, *type(self._callback).__mro__
        return super()._saved_elsewhere(parts) | set(map(id, others))


class CallbackAttributes:
    """One fit's record. It is made after `before_fit`, whose work a resume does again."""

    def __init__(self, parts: Parts) -> None:
        self._members = named(filter(is_undeclared, parts.events.callbacks))
        self._attributes = {
            name: Attributes(parts, _OwnChanges(parts, callback))
            for name, callback in self._members.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """Return what the fit has changed, and warn of what cannot be stored."""
        states = {name: each.state_dict() for name, each in self._attributes.items()}
        for name, state in states.items():
            self._attributes[name].warn_of_lost(state)
        changed = {type(self._members[n]) for n, s in states.items() if s["changed"] or s["lost"]}
        settings = {n: settings_of(c) for n, c in self._members.items() if type(c) in changed}
        return {name: states[name] for name in settings} | {SETTINGS: settings}

    def resume(self, states: dict[str, Any], keep_edits: bool | None) -> None:
        """Load the saved attributes of each callback that has any. See `Attributes.to_resume`."""
        for name, state in renamed(states, self._members).items():
            if attributes := self._attributes.get(name):
                attributes.load_state_dict(attributes.to_resume(state, keep_edits))
