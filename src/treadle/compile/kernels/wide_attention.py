"""Attention with heads of everyday sizes, as batched matmuls around fused loops, on a CPU.

With dropout torch takes such parts too, but normalises every weight and keeps three tensors of the
scores' size. Here only the output is normalised, so that the gradient's sum over the keys becomes
one over a head's numbers. Without dropout, torch's flash kernel multiplies with the BLAS, and the
parts do better where that is slow. The query heads that share a key head are rows of one matrix.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle.compile.internals.compiler import usual_size
from treadle.compile.kernels import matmul
from treadle.compile.kernels.dropout import keep_mask
from treadle.compile.kernels.fx_helpers import stored
from treadle.compile.kernels.narrow_attention import normaliser, peaks

# The flash kernel keeps no weights for the gradient, so only this many for a query are kept here.
MOST_KEYS = 512


def suits(query: Tensor, key: Tensor, drop: float) -> bool:
    """Return whether this beats torch. Only products of fixed sizes get a kernel that does."""
    fixed = all(isinstance(size, int) for size in (*query.shape[2:], key.shape[2]))
    short = fixed and key.shape[2] <= MOST_KEYS
    return drop > 0 or (short and query.dtype == torch.float32 and matmul.blas_is_slow())


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.scale, ctx.drop = arguments
        *_, shares, mixed = found = _attend(*arguments)
        ctx.save_for_backward(*tensors, *found)
        return mixed * shares

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        query, key, value, bias, *found = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative needs to know where these came from.
            found = _attend(query, key, value, bias, ctx.scale, ctx.drop, keep=found[1] != 0)
        whole, kept, shares, mixed = found
        gradient = stored(gradient * shares)
        mean = (gradient * mixed).sum(3, keepdim=True) * (shares * (1 - ctx.drop))
        of_scores = stored(kept * _times(gradient, value.mT) - whole * stored(mean))
        of_query = _times(of_scores, key * ctx.scale)
        of_key = _summed(of_scores, query * ctx.scale, key)
        of_value = _summed(kept, gradient, key)
        of_bias = of_scores.sum_to_size(bias.shape) if ctx.needs_input_grad[3] else None
        gradients = map(_stored_like, (of_query, of_key, of_value), (query, key, value))
        return *gradients, of_bias, None, None


attend: Callable[..., Tensor] = _Attention.apply


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    drop: float,
    keep: Tensor | None = None,
) -> list[Tensor]:
    """Return the weights before and after dropout, their normaliser, and the output without it."""
    scores = _times(stored(query), key.mT * scale)
    scores = scores if bias is None else scores + stored(bias)
    kept = whole = stored((scores - stored(peaks(scores))).exp())
    shares = stored(normaliser(whole, drop))[..., None]
    if drop:
        keep = keep_mask(whole.shape, 1 - drop) if keep is None else keep
        kept = stored(torch.where(keep, whole, 0))
    return [whole, kept, shares, _times(kept, value)]


def _times(by_query: Tensor, by_key: Tensor) -> Tensor:
    """Multiply each query head's matrix by that of its key head."""
    product = _grouped(by_query, by_key) @ stored(by_key).flatten(0, 1)
    return product.view(*by_query.shape[:3], by_key.shape[3])


def _summed(weights: Tensor, vectors: Tensor, key: Tensor) -> Tensor:
    """Return `weights.mT @ vectors` for each key head. Only the vectors are transposed."""
    turned = stored(vectors.unflatten(1, (key.shape[1], -1)).movedim(4, 2))
    product = turned.flatten(3).flatten(0, 1) @ _grouped(weights, key)
    return product.unflatten(0, key.shape[:2]).mT


def _stored_like(gradient: Tensor, like: Tensor) -> Tensor:
    """Undo the split into heads once. Each loop that read it would do so a number at a time."""
    order = [*sorted(range(3), key=lambda dim: -usual_size(like.stride(dim))), 3]
    return stored(gradient.permute(order)).movedim([0, 1, 2, 3], order)


def _grouped(by_query: Tensor, by_key: Tensor) -> Tensor:
    return by_query.view(by_key.shape[0] * by_key.shape[1], -1, by_query.shape[3])
