"""Trace an `nn.CrossEntropyLoss` that `forward` builds, as Hugging Face's models do, like any call.

Dynamo writes that one straight into its graph, unseen by the function mode that counts targets.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import Tensor

from treadle.compile.internals import compile_time


def traced_in_full() -> AbstractContextManager[Any]:
    """Return a context for one compile. On an untested torch, verification finds the difference."""
    from torch._dynamo.variables import UserDefinedClassVariable, UserFunctionVariable

    def construct(_: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        return UserFunctionVariable(cast(Any, _loss)).call_function(tx, args, kwargs)

    if not compile_time.may_patch():
        return nullcontext()
    return patch.object(UserDefinedClassVariable, "_call_cross_entropy_loss", construct)


def _loss(*options: Any, **named: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """The class takes its options in the same order as the function."""
    return lambda input, target: torch.nn.functional.cross_entropy(input, target, *options, **named)
