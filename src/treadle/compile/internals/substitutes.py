"""Have Dynamo trace one function in place of another. Eager code still calls the usual one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from treadle.compile.internals.compile_time import patched


@contextmanager
def traced_instead(ours: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Replace functions that Dynamo refuses, and methods that are given a `PackedSequence`."""
    from torch._dynamo.variables import SkipFunctionVariable, UserFunctionVariable

    def function(usual: Any, called: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        found = next((new for old, new in ours.items() if old is called.value), None)
        if found is None:
            return usual(called, tx, args, kwargs)
        return UserFunctionVariable(found).call_function(tx, args, kwargs)  # type: ignore[arg-type]

    def method(usual: Any, called: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        given = [*args, *kwargs.values()] if called.fn in ours else []
        if not any(each.python_type() is PackedSequence for each in given):
            return usual(called, tx, args, kwargs)
        new = UserFunctionVariable(ours[called.fn])  # type: ignore[arg-type]
        return new.call_function(tx, [*called.self_args(), *args], kwargs)

    with ExitStack() as stack:
        for kind, call in (SkipFunctionVariable, function), (UserFunctionVariable, method):
            stack.enter_context(patched(kind, "call_function", partial(partial, call)))
        yield


def require(condition: Any) -> None:
    """Let a trace assume something of sizes. A compiled graph raises if it is not so."""
    torch._check(condition)


def weights_of(layer: nn.RNNBase) -> list[Tensor | None]:
    """Return a recurrent layer's weights, in the order in which torch's operators take them."""
    layer._update_flat_weights()
    return layer._flat_weights
