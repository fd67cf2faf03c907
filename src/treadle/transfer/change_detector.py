"""Detect, between updates, that a frozen backbone has changed."""

from typing import Any

import torch
from torch import Tensor, nn

from treadle.internals import has_forward_hooks, version

PLAIN = {bool, int, float, str}


class ChangeDetector:
    """Detects changes to modules' modes, hooks, plain attributes and tensors.

    It runs before every update, where `Undo`, which compares every parameter's values, would cost
    too much. Parameters are compared by their version counters, and buffers by value, since a
    compiled step writes them back unchanged.

    Args:
        rewritten: Whether parameters too are written back unchanged, as by LBFGS.
    """

    def __init__(self, roots: list[nn.Module], rewritten: bool = False) -> None:
        self._whole = nn.ModuleList(roots)
        self._rewritten = rewritten
        self._facts, values = self._read()
        self._values = [tensor.detach().clone() for tensor in values]

    def has_changed(self) -> bool:
        """Return whether anything differs from when this was created."""
        facts, values = self._read()
        return facts != self._facts or not all(map(torch.equal, values, self._values))

    def _read(self) -> tuple[list[Any], list[Tensor]]:
        facts: list[Any] = []
        for module in self._whole.modules():
            attributes = vars(module).values()
            facts += [value for value in attributes if type(value) in PLAIN]
            facts += [len(value) for value in attributes if type(value) is list]
            facts.append(has_forward_hooks(module))
        parameters, values = list(self._whole.parameters()), list(self._whole.buffers())
        facts += [(id(p), p.requires_grad, self._rewritten or version(p)) for p in parameters]
        return [*facts, len(values)], [*values, *parameters] if self._rewritten else values
