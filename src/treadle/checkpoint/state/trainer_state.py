"""The whole state of a trainer: what checkpoints, snapshots and `KeepBest` save and load."""

from collections.abc import Collection, Iterable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from treadle.checkpoint.state.attributes import Attributes, without
from treadle.checkpoint.state.callback_names import (
    SETTINGS,
    is_undeclared,
    named,
    renamed,
    settings_of,
)
from treadle.checkpoint.state.extra_state import ExtraState
from treadle.checkpoint.weights import plain_key
from treadle.distributed.dtensor import is_sharded, sharded_like
from treadle.engine.fit import FitState
from treadle.engine.parts import Parts
from treadle.errors import SettingError
from treadle.internals.switching import load_state
from treadle.nested import map_leaves
from treadle.optim import needs_closure
from treadle.optim.groups import held_by
from treadle.protocols import Callback, Stateful, Transform

PARTS = (
    "model", "unlisted", "attributes", "task", "optimizer", "transforms", "precision", "modes",
    "status", "random", "history", "timing", "callbacks", "fit",
)  # fmt: skip


def collect(parts: Parts, fit: FitState | None, names: Collection[str] | None) -> dict[str, Any]:
    """Return the named parts of the state, or all. Tensors are the live ones, not copies."""
    if unknown := set(names or ()) - set(PARTS):
        raise SettingError(f"There is no part {sorted(unknown)}. The parts are {list(PARTS)}.")
    holders = _holders(parts, fit).items()
    return {name: part.state_dict() for name, part in holders if names is None or name in names}


def restore(parts: Parts, fit: FitState | None, state: dict[str, Any], adopt: bool = False) -> None:
    """Load whichever parts `state` has. Afterwards the trainer shares no memory with it.

    With `adopt` the optimizer keeps the shards in `state`, for which there may be room only once.
    """
    if "optimizer" not in state and {"attributes", "status"} <= state.keys():
        state = state | {"attributes": without(state["attributes"], "optimizer")}
    holders = _holders(parts, fit) | {"optimizer": _OptimizerState(parts, adopt)}
    # A change of mode may move weights, and a loss may hold the model: so the model's come after.
    for name in dict.fromkeys(["attributes", "modes", "task", *holders]):
        if name == "model" and name in state:
            load_state(parts.model, parts.strategy.local_weights(state[name]))
        elif name in state:
            holders[name].load_state_dict(state[name])
    if "model" in state and "task" not in state:  # Bare weights are taken to be trained ones.
        parts.status.initialised = True
    if parts.modes.fitting:  # The state may be from between fits.
        parts.modes.set_optimizers(True)
    if fit is not None:
        fit.reloaded |= "model" in state
        fit.disturb()


def members(parts: Parts, group: str) -> dict[str, Callback]:
    """Return the `"transforms"` or the `"callbacks"` by the names that their states go under."""
    return _holders(parts, None)[group].members


def _holders(parts: Parts, fit: FitState | None) -> dict[str, Any]:
    callbacks = parts.events.callbacks
    holders = {
        "model": parts.model,
        "unlisted": ExtraState(parts.model),
        "attributes": Attributes(parts),
        "task": parts.modes.task,
        "optimizer": _OptimizerState(parts),
        "transforms": _Group(
            [c for c in callbacks if isinstance(c, Transform)], parts.events.started
        ),
        "precision": parts.precision,
        "modes": parts.modes,
        "status": parts.status,
        "random": parts.random,
        "history": parts.history,
        "timing": parts.timing,
        "callbacks": _Group(
            [c for c in callbacks if not isinstance(c, Transform)], parts.events.started
        ),
    }
    return holders if fit is None else holders | {"fit": fit}


