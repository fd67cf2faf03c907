"""Call Inductor's code past the layers around it, which take a sixth of a small update."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor.output_code import CompiledFxGraph

from treadle.internals import version

Compiled = Callable[..., Any]


def compile_direct(compile_graph: Callable[[], Compiled]) -> Compiled:
    """Compile a graph that has no backward pass, and give the shortest way to it."""
    graphs, usual = [], CompiledFxGraph.post_compile

    def noting(graph: Any, *arguments: Any, **options: Any) -> None:
        graphs.append(graph)
        usual(graph, *arguments, **options)

    with patch.object(CompiledFxGraph, "post_compile", noting):
        layered = compile_graph()
    return _Direct(layered, graphs[0]).call if len(graphs) == 1 else layered


class _Direct:
    """Watches the first call. The layers can copy inputs and rebuild outputs, but where they hand
    both on as they are, all they do is turn autograd and autocast off and mark what changes."""

    def __init__(self, layered: Compiled, graph: Any) -> None:
        self._layered, self._graph, self._inner = layered, graph, graph.current_callable
        self._changed: list[int] | None = None
        self._watched = False

    def call(self, *inputs: Any) -> Any:
        if self._changed is None or torch._C._is_any_autocast_enabled():
            return self._layered(*inputs) if self._watched else self._watch(inputs)
        torch._C._increment_version([inputs[place] for place in self._changed])
        enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        try:
            return self._inner(list(inputs))
        finally:
            torch._C._set_grad_enabled(enabled)

    def _watch(self, inputs: Sequence[Any]) -> Any:
        self._watched = True
        if not all(isinstance(each, Tensor) for each in inputs):
            return self._layered(*inputs)
        seen: list[Any] = []

        def inner(given: list[Any]) -> Any:
            seen.extend([list(given), list(self._inner(given))])
            return list(seen[1])

        versions = list(map(version, inputs))
        with patch.object(self._graph, "current_callable", inner):
            outputs = self._layered(*inputs)
        if [list(map(id, each)) for each in seen] == [
            list(map(id, inputs)),
            list(map(id, outputs)),
        ]:
            self._changed = [at for at, each in enumerate(inputs) if version(each) != versions[at]]
        return outputs
