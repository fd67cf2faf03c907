"""Keep the state of the members' losses and transforms apart, though user code names just one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from treadle.checkpoint.state.attribute_scan import UNSTORABLE, AttributeScan, Reading, put
from treadle.checkpoint.state.packing import unpack
from treadle.checkpoint.state.scalar_search import find_scalars, holder_of_scalar
from treadle.copies import host_copy
from treadle.introspection import is_users
from treadle.randomness import CPU

Pairs = list[tuple[Any, Any]]


def pairs_in(memo: dict[int, Any]) -> Pairs:
    """Return the tensors, dicts and lists of what `deepcopy` has copied, each with its copy."""
    pairs = [(each, memo[id(each)]) for each in memo.get(id(memo), ())]
    spaces = [(vars(a), vars(b)) for a, b in pairs if hasattr(a, "__dict__") and a is not b]
    own = {id(space) for space, _ in spaces}
    return spaces + [
        (a, b) for a, b in pairs if isinstance(a, dict | list | Tensor) and id(a) not in own
    ]


@contextmanager
def mirrored(pairs: Pairs) -> Iterator[None]:
    """Have each original stand for its copy in the block, which gets what is written to it."""
    olds = [_contents(original) for original, _ in pairs]
    lent = [_contents(copy) for _, copy in pairs]
    for (original, _), contents in zip(pairs, lent, strict=True):
        _fill(original, contents)
    try:
        yield
    finally:
        for (original, copy), old, given in zip(pairs, olds, lent, strict=True):
            now = _contents(original)
            if len(now) != len(given) or not all(map(_same, now, given)):
                _fill(copy, now)
            _fill(original, old)


def _contents(holder: Any) -> list[Any]:
    if isinstance(holder, dict):
        return [each for pair in holder.items() for each in pair]
    return [holder.data] if isinstance(holder, Tensor) else list(holder)


def _same(one: Any, other: Any) -> bool:
    plain = type(one) is type(other) is Tensor and one.layout is torch.strided
    return one is other or (plain and one.is_set_to(other))


def _fill(holder: Any, contents: list[Any]) -> None:
    if isinstance(holder, Tensor):
        holder.data = contents[0]
    elif isinstance(holder, list):
        holder[:] = contents
    else:
        holder.clear()
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            holder[key] = value


class SharedState:
    """Keeps each member's own values of what no copy separates: closures, globals, classes."""

    def __init__(self, roots: dict[str, Any], models: list[nn.Module], pairs: Pairs) -> None:
        kinds = dict.fromkeys(type(module) for module in models[0].modules())
        self._roots = roots | {str(at): k for at, k in enumerate(kinds) if is_users(k.__module__)}
        self._apart = {id(x) for model in models for x in (*model.modules(), *model.parameters())}
        self._apart |= {id(original) for original, _ in pairs if isinstance(original, Tensor)}
        self._scalars = find_scalars(self._roots).values()
        self._first = self._read(copy=True)
        self._own: dict[int, dict[Any, tuple[Any, Reading]]] = {}

    @property
    def changed(self) -> bool:
        """Whether any member has changed any of it."""
        return bool(self._own)

    @contextmanager
    def values_of(self, member: int) -> Iterator[None]:
        """Run a block with the values as this member left them."""
        if self._own:
            now = self._read()
            for key, (owner, old) in self._own.get(member, self._first).items():
                if key not in now or now[key][1].digest != old.digest:
                    device = getattr(old.value, "device", CPU)
                    put(owner, key[1], unpack(old.packed, device, iter([old.value, *old.inner])))
        try:
            yield
        finally:
            if self._own or (self._first and _digests(self._read()) != _digests(self._first)):
                self._own[member] = self._read(copy=True)

    def _read(self, copy: bool = False) -> dict[Any, tuple[Any, Reading]]:
        holders = AttributeScan(self._roots, self._apart).holders.values()
        return {
            (id(owner), name): (owner, r._replace(packed=host_copy(r.packed)) if copy else r)
            for owner, readings, _ in (*holders, *map(holder_of_scalar, self._scalars))
            for name, r in readings.items()
            if r.packed is not UNSTORABLE
        }


def _digests(readings: dict[Any, tuple[Any, Reading]]) -> dict[Any, str]:
    return {key: reading.digest for key, (_, reading) in readings.items()}
