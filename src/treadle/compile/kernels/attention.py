"""Decompose `scaled_dot_product_attention`, which most transformers call, on a CPU.

Narrow heads go to `narrow_attention`, and others to `wide_attention`. What suits neither is left to
torch, as are other dtypes than float32 and float64, and attention in an ensemble.
"""

from typing import Any

import torch
from torch import Tensor

from treadle.compile.internals import compiler
from treadle.compile.kernels import narrow_attention, wide_attention
from treadle.compile.kernels.fx_helpers import surely

OPERATION = torch.ops.aten.scaled_dot_product_attention.default


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Return what torch's function does, or `NotImplemented` to leave it to torch."""
    mask, drop = attn_mask, dropout_p
    if not (_are_usual(query, key, value, enable_gqa) and 0 <= drop < 1):
        return NotImplemented
    if mask is not None and (is_causal or not _fits(mask, query, key)):
        return NotImplemented
    narrow = narrow_attention.suits(query, key, value, mask, drop)
    if not (narrow or wide_attention.suits(query, key, drop)):
        return NotImplemented
    if is_causal:
        mask = query.new_ones((query.shape[2], key.shape[2]), dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    scale = query.shape[3] ** -0.5 if scale is None else scale
    return (narrow_attention if narrow else wide_attention).attend(
        query, key, value, mask, scale, drop
    )


def _are_usual(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    tensors = query, key, value
    if any(each.is_nested or each.ndim != 4 or each.dtype != query.dtype for each in tensors):
        return False
    return (
        query.dtype in (torch.float32, torch.float64)
        and query.is_cpu
        and all(compiler.usual_size(each.numel()) for each in tensors)
        and all(surely(key.shape[dim] == value.shape[dim]) for dim in (0, 1))
        and surely(query.shape[0] == key.shape[0])
        and surely(
            query.shape[1] % key.shape[1] == 0 if grouped else query.shape[1] == key.shape[1]
        )
    )


def _fits(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    """Return whether torch takes this mask. A larger one would broadcast the scores."""
    pairs = zip(mask.shape[::-1], (key.shape[2], *query.shape[2::-1]), strict=False)
    within = all(compiler.usual_size(size) <= compiler.usual_size(most) for size, most in pairs)
    return mask.dtype in (torch.bool, query.dtype) and 2 <= mask.ndim <= 4 and within
