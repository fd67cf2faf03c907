"""The large batch's gradient for a loss that does not split (Gao et al., 2021, "Scaling Deep
Contrastive Learning Batch Size under Memory Limited Setup").

The loss is called once, on the joined outputs of all batches and ranks. Each batch then goes
through the model as usual, and its backward pass starts from its share of that loss's gradient.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.data.rows import NotByRows, differentiable, join, size_in_bytes
from treadle.errors import ModelError
from treadle.internals.interception import autograd_clock, reaches_before
from treadle.nested import leaves, map_leaves
from treadle.process_group import Group
from treadle.protocols import Output
from treadle.weighting.weighted import LossTask, Outputs

JOINED_BYTES = 2**30


class BatchOutputs(NamedTuple):
    """The outputs of one batch, without a graph. A stand-in has no samples."""

    outputs: Outputs | None
    samples: int | None


def gather(own: list[BatchOutputs], group: Group, device: torch.device) -> list[BatchOutputs]:
    """Return all ranks' pieces, in the order of the large batch."""
    return in_order(group.all_gather(own), device)


def in_order(ranks: list[list[BatchOutputs]], device: torch.device) -> list[BatchOutputs]:
    """Interleave the ranks' pieces, since each rank has a share of every batch."""
    pieces = [piece for together in zip(*ranks, strict=True) for piece in together]
    return map_leaves(lambda tensor: tensor.to(device), pieces)


def joined(pieces: Sequence[BatchOutputs]) -> Outputs:
    """Return the outputs that the pieces would have as one batch."""
    real = [piece for piece in pieces if piece.samples != 0]
    if any(piece.outputs is None for piece in real):
        raise NotByRows(f"they take more than {JOINED_BYTES / 2**30:g} GiB")
    if any(piece.samples is None for piece in real):
        raise NotByRows("the samples in a batch cannot be counted")
    outputs: list[Any] = [piece.outputs for piece in real]
    prediction, target = join(outputs, [piece.samples or 0 for piece in real])
    # Among batches of one sample, a learnt temperature of shape (1,) looks like a row.
    columns = iter(zip(*(leaves(each[0]) for each in outputs), strict=False))

    def shared(whole: Tensor) -> Tensor:
        first, *others = next(columns)
        return first if first.numel() == 1 and all(map(first.equal, others)) else whole

    several = 1 < len(leaves(prediction)) == len(leaves(outputs[0][0]))
    return map_leaves(shared, prediction) if several else prediction, target


def fits(outputs: Outputs, batches: int) -> bool:
    """Return whether so many batches' outputs, of this size, may be joined."""
    return size_in_bytes(outputs) * batches <= JOINED_BYTES


class GradientCache:
    """The loss of a window, and its gradient for each of this rank's batches.

    Raises:
        NotByRows: If the loss cannot be called on the joined outputs.
    """

    def __init__(
        self, task: LossTask, pieces: list[BatchOutputs], group: Group, parameters: list[Tensor],
        summed: bool,
    ) -> None:  # fmt: skip
        self._task, self._summed, self._parameters = task, summed, parameters
        pieces = [_with_leaves(piece) for piece in pieces]
        self._total = sum(piece.samples or 0 for piece in pieces)
        own = pieces[group.rank :: group.world_size]
        start, outputs = autograd_clock(), joined(pieces)
        try:
            loss = task.score(outputs).loss
        except Exception as error:  # A fault of its own comes again when the batches are weighted.
            raise NotByRows(f"the loss fails on them with {error!r:.200}") from error
        if reaches_before(loss, start):
            raise NotByRows("the loss also reads activations that the model does not return")
        self._loss = loss.detach().reshape(())
        inputs = [t for piece in own for t in leaves(piece.outputs) if t.requires_grad]
        found: Sequence[Tensor | None] = [None] * (len(inputs) + len(parameters))
        if loss.requires_grad:
            found = torch.autograd.grad(loss, inputs + parameters, allow_unused=True)
        self._gradients = dict(zip(inputs + parameters, found, strict=True))
        self._waiting = iter(own)

    def __call__(self, outputs: Outputs) -> Output:
        """Return an output for the next batch which, weighted as any other, adds up to the loss."""
        first, samples = next(self._waiting)
        share = (samples or 0) / self._total
        # Batches are averaged by their shares, unless they are summed.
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
        return Output(loss, samples, "sum" if self._summed else "mean", prediction, target)


def _with_leaves(piece: BatchOutputs) -> BatchOutputs:
    if piece.outputs is None:
        return piece
    prediction, target = piece.outputs
    return BatchOutputs((map_leaves(differentiable, prediction), target), piece.samples)


@torch.no_grad()
def _check_same(second: Tensor, first: Tensor) -> None:
    if second.shape != first.shape or (second - first).norm() > 0.01 * first.norm():
        raise ModelError(
            "The loss is called once on the joined outputs of several batches, for which the model "
            "runs twice on each, but it gave other outputs the second time. Keep its state in its "
            "attributes, let no other thread draw random numbers, or weight each batch by itself: "
            "td.Supervised(loss, weight=...)."
        )


class _WithGradients(torch.autograd.Function):
    """A value whose gradients for some tensors are given."""

    @staticmethod
    def forward(context: Any, value: Tensor, gradients: Any, *tensors: Tensor) -> Tensor:
        context.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(context: Any, *factors: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * factors[0] for gradient in context.gradients)
