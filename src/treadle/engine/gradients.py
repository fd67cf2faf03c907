"""The backward pass, the gradient norm, and the interface that reduces gradients over ranks."""

import math
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from treadle.engine.forward import Forward
from treadle.engine.rollback import Buffers, Saved
from treadle.internals import eager_calls, norms
from treadle.internals.for_each import ForEach, Row
from treadle.internals.ordered_sums import EagerOrder
from treadle.internals.tracing import is_tracing
from treadle.metrics.loss_meter import LossMeter
from treadle.process_group import Group
from treadle.protocols import Output

Gradients = dict[str, Tensor]
# Above this many elements a dot product, which uses all threads, is quicker than a norm.
SMALL_GRADIENT = 2**17
_FLOAT32_MAX = torch.finfo(torch.float32).max


class Backward:
    """The backward pass, as a function from a loss to gradients by name.

    Args:
        exclusive: Whether to leave the `grad` of all other tensors alone.
    """

    def __init__(self, exclusive: bool = False) -> None:
        self._exclusive = exclusive
        self._order = EagerOrder()

    def __call__(self, loss: Tensor, parameters: dict[str, Tensor]) -> Gradients:
        trainable = {name: p for name, p in parameters.items() if p.requires_grad}
        if not (loss.requires_grad and (trainable or not self._exclusive)):
            return {}
        if is_tracing():
            found: Any = torch.autograd.grad(loss, list(trainable.values()), allow_unused=True)
            return {name: g for name, g in zip(trainable, found, strict=True) if g is not None}
        # Only `backward` runs hooks and re-entrant checkpoints, and gives each gradient its
        # parameter's strides, which the fused optimizers rely on.
        self._order.impose(loss)
        if self._exclusive:
            loss.backward(inputs=list(trainable.values()))
        else:
            eager_calls.backward(loss)
        gradients = {}
        for name, parameter in trainable.items():
            if (gradient := parameter.grad) is not None:
                gradients[name], parameter.grad = gradient, None
        return gradients


def global_norm(tensors: Iterable[Tensor]) -> Tensor:
    """Return the 2-norm of all the tensors' elements together."""
    dense = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    if is_tracing():
        return _sum_of_squares([{"tensor": tensor} for tensor in dense], {}).sqrt()
    return torch.linalg.vector_norm(torch.stack(list(norms(dense))))


@ForEach
def _sum_of_squares(row: Row, _: Any) -> Tensor:
    return row["tensor"].abs().square().sum()


def host_norm(tensors: Collection[Tensor]) -> float | None:
    """Return `global_norm` up to rounding, and sooner, for plain float32 CPU tensors."""
    squares, others = 0.0, []
    for each in tensors:
        if type(each) is not Tensor or each.dtype is not torch.float32 or not each.is_cpu:
            return None
        if each.layout is not torch.strided:
            return None
        if each.numel() > SMALL_GRADIENT and each.is_contiguous():
            vector = each.view(-1)
            squares += vector.dot(vector).item()
        else:
            others.append(each)
    for each in norms(others) if others else ():
        squares += each.item() ** 2
    return math.inf if squares > _FLOAT32_MAX else math.sqrt(squares)


class BatchGradients(NamedTuple):
    """The gradients of one batch or of several, with their loss and its weight (its count)."""

    gradients: Gradients
    loss: Tensor
    weight: Tensor
    summed: bool
    logs: dict[str, Any]
    outputs: list[Output]
    captured: Any = None


class Sums(NamedTuple):
    """Accumulated micro-batches. The weighted sum of their gradients is `factor * gradients`."""

    meter: LossMeter
    gradients: Gradients
    factor: float
    outputs: list[Output]


class StepView(Protocol):
    """What gradient accumulation and the all-reduce use of a `Step`."""

    forward: Forward
    accumulate: int
    parameters: dict[str, Tensor]
    buffers: Buffers

    def run(self, stage: Callable[..., Any], *arguments: Any) -> Any: ...
    def forward_backward(self, batch: Any) -> BatchGradients: ...


class GradientSync:
    """The part of a `Strategy` that works inside one step. This one is for a single process.

    Attributes:
        reduces_in_backward: Whether the backward pass mixes the ranks' gradients, so that each
            rank must weight its loss beforehand.
        whole_model: That of the strategy.
    """

    group = Group()
    reduces_in_backward = False
    whole_model = True
    norm = staticmethod(global_norm)

    def counts(self, batch: Any) -> bool:
        """Return whether a batch is real, and not the dummy batch of a rank that has none."""
        return True

    def micro_batch(self, batch: Any, last: bool) -> AbstractContextManager[Any]:
        """Return the context of one micro-batch's forward and backward pass."""
        return nullcontext()

    def call_model(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that uses the model."""
        return function(*arguments)

    def weigh(self, output: Output, weight: float) -> Tensor:
        """Return the loss to differentiate, if `reduces_in_backward`."""
        return output.loss

    def before_last_backward(
        self, step: StepView, loss: Tensor, factor: Callable[[], float], totals: Gradients
    ) -> Tensor:
        """Return the loss of an update's last micro-batch, ready to all-reduce as it goes backward.

        Args:
            factor: Returns what its gradients are to be multiplied by. It may wait for the device.
            totals: The weighted sum of the earlier ones' gradients.
        """
        return loss

    def after_last_backward(
        self, step: StepView, gradients: Gradients, factor: float, totals: Gradients
    ) -> None:
        """Remove from the last micro-batch's `gradients`, and from `totals`, all that is sent."""

    def reduce(self, step: StepView, sums: Sums, saved: Saved, doubt: bool) -> Sums | None:
        """Return the large batch's loss and gradients, unless any rank doubts the weighting."""
        if doubt:
            return None
        meter = sums.meter
        divisor = (meter.weight if meter.weight and not meter.summed else 1.0) / sums.factor
        for gradient in sums.gradients.values() if divisor != 1 else ():
            gradient.div_(divisor)
        return sums._replace(factor=1.0)
