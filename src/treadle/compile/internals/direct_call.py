"""Call Inductor's code past torch's runtime wrappers, which take a tenth of a small update."""

import inspect
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from treadle.internals import version

Compiled = Callable[..., Any]


def direct(wrapped: Compiled) -> Compiled:
    """Return the shortest way to call a graph of static shapes that autograd does not record."""
    graph = inspect.unwrap(wrapped)
    return DirectCall(wrapped, graph) if hasattr(graph, "current_callable") else wrapped


class DirectCall:
    """Goes through the wrappers once, and past them from then on if they were idle.

    What they do is fixed at compile time. They can copy inputs, rebuild outputs and set the grad
    mode. If they pass all of that on unchanged, they only turn off autograd and autocast for the
    call, and increase the version counters of the inputs that it writes.

    Attributes:
        written: The indices of those inputs, once the wrappers are known to be idle.
    """

    def __init__(self, wrapped: Compiled, graph: Any) -> None:
        self._wrapped, self._graph, self._inner = wrapped, graph, graph.current_callable
        self._watched = False
        self.written: list[int] | None = None

    def __call__(self, *inputs: Any) -> Any:
        if self.written is None or torch._C._is_any_autocast_enabled():
            return self._wrapped(*inputs) if self._watched else self._watch(inputs)
        torch._C._increment_version([inputs[at] for at in self.written])
        enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        try:
            return self._inner(list(inputs))
        finally:
            torch._C._set_grad_enabled(enabled)

    def _watch(self, inputs: Sequence[Any]) -> Any:
        self._watched = True
        if not all(isinstance(each, Tensor) for each in inputs):
            return self._wrapped(*inputs)
        seen: list[Any] = []

        def inner(given: list[Any]) -> Any:
            seen.extend([*given, None])  # The call empties the list.
            results = self._inner(given)
            seen.extend(results)
            return results

        versions, enabled = list(map(version, inputs)), torch.is_grad_enabled()
        with patch.object(self._graph, "current_callable", inner):
            outputs = self._wrapped(*inputs)
        outside = [*inputs, None, *outputs]
        idle = len(seen) == len(outside) and all(map(is_, seen, outside))
        recorded = any(isinstance(each, Tensor) and each.requires_grad for each in outputs)
        if idle and not recorded and torch.is_grad_enabled() == enabled:
            self.written = [at for at, each in enumerate(inputs) if version(each) != versions[at]]
        return outputs
