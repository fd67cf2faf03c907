"""One compiled graph, which refuses to run while it is due to be verified.

`Program` then runs it and the eager function on trial, undoes both, compares them, and calls it
again. So a verified call has the bits of any other.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.nested import leaves

# A graph is verified at its first two calls, at this one, and whenever its calls have grown this
# much. So a fault in a term that is switched on in the first quarter of a long fit is found.
THIRD, GROWTH = 32, 4


class VerificationSchedule:
    """When a verification is due: at calls 1, 2, 32, 128, 512 and so on.

    Attributes:
        calls: The calls made so far, which the caller counts.
        due: The number of calls from which the next must be verified first.
    """

    def __init__(self) -> None:
        self.calls = 0
        self.restart()

    def restart(self) -> None:
        """Trust nothing that was verified before."""
        self.due, self._evidence = self.calls, 0.0

    @property
    def is_trusted(self) -> bool:
        """Whether two batches have been verified."""
        return self._evidence >= 2

    def passed(self, conclusive: bool = True) -> None:
        """Allow the next call. A batch that gives NaN shows little, but some models always do."""
        self._evidence += 1 if conclusive else 1 / 8
        self.due = max(THIRD, (self.calls + 1) * GROWTH) - 1 if self.is_trusted else self.calls + 1


class Graph(VerificationSchedule):
    """Compiled code, and what its trace showed.

    Attributes:
        pure: Whether the graph is all that the traced code does.
        steady: Whether it read nothing that the training loop changes as it goes.
        coarsest: The least precise floating type in it.
        changes: The Python objects that it changes, each with the attributes that it assigns.
        unused: The indices, among its tensor inputs, of those that eager mode gives no gradient.
        on_trial: Whether its results are about to be compared and undone.
    """

    compiled: Callable[..., Any]

    def __init__(self, pure: bool, steady: bool, coarsest: torch.dtype) -> None:
        super().__init__()
        self.pure, self.steady, self.coarsest = pure, steady, coarsest
        self.changes: list[tuple[Any, list[str]]] = []
        self.unused: set[int] = set()
        self.on_trial = False

    def admit(self, inputs: Sequence[Any]) -> None:
        """Count a call, or refuse it."""
        if not self.on_trial:
            if self.calls >= self.due:
                raise Unverified(self, leaves(inputs))
            self.calls += 1

    def run(self, inputs: Sequence[Any]) -> Any:
        """Call the compiled code, whose backward pass would give zeros to the `unused` inputs."""
        if self.unused:
            unused = {id(each) for at, each in enumerate(leaves(inputs)) if at in self.unused}
            inputs = [each.detach() if id(each) in unused else each for each in inputs]
        return self.compiled(*inputs)

    def may_change(self) -> bool:
        """Return whether it may now start to run another way. That is verified as a new graph."""
        self.restart()
        return self.on_trial


class Unverified(Exception):
    """A graph was called with these tensors, but is due to be verified. None of it has run."""

    def __init__(self, graph: Graph, inputs: list[Tensor]) -> None:
        self.graph, self.inputs = graph, inputs
