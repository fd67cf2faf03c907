"""Send the large matrix products of eager updates to oneDNN, where torch's BLAS is much slower."""

from typing import Any

import torch
from torch import Tensor, nn

from treadle.compile.internals.compiler import onednn_linear
from treadle.compile.kernels.matmul import blas_is_slow
from treadle.internals import is_compiled
from treadle.internals.interception import _Mode

aten = torch.ops.aten
LEAST_WEIGHTS = 2**16  # In some matrix of the model.
LEAST_SIDE = 16
LEAST_MULTIPLICATIONS = 2**22  # In one product. oneDNN takes 10 µs to start.
# A product with this many columns repays a transposed copy of its left side, as the gradient of a
# weight needs.
COLUMNS_FOR_A_COPY = 512
# Intercepting an operation costs two thirds of what oneDNN saves on this many multiplications.
MULTIPLICATIONS_PER_OPERATION = 5 * 2**19


def may_pay(model: nn.Module) -> bool:
    """Return whether the processor and the model make it worth a try."""
    matrices = (p for p in model.parameters() if not nn.parameter.is_lazy(p) and _is_matrix(p.data))
    large = blas_is_slow() and any(each.numel() >= LEAST_WEIGHTS for each in matrices)
    # A module that the user has compiled would run eagerly here.
    return large and not any(map(is_compiled, model.modules()))


class FastProducts(_Mode):
    """Runs a block with its large products on oneDNN, and counts whether that repays the cost."""

    operations = multiplications = 0

    @property
    def paid(self) -> bool:
        """Whether the block gained. It goes by sizes, never by a timing."""
        return self.multiplications > MULTIPLICATIONS_PER_OPERATION * self.operations

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += 1
        if (func is aten.mm.default or func is aten.addmm.default) and not kwargs:
            *bias, left, right = args
            if _suits(left, right) and all(b.shape == right.shape[1:] for b in bias):
                self.multiplications += left.numel() * right.shape[1]
                return linear(left, right.T, bias[0].contiguous() if bias else None)
        return func(*args, **kwargs or {})


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear` of two matrices, from the faster library. It is not differentiable."""
    if blas_is_slow() and _suits(rows, weight.T):
        return onednn_linear()(rows.contiguous(), weight, bias, "none", [], "")
    return nn.functional.linear(rows, weight, bias)


def _is_matrix(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and tensor.is_cpu and tensor.dtype == torch.float32 and tensor.ndim == 2


def _suits(left: Tensor, right: Tensor) -> bool:
    """oneDNN reads the left side by rows, and the right side by rows or by columns."""
    if not (_is_matrix(left) and _is_matrix(right)) or left.shape[1] != right.shape[0]:
        return False
    (rows, inner), columns = left.shape, right.shape[1]
    if min(rows, inner, columns) < LEAST_SIDE or rows * inner * columns < LEAST_MULTIPLICATIONS:
        return False
    by_rows = left.is_contiguous() or columns >= COLUMNS_FOR_A_COPY
    return by_rows and (right.is_contiguous() or right.T.is_contiguous())