class _OptimizerState(Stateful):
    """The optimizer's state, with any parameters that it trains outside the model."""

    def __init__(self, parts: Parts, adopt: bool = False) -> None:
        self._parts, self._optimizer = parts, parts.optimizer
        self._model, self._adopt = parts.model, adopt

    def _held(self) -> list[Tensor]:
        return held_by(self._optimizer)

    def _outside(self) -> list[Tensor]:
        inside = set(self._model.parameters())
        return [parameter.detach() for parameter in self._held() if parameter not in inside]

    def state_dict(self) -> dict[str, Any]:
        extras = {"outside": self._outside(), "class": type(self._optimizer).__name__}
        return self._optimizer.state_dict() | extras | {"names": _names(self._parts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = aligned(self._parts, state)
        # torch keeps the very tensors that it is given, and would go on to change them.
        own = {key: state[key] for key in state.keys() - {"outside", "class", "names"}}
        own = map_leaves(lambda t: t if self._adopt and is_sharded(t) else t.clone(), own)
        saved_ids = [index for group in own["param_groups"] for index in group["params"]]
        for index, parameter in zip(saved_ids, self._held(), strict=False):
            entry = own["state"].get(index, {})
            entry.update({key: sharded_like(value, parameter) for key, value in entry.items()})
        self._optimizer.load_state_dict(own)
        for index, parameter in zip(saved_ids, self._held(), strict=True):
            loaded = self._optimizer.state.get(parameter, {})
            for key, saved in own["state"].get(index, {}).items():
                if isinstance(saved, Tensor) and not saved.is_sparse:
                    loaded[key] = _as_it_was(loaded[key], saved, parameter)
        for parameter, value in zip(self._outside(), state.get("outside", ()), strict=False):
            parameter.copy_(value)


def aligned(parts: Parts, saved: dict[str, Any]) -> dict[str, Any]:
    """Return a saved optimizer state for the parameters that the optimizer now holds."""
    return _with_task_parameters(parts, _in_present_order(parts, saved))


def _names(parts: Parts) -> list[str | None]:
    """Name each of the optimizer's parameters. A tied one has the first of its sorted names."""
    pairs = [*parts.model.named_parameters(remove_duplicate=False)]
    pairs += [(f"<{name}>", p) for name, p in parts.modes.task.parameters().items()]
    ordered = sorted(((plain_key(n), p) for n, p in pairs), key=itemgetter(0), reverse=True)
    names: dict[Tensor, str] = {parameter: name for name, parameter in ordered}
    return [names.get(parameter) for parameter in held_by(parts.optimizer)]


def _in_present_order(parts: Parts, saved: dict[str, Any]) -> dict[str, Any]:
    """torch matches state by position, but layers that are built from a set come in any order."""
    before, now = saved.get("names", []), _names(parts)
    place = {name: at for at, name in enumerate(before) if name is not None}
    sources = [place[name] for name in now if name in place]
    if sources == sorted(sources):
        return saved
    source_of = dict(zip(sorted(sources), sources, strict=True))
    order = [source_of.get(at, at) for at in range(len(before))]
    ids = [index for group in saved["param_groups"] for index in group["params"]]
    moments = {} if needs_closure(parts.optimizer) else saved["state"]  # LBFGS's are flattened.
    state = {ids[at]: moments[ids[old]] for at, old in enumerate(order) if ids[old] in moments}
    outer = [at for at, name in enumerate(before) if name is None or name.startswith("<")]
    values = dict(zip(outer, saved["outside"], strict=False))
    outside = [values[old] for old in order if old in values]
    return saved | {"state": state, "outside": outside, "names": [before[old] for old in order]}


def _with_task_parameters(parts: Parts, saved: dict[str, Any]) -> dict[str, Any]:
    """Add the task's parameters to the state of an optimizer that held only the others."""
    added, groups = set(parts.modes.task.parameters().values()), parts.optimizer.param_groups
    kept = [[p for p in group["params"] if p not in added] for group in groups]
    sizes = [len(group["params"]) for group in saved["param_groups"]]
    if added.isdisjoint(held_by(parts.optimizer)) or sizes != [len(each) for each in kept if each]:
        return saved
    own, stored = parts.optimizer.state_dict(), iter(saved["param_groups"])
    state = {}
    for group, numbered, others in zip(groups, own["param_groups"], kept, strict=True):
        old = next(stored) if others else {"params": []}
        numbers = iter(old["params"])
        for number, parameter in zip(numbered["params"], group["params"], strict=True):
            new = parameter in added
            if entry := own["state"].get(number) if new else saved["state"].get(next(numbers)):
                state[number] = entry
        numbered.update({key: old[key] for key in old.keys() - {"params", "param_names"}})
    if needs_closure(parts.optimizer):  # LBFGS keeps one history of all its parameters together.
        state = {}
    inside, values = set(parts.model.parameters()), iter(saved.get("outside", ()))
    held = [p for p in held_by(parts.optimizer) if p not in inside]
    outside = [p.detach() if p in added else next(values, p.detach()) for p in held]
    return saved | own | {"state": state, "outside": outside, "names": _names(parts)}


def _as_it_was(loaded: Tensor, saved: Tensor, parameter: Tensor) -> Tensor:
    """Undo what a round trip does to a tensor of optimizer state."""
    if loaded.shape != parameter.shape:  # torch casts even counters to the parameter's type.
        return (
            saved.to(loaded.device) if loaded.ndim == 0 and saved.dtype != loaded.dtype else loaded
        )
    if loaded.stride() != parameter.stride():  # A fused optimizer walks both in memory order.
        return torch.empty_like(parameter, dtype=loaded.dtype).copy_(loaded)
    return loaded


class _Group(Stateful):
    """Callbacks by the name of their class, so that adding one does not displace the others."""

    def __init__(self, callbacks: Iterable[Callback], started: Collection[int]) -> None:
        self._started = started
        self.members = named(callbacks)

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for name, member in self.members.items():
            try:
                states[name] = member.state_dict()
            except AttributeError:
                if id(member) in self._started:  # Otherwise `before_fit` is yet to make its state.
                    raise
        declared = (name for name in states if not is_undeclared(self.members[name]))
        settings = {name: found for name in declared if (found := settings_of(self.members[name]))}
        return states | ({SETTINGS: settings} if settings else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = renamed(state, self.members)
        for name, member in self.members.items():
            keys = [name] if name in state else []
            if hasattr(member, "owns_state"):  # Then it may have moved among those of its class.
                keys += [key for key in state if key.split("#")[0] == type(member).__name__]
                keys = [key for key in keys if member.owns_state(state[key])]
            if keys:
                member.load_state_dict(state[keys[0]])
