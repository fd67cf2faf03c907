"""What a sampler of the user's changes in itself as it is read: a counter, a shuffled list."""

from typing import Any

import numpy as np
from torch import Tensor

from treadle.copies import ATOMS, host_copy

# For each sampler, the attributes that have changed.
Changed = list[dict[str, Any]]


def samplers_in(parts: list[Any]) -> list[Any]:
    """Return those of a loader's parts that are samplers, other than torch's own."""
    held = {id(getattr(p, name, None)) for p in parts for name in ("sampler", "batch_sampler")}
    own = (part for part in parts if id(part) in held and hasattr(part, "__dict__"))
    return [part for part in own if not type(part).__module__.startswith("torch.")]


class SamplerState:
    """Saves the samplers among a loader's parts, and winds them back for a replay."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = set(map(id, parts))
        self._held = [vars(each) for each in samplers_in(parts) if not hasattr(each, "state_dict")]
        self._first = [{name: self._read(v) for name, v in each.items()} for each in self._held]
        self._originals = list(map(self._plain, self._held))
        self._epoch: int | None = None
        self._at_start: Changed = []

    def begin(self, epoch: int) -> None:
        """Note how an epoch starts or, if it has been opened before, go back to that."""
        if epoch == self._epoch:
            self._set(self._at_start)
        self._epoch, self._at_start = epoch, self._changed()

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "at_start": self._at_start, "now": self._changed()}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            self._epoch, self._at_start = state["epoch"], state["at_start"]
            self._set(state["now"])

    def _read(self, value: Any, others: list[Any] | None = None) -> Any:
        """Return what is equal for equal values. What is not plain data is added to `others`."""
        if type(value) in ATOMS or isinstance(value, np.number):
            return value
        if id(value) not in self._parts:
            if isinstance(value, Tensor | np.ndarray) and value.ndim == 1:
                value = value.tolist()
            if isinstance(value, list | tuple | dict):
                items = list(value.items() if isinstance(value, dict) else value)
                flat = set(map(type, items)) <= ATOMS
                return items if flat else [self._read(item, others) for item in items]
        if others is not None:
            others.append(value)
        return id(value)

    def _plain(self, attributes: dict[str, Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in attributes.items():
            others: list[Any] = []
            self._read(value, others)
            found |= {} if others else {name: host_copy(value)}
        return found

    def _changed(self) -> Changed:
        found = []
        for held, first in zip(self._held, self._first, strict=True):
            changed = {n: v for n, v in held.items() if self._read(v) != first.get(n, ...)}
            plain = self._plain(changed)
            # Lists that were shuffled together must not come apart.
            whole = not any(isinstance(changed[n], list) for n in changed.keys() - plain.keys())
            found.append(plain if whole else {})
        return found

    def _set(self, changed: Changed) -> None:
        rows = zip(self._held, self._originals, self._changed(), changed, strict=False)
        for held, originals, now, wanted in rows:
            back = {name: originals[name] for name in now.keys() & originals.keys()}
            held.update(host_copy(back | wanted))
