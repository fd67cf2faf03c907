"""Trace other code in the place of an operation that torch builds from simpler ones.

Such an operation is taken apart before its gradient is, and so no decomposition ever meets it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treadle.internals.compiler import usual_size


@contextmanager
def replaced(operation: Any, ours: Callable[..., Any]) -> Iterator[None]:
    """Have the compiler trace `ours`, unless that answers `NotImplemented`."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    before = dict(operation.py_kernels)
    usual = before.get(key, partial(operation._op_dk, key))
    operation.py_kernels[key] = partial(_either, ours, usual)
    operation._dispatch_cache.clear()
    try:
        yield
    finally:
        operation.py_kernels.clear()
        operation.py_kernels.update(before)
        operation._dispatch_cache.clear()


def _either(ours: Any, usual: Any, *arguments: Any, **options: Any) -> Tensor:
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    mapped = torch._C._are_functorch_transforms_active()
    result = NotImplemented if mapped else ours(*arguments, **options)
    if result is NotImplemented:
        return usual(*arguments, **options)
    # The views that follow were traced for the usual layout. That alone moves no data.
    with disable_proxy_modes_tracing(), torch.no_grad():
        strides = [usual_size(stride) for stride in usual(*arguments, **options).stride()]
    order = sorted(range(result.ndim), key=lambda dim: -strides[dim])
    return result.permute(order).contiguous().movedim(list(range(result.ndim)), order)
