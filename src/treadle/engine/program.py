"""One stage of the step, compiled."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from treadle.engine.backend import MOST_MISSES, Backend, CannotCompile, KeepsChanging
from treadle.internals import compiler
from treadle.internals.tracing import is_tracing
from treadle.nested import leaves, map_leaves

_UNCOMPILED = object()


def _trace(stage: Callable[..., Any], *arguments: Any) -> Any:
    return stage(*arguments) if is_tracing() else _UNCOMPILED


class Program:
    """Compiles a stage as one graph, or not at all.

    Dynamo traces the stage, and on each call checks that all it assumed still holds. For a small
    model those checks take half as long as the update, so `repeat` calls the graph without them.
    With `pure`, the caller vouches that the stage puts back any Python state that it changes.
    Without `may_collect`, a stage that changes a list or a dict is refused before it runs.

    Attributes:
        pure: Whether the latest call did nothing but run its graph.
    """

    def __init__(
        self,
        device: torch.device,
        trace_gradients: bool,
        pure: bool = False,
        may_collect: bool = True,
    ) -> None:
        self._trace_gradients = trace_gradients
        self._function = compiler.own_code(_trace)
        self._backend = Backend(device.type == "cpu", trace_gradients, pure)
        self._backend.may_collect = may_collect
        self._compiled = torch.compile(self._function, backend=self._backend, fullgraph=True)
        self.repeat: Callable[[list[Tensor]], Any] | None = None
        self.pure = False

    def __call__(self, stage: Callable[..., Any], *arguments: Any, repeatable: bool = False) -> Any:
        """Run `stage`. If `repeatable`, also set `repeat`, where that is sure to be the same.

        `repeat` takes the tensors of new arguments of the same shapes. It holds only until code
        that could change the model's Python state next runs.
        """
        backend = self._backend
        backend.started, backend.arguments = False, arguments
        self.repeat = None
        misses = backend.misses
        try:
            result = compiler.without_compiling(self._function, stage, *arguments)
            if result is _UNCOMPILED:
                with compiler.dynamo_settings(self._trace_gradients):
                    result = self._compiled(stage, *arguments)
        except Exception as error:
            if backend.started:
                raise
            if backend.misses > MOST_MISSES:
                raise KeepsChanging(
                    "the model depends on Python state that changes at every step, such as a list "
                    "that a hook adds to"
                ) from error
            raise CannotCompile(_first_line(error)) from error
        finally:
            backend.arguments = ()
        if result is _UNCOMPILED:  # The user has turned torch's compiler off.
            result = stage(*arguments)
        if backend.misses == misses:
            backend.misses = 0
        latest, backend.latest = backend.latest, None
        self.pure = latest is not None
        if repeatable and latest is not None:
            self.repeat = _repeater(*latest, leaves(arguments), result)
        return result


def _repeater(
    compiled: Callable[..., Any], inputs: Any, outputs: Any, given: list[Tensor], result: Any
) -> Callable[[list[Tensor]], Any]:
    """Learn from one call where its arguments went, and where its result came from."""
    places = {id(tensor): index for index, tensor in enumerate(given)}
    moves = [(slot, places[id(value)]) for slot, value in enumerate(inputs) if id(value) in places]
    places |= {id(tensor): index for index, tensor in enumerate(outputs, len(given))}
    inputs, rebuild = list(inputs), _rebuilder(result, places)

    def repeat(tensors: list[Tensor]) -> Any:
        for slot, index in moves:
            inputs[slot] = tensors[index]
        return rebuild([*tensors, *compiled(*inputs)])

    return repeat


def _rebuilder(result: Any, places: dict[int, int]) -> Callable[[list[Any]], Any]:
    """Give the way from a call's tensors to a result like this one, passing over what is fixed."""
    if id(result) in places:
        return itemgetter(places[id(result)])
    if not leaves(result):
        return lambda fresh: result
    if hasattr(result, "_make"):
        fields = [_rebuilder(field, places) for field in result]
        return lambda fresh: result._make([field(fresh) for field in fields])
    # Holding `result` keeps the ids of its tensors from being reused.
    return lambda fresh: map_leaves(
        lambda old: fresh[places[id(old)]] if id(old) in places else old, result
    )


def _first_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    places = [line for line in lines if line.startswith('File "') and "/torch/" not in line]
    reason = lines[0] if lines else type(error).__name__
    if reason.endswith(":") and len(lines) > 1:
        reason += " " + lines[1]
    return f"{reason[:200]} ({places[-1]})" if places else reason[:200]
