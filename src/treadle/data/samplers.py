"""Track a user's samplers: save the state that they mutate, and check their order."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import BatchSampler, SequentialSampler

from treadle.copies import ATOMS, host_copy
from treadle.errors import DataError

# For each sampler, the attributes that have changed.
Changed = list[dict[str, Any]]


def samplers_in(parts: list[Any]) -> list[Any]:
    """Return the custom samplers among a loader's parts."""
    held = {id(getattr(p, name, None)) for p in parts for name in ("sampler", "batch_sampler")}
    own = (part for part in parts if id(part) in held and hasattr(part, "__dict__"))
    return [part for part in own if not type(part).__module__.startswith("torch.")]


class SamplerState:
    """Saves the attributes that custom samplers mutate, such as a counter or a shuffled list."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = set(map(id, parts))
        self._held = [vars(each) for each in samplers_in(parts) if not hasattr(each, "state_dict")]
        self._first = [{name: self._read(v) for name, v in each.items()} for each in self._held]
        self._originals = list(map(self._plain, self._held))
        self._epoch: int | None = None
        self._at_start: Changed = []

    def begin(self, epoch: int) -> None:
        """Record the state at the start of `epoch`, or restore it to replay the epoch."""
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
        """Return a comparable snapshot of `value`. Non-plain objects are added to `others`."""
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
            # Lists that were shuffled together must be saved together or not at all.
            whole = not any(isinstance(changed[n], list) for n in changed.keys() - plain.keys())
            found.append(plain if whole else {})
        return found

    def _set(self, changed: Changed) -> None:
        rows = zip(self._held, self._originals, self._changed(), changed, strict=False)
        for held, originals, now, wanted in rows:
            back = {name: originals[name] for name in now.keys() & originals.keys()}
            held.update(host_copy(back | wanted))


@dataclass(frozen=True)
class AscendingSampler:
    """Wraps a sampler or batch sampler, and raises `message` if its indices ever decrease."""

    sampler: Any
    message: str

    def __iter__(self) -> Iterator[Any]:
        latest: Any = None
        for keys in self.sampler:
            indices = keys.tolist() if isinstance(keys, (Tensor, np.ndarray)) else keys
            for index in indices if isinstance(indices, (list, range)) else [indices]:
                # Other keys, such as names, have no order to keep.
                if isinstance(index, Integral) or (isinstance(index, Tensor) and not index.ndim):
                    if latest is not None and int(index) < latest:
                        raise DataError(self.message)
                    latest = int(index)
            yield keys


def has_known_order(sampler: Any) -> bool:
    """Return whether a sampler is sequential, or is an explicit list of indices."""
    if type(sampler) is BatchSampler:
        return has_known_order(sampler.sampler)
    listed = isinstance(sampler, (list, tuple, range, np.ndarray, Tensor))
    return listed or type(sampler) is SequentialSampler
