"""Refuse a trace that would leave out the `backward` of an `autograd.Function`.

Dynamo traces only `forward` if it has noted that no argument requires grad. Its notes are wrong
inside `torch.func`'s transforms, and for a tensor that was written to through a view.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from treadle.compile.internals.compile_time import patched

SKIPS_BACKWARD = "the backward of an autograd.Function would be skipped"


def keeping_backward() -> AbstractContextManager[Any]:
    """Return a context in which such a call is a graph break."""
    from torch._dynamo.variables.misc import AutogradFunctionVariable

    return patched(AutogradFunctionVariable, "call_apply", lambda usual: partial(_apply, usual))


def _apply(usual: Any, function: Any, tx: Any, *arguments: Any) -> Any:
    from torch._dynamo.exc import Unsupported

    given = _tensors(arguments)
    only_forward = torch.is_grad_enabled() and all(each.requires_grad is False for each in given)
    result = usual(function, tx, *arguments)
    values = (each.as_proxy().node.meta["example_value"] for each in given + _tensors(result))
    if only_forward and (
        torch._C._are_functorch_transforms_active() or any(each.requires_grad for each in values)
    ):
        raise Unsupported(SKIPS_BACKWARD)
    return result


def _tensors(variables: Any) -> list[Any]:
    from torch._dynamo.variables import TensorVariable, VariableTracker

    found: list[Any] = []
    VariableTracker.visit(lambda each: found.append(each.realize()), variables)
    return [each for each in found if isinstance(each, TensorVariable)]
