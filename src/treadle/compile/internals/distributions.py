"""Keep the argument validation of `torch.distributions`, which `torch.compile` turns off."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import getattr_static
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.distributions.constraints import _Dependent, is_dependent
from torch.distributions.utils import lazy_property

from treadle.compile.internals.compile_time import may_patch, patched


@contextmanager
def keeping_validation() -> Iterator[None]:
    """Undo what a process's first `torch.compile` does to the default of all distributions."""
    before = Distribution._validate_args
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


@contextmanager
def tracing_validation() -> Iterator[None]:
    """Return a context in which a distribution's check is an assertion, and no graph break."""
    from torch._dynamo import variables

    replacements: list[tuple[type, str, Any]] = [
        (variables.SkipFunctionVariable, "call_function", _call),
        (variables.TorchInGraphFunctionVariable, "call_function", _call),
        (variables.UserDefinedClassVariable, "var_getattr", _class_attribute),
        (variables.UserDefinedClassVariable, "tp_getattro_impl", _class_attribute),  # torch 2.14.
    ]
    with ExitStack() as patches:
        for kind, name, ours in replacements:
            if may_patch() and hasattr(kind, name):
                patches.enter_context(patched(kind, name, partial(partial, ours)))
        yield


def _call(usual: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    from torch._dynamo.variables import UserFunctionVariable

    if _is_validating(tx):
        for theirs, ours in (torch._is_all_true, _asserted), (is_dependent, _is_dependent):
            if function.value is theirs:
                return UserFunctionVariable(cast(Any, ours)).call_function(tx, args, kwargs)
    return usual(function, tx, args, kwargs)


def _class_attribute(usual: Callable[..., Any], kind: Any, tx: Any, name: str) -> Any:
    """Dynamo cannot guard a lazy property that is read from its class."""
    from torch._dynamo.variables import UserDefinedObjectVariable

    found = _is_validating(tx) and getattr_static(kind.value, name, None)
    is_lazy = isinstance(found, lazy_property)
    return UserDefinedObjectVariable(found) if is_lazy else usual(kind, tx, name)


def _is_validating(tx: Any) -> bool:
    return bool(tx.f_globals.get("__name__") == Distribution.__module__)


def _is_dependent(constraint: Any) -> bool:
    return isinstance(constraint, _Dependent)


def _asserted(valid: Tensor) -> Tensor | bool:
    if not valid.is_cpu:  # An accelerator is unusable after an assertion has failed on it.
        return valid.all()
    torch._assert_async(valid.all(), "A distribution was given an invalid value.")
    return True
