"""Attention with narrow heads, for compiled steps on a CPU.

A head of four numbers fills a quarter of a vector, and a short row of scores ends in a part of
one. So each lane of a vector takes a sample of its own: every load is whole, and no sum crosses
lanes. Inside this module tensors are `(blocks, heads, ..., lanes)`, with a block's samples last.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle.compile.internals import compiler
from treadle.compile.kernels.dropout import keep_mask
from treadle.compile.kernels.fx_helpers import stored, surely

LANES = 16
# Each number of a head is written out, and a wider head is faster as a matmul.
NARROW = 8
# Without dropout torch's own kernel keeps no weights, so only this many for a query are kept here.
MOST_KEYS = 128


def suits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, drop: float) -> bool:
    """Return whether the heads are narrow, and the samples fill a vector."""
    widths = key.shape[3], value.shape[3]
    return (
        (mask is None or not mask.requires_grad)
        and surely(query.shape[1] == key.shape[1])
        and all(isinstance(width, int) and width <= NARROW for width in widths)
        and compiler.usual_size(query.shape[0]) >= LANES
        and (drop > 0 or compiler.usual_size(key.shape[2]) <= MOST_KEYS)
    )


def peaks(scores: Tensor) -> Tensor:
    """Return what to take from each query's scores before the exponential.

    The limits here and in `normaliser` give zeros to a query that may attend to nothing, as torch
    does.
    """
    return scores.detach().amax(3, keepdim=True).clamp_min(torch.finfo(scores.dtype).min)


def normaliser(weights: Tensor, drop: float) -> Tensor:
    """Return the factor that makes up for dropout, and has each query's weights add up to 1."""
    return 1 / (weights.sum(3).clamp_min(0.5) * (1 - drop))


class _Attention(torch.autograd.Function):
    """Keeps one tensor of the scores' size for the gradient, where torch keeps three."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.scale, ctx.drop = arguments
        found = _attend(*arguments)
        ctx.save_for_backward(*tensors, *found)
        return _by_sample(found[-1], tensors[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        query, key, value, mask, *found = ctx.saved_tensors
        given, drop = (query, key, value), ctx.drop
        if torch.is_grad_enabled():  # A second derivative needs to know where these came from.
            found = _attend(query, key, value, mask, ctx.scale, drop, keep=~found[3].signbit())
        query, key, value, weights, shares, output = found
        whole, kept = _read(weights, drop)
        gradient = stored(_by_lane(gradient) * shares)
        mean = stored(_dot(gradient, output) * (1 - drop))[:, :, :, None]
        of_scores = stored(kept * _pairs(gradient, value) - whole * mean)
        of_query = _mix(of_scores, key) * ctx.scale
        of_key = _mix(of_scores.transpose(2, 3), query)
        of_value = _mix(kept.transpose(2, 3), gradient)
        return *map(_by_sample, (of_query, of_key, of_value), given), None, None, None


attend: Callable[..., Tensor] = _Attention.apply


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    drop: float,
    keep: Tensor | None = None,
) -> list[Tensor]:
    """Return the operands by lane, the weights, the factor that normalises them, and the output."""
    shape = (*query.shape[:3], key.shape[2])
    query, key, value = map(_by_lane, (query * scale, key, value))
    scores = _pairs(query, key)
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)]
        scores = scores + stored(_blocks(mask))
    scores = stored(scores)
    weights = (scores - peaks(scores)).exp()
    if drop:
        keep = keep_mask(shape, 1 - drop, _blocks) if keep is None else keep
        weights = torch.where(keep, weights, -weights)
    weights = stored(weights)
    whole, kept = _read(weights, drop)
    shares = stored(normaliser(whole, drop))[:, :, None]
    return [query, key, value, weights, shares, stored(_mix(kept, value) * shares)]


def _read(weights: Tensor, drop: float) -> tuple[Tensor, Tensor]:
    """Return the weights before and after dropout. A dropped one is stored with a minus sign."""
    return (weights.abs(), weights.relu()) if drop else (weights, weights)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    """Sum products over the numbers of a head."""
    terms = [one * other for one, other in zip(left.unbind(2), right.unbind(2), strict=True)]
    return sum(terms[1:], terms[0])


def _pairs(rows: Tensor, columns: Tensor) -> Tensor:
    return _dot(rows[:, :, :, :, None], columns[:, :, :, None])


def _mix(weights: Tensor, vectors: Tensor) -> Tensor:
    """Weigh vectors with a sum for each number of a head. The sums fuse into one loop."""
    return torch.stack([(weights * part[:, :, None]).sum(3) for part in vectors.unbind(2)], 2)


def _blocks(tensor: Tensor) -> Tensor:
    """Split the samples into blocks of one vector each, if they divide so, and put them last."""
    samples = tensor.shape[0]
    lanes = LANES if surely(samples % LANES == 0) else samples
    return tensor.unflatten(0, (-1, lanes)).movedim(1, -1)


def _by_lane(tensor: Tensor) -> Tensor:
    """Store `(samples, heads, places, width)` as `(blocks, heads, width, places, lanes)`."""
    return stored(_blocks(tensor.mT))


def _by_sample(tensor: Tensor, like: Tensor) -> Tensor:
    """Undo `_by_lane`, into memory laid out as a projection left `like`, which spares a copy."""
    places_first = compiler.usual_size(like.stride(2)) > compiler.usual_size(like.stride(0))
    if places_first:
        return stored(tensor.permute(3, 0, 4, 1, 2)).flatten(1, 2).permute(1, 2, 0, 3)
    return stored(tensor.permute(0, 4, 3, 1, 2)).flatten(0, 1).transpose(1, 2)
