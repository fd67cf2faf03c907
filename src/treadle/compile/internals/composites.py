"""Override a CompositeImplicitAutograd operator during a compile.

torch expands such an operator before autograd sees it, so no decomposition ever meets it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treadle.compile.internals.compile_time import in_this_thread
from treadle.compile.internals.compiler import usual_size

_COMPOSITE, _AUTOGRAD = (
    torch._C.DispatchKey.CompositeImplicitAutograd,
    torch._C.DispatchKey.Autograd,
)


def replaced(operation: Any, ours: Callable[..., Any]) -> AbstractContextManager[None]:
    """Have the compiler trace `ours`, unless that returns `NotImplemented`."""
    return overridden(operation, partial(_either, ours, _usual(operation)))


@contextmanager
def overridden(operation: Any, ours: Callable[..., Any]) -> Iterator[None]:
    """Have the compiler trace `ours`, which must lay its results out as torch does."""
    before, kernel = dict(operation.py_kernels), in_this_thread(ours, _usual(operation))
    operation.py_kernels.update(dict.fromkeys({_COMPOSITE} | {_AUTOGRAD} & set(before), kernel))
    operation._dispatch_cache.clear()
    try:
        yield
    finally:
        operation.py_kernels.clear()
        operation.py_kernels.update(before)
        operation._dispatch_cache.clear()


def _usual(operation: Any) -> Any:
    return operation.py_kernels.get(_COMPOSITE, partial(operation._op_dk, _COMPOSITE))


def _either(ours: Any, usual: Any, *arguments: Any, **options: Any) -> Tensor:
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    mapped = torch._C._are_functorch_transforms_active()
    result = NotImplemented if mapped else ours(*arguments, **options)
    if result is NotImplemented:
        return usual(*arguments, **options)
    with disable_proxy_modes_tracing(), torch.no_grad():
        example = usual(*arguments, **options)
    return laid_out_as(example, result)


def laid_out_as(example: Tensor, result: Tensor) -> Tensor:
    """Return a result in the layout that later views were traced for. That alone moves no data."""
    order = sorted(range(result.ndim), key=lambda dim: -usual_size(example.stride(dim)))
    return result.permute(order).contiguous().movedim(list(range(result.ndim)), order)
