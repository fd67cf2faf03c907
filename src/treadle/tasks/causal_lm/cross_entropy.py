"""Cross-entropy over a vocabulary, from logits or straight from the hidden states."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.compile.eager_products import linear
from treadle.errors import DataError
from treadle.tasks.causal_lm.batches import IGNORED

# The most logits that exist at once.
CHUNK_VALUES = {"cpu": 2**24, "accelerator": 2**28}


class Scores(NamedTuple):
    """The summed loss, and each position's negative log-likelihood and most likely token."""

    total: Tensor
    nll: Tensor
    predicted: Tensor


def from_logits(logits: Tensor, targets: Tensor, smoothing: float) -> Scores:
    """Score logits of shape `(*targets.shape, vocabulary)`."""
    log_p = logits.to(_at_least_float32(logits.dtype)).log_softmax(-1)
    nll = F.nll_loss(log_p.flatten(0, -2), targets.flatten(), reduction="none").view_as(targets)
    total, counted = nll.sum(), targets != IGNORED
    if smoothing:
        total = (1 - smoothing) * total - smoothing * log_p.mean(-1).where(counted, 0).sum()
    return Scores(total, nll, logits.argmax(-1).where(counted, IGNORED))


def from_hidden(hidden: Tensor, head: nn.Linear, targets: Tensor, smoothing: float) -> Scores:
    """Return `from_logits(head(hidden), ...)`, with logits only for the targets that count."""
    device = hidden.device.type
    autocast = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocast else head.weight.dtype
    operands = hidden.flatten(0, -2), head.weight, head.bias
    wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in operands]
    total, nll, predicted, *_ = _chunked(*operands, targets.flatten(), smoothing, dtype, wanted)
    return Scores(total, nll.detach().view_as(targets), predicted.view_as(targets))


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _results(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float,
    dtype: torch.dtype, wanted: list[bool],
) -> list[Tensor]:  # fmt: skip
    """Return the loss, `nll`, `predicted` and the three gradients, before anything is added."""
    wide, shapes = _at_least_float32(dtype), (hidden.shape, weight.shape, weight.shape[:1])
    return [
        hidden.new_zeros((), dtype=wide),
        hidden.new_zeros(targets.shape, dtype=wide),
        torch.full_like(targets, IGNORED),
        *(hidden.new_zeros(s if w else 0, dtype=wide) for s, w in zip(shapes, wanted, strict=True)),
    ]


@torch.library.custom_op("treadle::linear_cross_entropy", mutates_args=())
def _chunked(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float,
    dtype: torch.dtype, wanted: list[bool],
) -> list[Tensor]:  # fmt: skip
    """Work out the gradients with the loss, so that no chunk is kept or computed twice.

    As one operation it keeps a graph's shapes apart from the number of targets that count.
    """
    results = _results(hidden, weight, bias, targets, smoothing, dtype, wanted)
    total, nll, predicted, of_hidden, of_weight, of_bias = results
    vocabulary, counted = len(weight), (targets != IGNORED).nonzero()[:, 0]  # Waits for the device.
    if len(unknown := targets[counted][(targets[counted] < 0) | (targets[counted] >= vocabulary)]):
        raise DataError(
            f"A label is {unknown[0].item()}, but the model has {vocabulary} tokens. Use {IGNORED} "
            "for labels that do not count, or resize the embeddings after adding tokens."
        )
    most = max(CHUNK_VALUES["cpu" if hidden.is_cpu else "accelerator"] // vocabulary, 1)
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    with torch.autocast(hidden.device.type, enabled=False):
        for rows in counted.tensor_split(-(-len(counted) // most)) if len(counted) else ():
            states, own = hidden[rows].to(dtype), targets[rows, None]
            logits = linear(states, weight, bias).to(total.dtype)
            top, predicted[rows] = logits.max(1)
            logits -= top[:, None]
            chosen, mean = logits.gather(1, own)[:, 0], logits.mean(1) if smoothing else 0.0
            sums = logits.exp_().sum(1)
            nll[rows] = sums.log() - chosen
            total += (sums.log() - (1 - smoothing) * chosen - smoothing * mean).sum()
            if any(wanted):
                slopes = logits.div_(sums[:, None])
                slopes = slopes.sub_(smoothing / vocabulary) if smoothing else slopes
                slopes.scatter_add_(1, own, slopes.new_full(own.shape, smoothing - 1))
                if wanted[2]:
                    of_bias += slopes.sum(0)
                slopes = slopes.to(dtype)
                if wanted[0]:
                    of_hidden[rows] = linear(slopes, weight.T).to(total.dtype)
                if wanted[1] and dtype == total.dtype:
                    of_weight.addmm_(slopes.T, states)
                elif wanted[1]:
                    of_weight += slopes.T @ states
            logits = slopes = nll  # Free the chunk before the next one is made.
    return results


def _keep_gradients(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[3:])
    ctx.types = [t.dtype if w else None for t, w in zip(inputs[:3], inputs[-1], strict=True)]


def _scale_gradients(ctx: Any, incoming: list[Tensor]) -> tuple[Tensor | None, ...]:
    pairs = zip(ctx.saved_tensors, ctx.types, strict=True)
    found = [None if dtype is None else (saved * incoming[0]).to(dtype) for saved, dtype in pairs]
    return *found, None, None, None, None


_chunked.register_fake(_results)
_chunked.register_autograd(_scale_gradients, setup_context=_keep_gradients)
