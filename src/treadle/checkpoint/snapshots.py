"""Snapshots: copies of a trainer's state in host memory."""

import weakref
from typing import Any, NamedTuple

from treadle.checkpoint.state import trainer_state
from treadle.checkpoint.state.callback_names import SETTINGS
from treadle.checkpoint.state.copying import (
    StateDict,
    at_rest,
    evaluation_state,
    is_lazy,
    restore_point,
    size,
    to_restore,
)
from treadle.checkpoint.weights import load_weights
from treadle.copies import host_copy
from treadle.engine.fit import FitState
from treadle.engine.parts import Parts
from treadle.errors import SettingError
from treadle.optim.optimizers import clear_state

INITIAL = "initial"
INITIAL_BYTES = 2**28
GROUPS = ("transforms", "callbacks")


class Snapshot(NamedTuple):
    """A state, its evaluation weights, and the optimizer and task that it belongs to."""

    state: StateDict
    weights: StateDict
    optimizer: "weakref.ref[Any]"
    task: Any


def take(parts: Parts, fit: FitState | None, previous: Snapshot | None = None) -> Snapshot:
    """Copy the present state to the host. Frozen weights are shared, as in `restore_point`."""
    state = trainer_state.collect(parts, fit, None) | {"evaluation": evaluation_state(parts)}
    state = restore_point(parts.model, at_rest(state), previous.state if previous else None)
    return Snapshot(state, state.pop("evaluation"), weakref.ref(parts.optimizer), parts.task)


def restore(parts: Parts, taken: Snapshot) -> None:
    """Load a snapshot. An optimizer or a task that has replaced its own stays."""
    # A callback may keep the very lists that it is given.
    state = taken.state | host_copy({name: taken.state[name] for name in (*GROUPS, "task")})
    same = taken.optimizer() is parts.optimizer
    if taken.task is not parts.task:
        del state["task"]
        same &= not any(map(parts.strategy.task_parameters, (taken.task, parts.task)))
    if not same:
        del state["optimizer"]
        clear_state(parts.optimizer)
    trainer_state.restore(parts, None, to_restore(parts.model, state))
    if not same and state["modes"]["optimizer_trains"]:  # Only that one could compute them.
        load_weights(parts.model, taken.weights)


class SnapshotStore:
    """A trainer's snapshots by name, oldest first, and its initial state.

    Attributes:
        unused: The state of each transform and callback before its first fit.
    """

    def __init__(self, parts: Parts) -> None:
        self.named: dict[str, Snapshot] = {}
        self.unused: dict[str, StateDict] = {name: {} for name in GROUPS}
        self._seen: dict[str, set[str]] = {name: set() for name in GROUPS}
        self._parts = parts
        self._initial: Snapshot | str | None = None  # Text says why there is none.

    def keep_initial(self) -> None:
        """Copy the initial state, unless that is done. Call it before any change to the trainer."""
        parts = self._parts
        try:
            for group, states in trainer_state.collect(parts, None, GROUPS).items():
                new = states.keys() - self._seen[group] - {SETTINGS}
                self._seen[group] |= trainer_state.members(parts, group).keys()
                self.unused[group] |= host_copy({name: states[name] for name in new})
            self._initial = self._initial or self._copy_initial()
        except Exception as error:  # A fit must not fail for a copy that it may never need.
            self._initial = f"its state could not be copied ({error!r})"

    def _copy_initial(self) -> Snapshot | str:
        if is_lazy(self._parts.model):
            return "its lazy layers had no weights yet"
        if (
            held := size(trainer_state.collect(self._parts, None, ("model", "task")))
        ) > INITIAL_BYTES:
            return f"it has {held >> 20} MB, and {INITIAL_BYTES >> 20} MB is the limit"
        return take(self._parts, None)

    def add(self, name: str, fit: FitState | None) -> None:
        """Take a snapshot, in place of any other of that name."""
        if not isinstance(name, str) or name in (INITIAL, "best", "newest", ""):
            raise SettingError(
                f"A snapshot's name must be text other than 'initial', 'best' or 'newest', not "
                f"{name!r}."
            )
        if is_lazy(self._parts.model):
            raise SettingError("The model has lazy layers. Call it on one batch before a snapshot.")
        taken = self.take(fit)
        self.named.pop(name, None)
        self.named[name] = taken

    def take(self, fit: FitState | None) -> Snapshot:
        """Return a snapshot that is not stored."""
        initial = self._initial if isinstance(self._initial, Snapshot) else None
        return take(self._parts, fit, next(reversed(self.named.values()), initial))

    def get(self, name: str) -> Snapshot:
        """Return a snapshot, or for `"initial"` the state before the first fit."""
        if name in self.named:
            return self.named[name]
        if name != INITIAL:
            raise SettingError(
                f"There is no snapshot {name!r}. There are {[INITIAL, *self.named]}."
            )
        if self._initial is None:
            self.keep_initial()
        if not isinstance(self._initial, Snapshot):
            raise SettingError(
                f"No copy of the initial model was kept: {self._initial}. Call "
                "trainer.snapshot('start') before training, and then trainer.reset('start')."
            )
        return self._initial._replace(state=self._initial.state | self.unused)
