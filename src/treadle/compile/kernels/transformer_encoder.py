"""Decompose the fused operator that `nn.TransformerEncoderLayer` runs in evaluation.

Inductor would call torch's kernel for the whole layer, and so have nothing to improve. Other
dtypes than float32 and float64 are left to that kernel.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.compile.internals.composites import laid_out_as
from treadle.compile.kernels.attention import attention

# How torch says that a mask is of the keys of each sample, not of pairs of positions.
_KEY_PADDING = 1


def encoder_layer(
    source: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Any:
    """Decompose `aten._transformer_encoder_layer_fwd`.

    A position that may attend to nothing gets what it gets in training, where the kernel gives NaN.
    """
    if source.is_nested or source.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    allowed = None if mask is None else mask == 0  # The kernel hides wherever a mask is not zero.
    if allowed is not None and mask_type == _KEY_PADDING:
        allowed = allowed[:, None, None]

    def attend(x: Tensor) -> Tensor:
        packed = F.linear(x, in_weight, in_bias).unflatten(2, (3, heads, width // heads))
        query, key, value = packed.permute(2, 0, 3, 1, 4).unbind()
        mixed = attention(query, key, value, allowed)
        if mixed is NotImplemented:
            mixed = F.scaled_dot_product_attention(query, key, value, allowed)
        return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)

    def feed(x: Tensor) -> Tensor:
        hidden = F.linear(x, up_weight, up_bias)
        return F.linear(F.gelu(hidden) if use_gelu else hidden.relu(), down_weight, down_bias)

    blocks = ((attend, first_scale, first_shift), (feed, second_scale, second_shift))
    x = source
    for block, scale, shift in blocks:
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), scale, shift, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), scale, shift, eps)
    return laid_out_as(source, x)
