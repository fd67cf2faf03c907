"""Check that eager updates change nothing but what the device rolls back, so they can be repeated.

It sees what `Undo` sees. Output, such as a `print`, is not state.
"""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor

from treadle.engine.step import Step
from treadle.generators import get_state
from treadle.internals import has_gradient_hooks, version
from treadle.internals.eager_calls import storage_id
from treadle.internals.interception import BeforeWrites
from treadle.randomness import equal
from treadle.undo import Undo


class Purity:
    """Watches one step's eager updates. Once one has had a side effect, it `holds` no more."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self.holds = True
        self._tried = False
        self._state: _Snapshot | None = None
        self._changed: list[_Snapshot] = []  # By the latest update.

    def begin(self) -> bool:
        """Take in what other code has changed. Return whether updates may now be queued."""
        step, self._changed = self._step, []
        if self.holds and (self._state is None or self._state.changed()):
            roots = [*step.forward.user_code(), *step.transforms]
            self._state = _Snapshot(roots, step.buffers.present(), step.parameters.values())
            self.holds = self._state.complete
        # What a gradient hook changes is out of a snapshot's reach.
        return self.holds and not any(map(has_gradient_hooks, step.parameters.values()))

    @contextmanager
    def watching(self, window: list[Any]) -> Iterator[None]:
        """Check the update that the block makes."""
        assert self._state is not None
        batches = _Snapshot([window])
        with nullcontext() if self._tried else self._seeing_writes(self._state):
            yield
        self._changed = [each for each in (self._state, batches) if each.changed()]
        self.holds = self.holds and not self._changed

    @contextmanager
    def _seeing_writes(self, state: "_Snapshot") -> Iterator[None]:
        """Look for a forward pass that writes to weights, which `.data` hides from all else."""
        written: set[int] = set()

        def check(_: Any) -> None:
            self.holds = self.holds and written.isdisjoint(map(storage_id, state.tensors))

        self._tried = True
        self._step.forward_hooks.append(check)
        try:
            with BeforeWrites(lambda tensor: written.add(storage_id(tensor))):
                yield
        finally:
            self._step.forward_hooks.remove(check)

    def take_back(self) -> None:
        """Undo what the latest update did in Python. It may leave any RNG state."""
        while self._changed:
            self._changed.pop().restore()


class _Snapshot(Undo):
    """An `Undo` that copies no tensor, and can be compared at every update."""

    def __init__(
        self, roots: list[Any], ignored: Iterable[Tensor] = (), trained: Iterable[Tensor] = ()
    ) -> None:
        self._ignored, self._trained = set(map(id, ignored)), set(map(id, trained))
        self.tensors: list[Tensor] = []
        self._views: list[Collection[Any]] = []
        self._viewed: set[int] = set()  # The slots that `_views` cover.
        super().__init__(roots)
        self._others = [slot for at, slot in enumerate(self._slots) if at not in self._viewed]
        self._fixed = [tensor for tensor in self.tensors if id(tensor) not in self._trained]
        self._items, self._stamps = [*chain.from_iterable(self._views)], self._stamp()

    def _note(self, item: Any) -> Iterable[Any]:
        if isinstance(item, dict | list | set | deque):
            self._views.append(dict.values(item) if isinstance(item, dict) else item)
            self._viewed.add(len(self._slots))
        return super()._note(item)

    def _note_tensor(self, tensor: Tensor) -> None:
        if id(tensor) not in self._ignored:
            self.tensors.append(tensor)

    def _stamp(self) -> list[int]:
        return [*map(storage_id, self.tensors), *map(version, self._fixed)]

    def changed(self) -> bool:
        items = [*chain.from_iterable(self._views)]
        pairs = [(items, self._items), *((read(), old) for read, _, old in self._others)]
        return (
            any(len(now) != len(old) or not all(map(is_, now, old)) for now, old in pairs)
            or self._stamp() != self._stamps
            or any(not equal(live, old) for live, old in self._values)
            or any(not equal(get_state(each), old) for each, old in self._generators)
        )
