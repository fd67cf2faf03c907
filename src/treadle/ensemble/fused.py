"""Call the kernel of torch's fused Adam straight on a stack.

For a small model, `optimizer.step` spends three times as long finding its tensors as updating them.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from treadle import internals
from treadle.ensemble.stack import Stack
from treadle.optim.functional import ADAM_STATE


class FusedAdam:
    """Updates the members of a stack, in the parameters that `names` says have gradients."""

    def __init__(self, stack: Stack, names: Sequence[str]) -> None:
        step = stack.step
        groups = [
            [name for p in group["params"] if (name := step.names[id(p)]) in names]
            for group in step.optimizer.param_groups
        ]
        self._counts = [stack.states[name]["step"] for name in names]
        self._operands = [
            [_operands(stack, group, place) for group in groups] for place in range(stack.width)
        ]

    def count(self, healthy: Tensor) -> None:
        """Count an update for each member that is to have one."""
        for count in self._counts:
            count.add_(healthy)

    def step(self, place: int, groups: list[dict[str, Any]]) -> None:
        """Update one member, with the settings in its own optimizer's `groups`."""
        for operands, group in zip(self._operands[place], groups, strict=True):
            if operands[0]:
                internals.fused_adam(operands, group)


def _operands(stack: Stack, names: list[str], place: int) -> list[list[Tensor]]:
    states = [stack.states[name] for name in names]
    columns = [[held[name] for name in names] for held in (stack.tensors, stack.gradients)]
    columns += [[state[key] for state in states if key in state] for key in ADAM_STATE]
    return [[tensor.detach()[place] for tensor in column] for column in columns]
