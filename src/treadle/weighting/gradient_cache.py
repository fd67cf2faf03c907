"""Gradient caching: the large batch's gradient for a loss that couples samples.

The loss is called once, on the concatenated outputs of all micro-batches and ranks. Each
micro-batch then goes through the model again, and its backward pass starts from its rows of that
loss's gradient. See Gao et al. (2021), "Scaling Deep Contrastive Learning Batch Size under Memory
Limited Setup".
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.data.batch_ops import BatchAxisError, differentiable, join, size_in_bytes
from treadle.errors import ModelError
from treadle.internals.interception import autograd_clock, reaches_before
from treadle.metrics.loss_meter import TERM
from treadle.nested import leaves, map_leaves
from treadle.process_group import Group
from treadle.protocols import Output
from treadle.weighting.weighted import LossTask, Outputs

JOINED_BYTES = 2**30


class BatchOutputs(NamedTuple):
    """One micro-batch's detached outputs (`None` if too large). A padding batch has 0 samples."""

    outputs: Outputs | None
    samples: int | None


def gather(own: list[BatchOutputs], group: Group, device: torch.device) -> list[BatchOutputs]:
    """All-gather the ranks' outputs, in the order of the large batch."""
    return in_order(group.all_gather(own), device)


def in_order(ranks: list[list[BatchOutputs]], device: torch.device) -> list[BatchOutputs]:
    """Interleave the ranks' outputs, since each rank has a shard of every micro-batch."""
    pieces = [piece for together in zip(*ranks, strict=True) for piece in together]
    return map_leaves(lambda tensor: tensor.to(device), pieces)


def joined(pieces: Sequence[BatchOutputs]) -> Outputs:
    """Concatenate the micro-batches' outputs into those of one batch."""
    real = [piece for piece in pieces if piece.samples != 0]
    if any(piece.outputs is None for piece in real):
        raise BatchAxisError(f"they take more than {JOINED_BYTES / 2**30:g} GiB")
    if any(piece.samples is None for piece in real):
        raise BatchAxisError("the samples in a batch cannot be counted")
    outputs: list[Any] = [piece.outputs for piece in real]
    prediction, target = join(outputs, [piece.samples or 0 for piece in real])
    # Among batches of one sample, a learned temperature of shape (1,) looks like a row.
    columns = iter(zip(*(leaves(each[0]) for each in outputs), strict=False))

    def shared(whole: Tensor) -> Tensor:
        first, *others = next(columns)
        return first if first.numel() == 1 and all(map(first.equal, others)) else whole

    several = 1 < len(leaves(prediction)) == len(leaves(outputs[0][0]))
    return map_leaves(shared, prediction) if several else prediction, target


def fits(outputs: Outputs, batches: int) -> bool:
    """Return whether `batches` outputs of this size are within the limit for concatenation."""
    return size_in_bytes(outputs) * batches <= JOINED_BYTES


class GradientCache:
    """The loss of one update, and its gradient for each of this rank's micro-batches.

    Raises:
        BatchAxisError: If the loss cannot be called on the concatenated outputs.
    """

    def __init__(
        self, task: LossTask, pieces: list[BatchOutputs], group: Group, parameters: list[Tensor],
        summed: bool,
    ) -> None:  # fmt: skip
        self._task, self._summed, self._parameters = task, summed, parameters
        pieces = [_requiring_grad(piece) for piece in pieces]
        self._total = sum(piece.samples or 0 for piece in pieces)
        own = pieces[group.rank :: group.world_size]
        start, outputs = autograd_clock(), joined(pieces)
        try:
            whole = task.score(outputs)
        except Exception as error:  # A bug in the loss is raised again by the fallback.
            raise BatchAxisError(f"the loss fails on them with {error!r:.200}") from error
        loss, self._logs = whole.loss, whole.logs
        if reaches_before(loss, start):
            raise BatchAxisError("the loss also reads activations that the model does not return")
        self._loss = loss.detach().reshape(())
        inputs = [t for piece in own for t in leaves(piece.outputs) if t.requires_grad]
        found: Sequence[Tensor | None] = [None] * (len(inputs) + len(parameters))
        if loss.requires_grad:
            found = torch.autograd.grad(loss, inputs + parameters, allow_unused=True)
        self._gradients = dict(zip(inputs + parameters, found, strict=True))
        self._waiting = iter(own)

    def __call__(self, outputs: Outputs) -> Output:
        """Return the next micro-batch's output. Its backward pass uses the cached gradients."""
        first, samples = next(self._waiting)
        share = (samples or 0) / self._total
        # Accumulation multiplies a mean by the micro-batch's share, and a sum by 1.
        common, own = (share, 1.0) if self._summed else (1.0, 1 / share if share else 0.0)
        pairs = [(p, g * common) for p in self._parameters if (g := self._gradients[p]) is not None]
        for live, old in zip(leaves(outputs[0]), leaves(first and first[0]), strict=False):
            if old.requires_grad and live.requires_grad:
                gradient = self._gradients[old]
                if gradient is not None:
                    _check_same(live, old)
                    pairs.append((live, gradient * own))
        tensors, gradients = zip(*pairs, strict=True) if pairs else ((), ())
        loss = _WithGradients.apply(self._loss * common, gradients, *tensors)
        prediction, target = self._task.compared(outputs)
        logs = {
            name: value.detach() * (common if name.startswith(TERM) else 1.0)
            for name, value in self._logs.items()
            if isinstance(value, Tensor) and not value.ndim
        }
        return Output(loss, samples, "sum" if self._summed else "mean", prediction, target, logs)


def _requiring_grad(piece: BatchOutputs) -> BatchOutputs:
    if piece.outputs is None:
        return piece
    prediction, target = piece.outputs
    return BatchOutputs((map_leaves(differentiable, prediction), target), piece.samples)


@torch.no_grad()
def _check_same(second: Tensor, first: Tensor) -> None:
    if second.shape != first.shape or (second - first).norm() > 0.01 * first.norm():
        raise ModelError(
            "This loss needs gradient caching, which runs the model twice on each batch, but the "
            "model returned different outputs the second time. Keep its state in its attributes, "
            "let no other thread draw random numbers, or weight each batch separately: "
            "td.Supervised(loss, weight=...)."
        )


class _WithGradients(torch.autograd.Function):
    """Returns `value`, with precomputed gradients with respect to `tensors`."""

    @staticmethod
    def forward(context: Any, value: Tensor, gradients: Any, *tensors: Tensor) -> Tensor:
        context.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(context: Any, *factors: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * factors[0] for gradient in context.gradients)
