"""Choose the dynamic dimensions of a program, and the batches that run eagerly, by shape alone."""

from typing import Any

from torch import Tensor, nn

from treadle.nested import leaves, named_items
from treadle.protocols import Stateful

Shapes = tuple[tuple[int, ...], ...]
VARIES = -1


def hides_tensors(value: Any) -> bool:
    """Return whether an object in a batch, such as a graph, holds tensors that `leaves` misses."""
    if isinstance(value, Tensor | nn.Module):
        return False
    if isinstance(value, tuple | list):
        return any(map(hides_tensors, value))
    if (named := named_items(value)) is not None:
        return any(map(hides_tensors, named.values()))
    return bool(leaves(getattr(value, "__dict__", None)))


class ShapePolicy(Stateful):
    """Keeps to one program for a fit's batches.

    The program is made for the first batch's shapes. One other batch size, the short last batch's,
    is not worth a second compile, and runs eagerly. Once sizes vary beyond that, the program takes
    any size in those dimensions. Left to itself Dynamo would choose by the batches that this
    process has seen, and a resumed run would round differently from an unbroken one.

    Attributes:
        pattern: The shapes that the program takes, with `VARIES` for any size.
    """

    def __init__(self) -> None:
        self.pattern: Shapes = ()
        self._first: Shapes = ()
        self._odd: Shapes = ()

    def admits(self, tensors: list[Tensor]) -> bool:
        """Take note of a batch's tensors, and return whether the program is to run it."""
        shapes: Shapes = tuple([tensor.shape for tensor in tensors])
        if shapes == self.pattern:
            return True
        shapes = tuple(map(tuple, shapes))
        if not self._first:
            self._first = self.pattern = shapes
        if list(map(len, shapes)) != list(map(len, self.pattern)):
            return False

        pairs = [list(zip(a, b, strict=True)) for a, b in zip(self.pattern, shapes, strict=True)]
        masked = tuple(tuple(VARIES if old == VARIES else new for old, new in p) for p in pairs)
        # Dynamo takes a size of 0 or 1 as fixed, which a dynamic dimension must not be.
        if masked == self.pattern:
            return all(new > 1 for p in pairs for old, new in p if old == VARIES)
        only_rows_differ = all(a[1:] == b[1:] for a, b in zip(masked, self.pattern, strict=True))
        if only_rows_differ and self._odd in ((), masked):
            self._odd = masked
            return False
        self.pattern = tuple(tuple(old if old == new else VARIES for old, new in p) for p in pairs)
        self._odd = ()
        return self.admits(tensors)

    def dynamic_sizes(self) -> list[dict[int, int]]:
        """Return, for each tensor, its dynamic dimensions with the sizes to tune the code for."""
        return [
            {dim: max(first[dim], 2) for dim, size in enumerate(pattern) if size == VARIES}
            for pattern, first in zip(self.pattern, self._first, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"pattern": self.pattern, "first": self._first, "odd": self._odd}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pattern, self._first, self._odd = state["pattern"], state["first"], state["odd"]
