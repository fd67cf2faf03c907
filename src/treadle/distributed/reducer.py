"""torch's `DistributedDataParallel`, which all-reduces gradients in buckets in the backward pass.

It wraps a step's parameters and is called on the loss, after the forward pass. So a task may call
any method of the model and train parameters outside it, and no other pass through the model (an
earlier micro-batch, a trial of the loss, the verification of a compiled graph) communicates: all of
those run as under `no_sync`. A communication hook weights each bucket and sums it over the ranks.

`find_unused_parameters` is on, which also keeps the buckets fixed. DDP would otherwise rebuild them
after its first update, and a resumed run would add up in another order than an unbroken one.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from treadle.distributed.flat_buffer import strided_like
from treadle.distributed.process_group import DistributedGroup
from treadle.engine.gradients import Gradients
from treadle.internals.backward_graph import is_custom, is_sparse
from treadle.internals.interception import nodes_of

# DDP's default. A model that fits in one bucket has nothing to overlap.
BUCKET_BYTES = 25 * 2**20


class _Identity(nn.Module):
    """What DDP wraps: the parameters, with a forward pass that only returns the loss."""

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class Reducer:
    """Sums `factor * gradient + total` over the ranks, for each of `parameters`.

    Every rank sends the same buckets in the same order, during its backward pass or after it.

    Attributes:
        used: The parameters for which this rank had a gradient in the latest all-reduce.
    """

    def __init__(self, parameters: dict[str, Tensor], group: DistributedGroup) -> None:
        self.parameters, self._group = parameters, group
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        # A backward pass from this alone makes DDP send all other gradients as they stand.
        self._anchor = nn.Parameter(next(iter(parameters.values())).new_zeros(()))
        self._ddp: Any = None
        self._accumulators: dict[str, Any] = {}
        self._buffers: dict[int, Tensor] = {}
        self._views: Gradients = {}
        self.used: set[str] = set()
        self._unused: set[str] = set()
        self._factor: Callable[[], float] = float
        self._totals: Gradients = {}
        self._sent = False

    def overlap(self, loss: Tensor, factor: Callable[[], float], totals: Gradients) -> Tensor:
        """Return a loss whose backward pass sends the buckets, if DDP can follow that pass."""
        self._open()
        nodes = nodes_of(loss)
        unused = {name for name, node in self._accumulators.items() if node not in nodes}
        if len(unused) == len(self.parameters) or any(map(is_sparse, nodes)):
            return loss
        # A re-entrant checkpoint runs a backward pass of its own, which the graph does not show.
        if any(unused or "Checkpoint" in node.name() for node in filter(is_custom, nodes)):
            return loss
        if any(get_gradient_edge(self.parameters[name]).node in nodes for name in unused):
            return loss  # Assigning to its `data` has given it a node that DDP has no hook on.
        return self._prepare(loss, unused, factor, totals)

    def finish(self, gradients: Gradients, factor: float, totals: Gradients) -> None:
        """After the backward pass, send the buckets if it has not, and drop what was sent."""
        if not self._sent:
            self._open()
            for name in self.parameters.keys() & gradients.keys():
                self.parameters[name].grad = gradients[name].to_dense()
            unused = self.parameters.keys() - gradients.keys()
            try:
                with torch.enable_grad():
                    self._prepare(self._anchor.clone(), unused, lambda: factor, totals).backward()
            except RuntimeError as error:
                self.raise_if_disconnected(error)
                raise
            for parameter in (self._anchor, *self.parameters.values()):
                parameter.grad = None
        for name in self.parameters:
            gradients.pop(name, None)
        self._sent, self._factor, self._totals = False, float, {}

    def results(self, names: Iterable[str], divisor: float) -> Gradients:
        """Return these parameters' sums, divided. They last until the next all-reduce."""
        for buffer in self._buffers.values() if divisor != 1 else ():
            buffer.div_(divisor)
        return {name: self._views[name] for name in names}

    def raise_if_disconnected(self, error: RuntimeError) -> None:
        """Raise `ParallelError` if a backward pass failed as it waited for the other ranks."""
        if self._sent:
            raise self._group.disconnected(error) from None

    def close(self) -> None:
        """Free the buckets, remove DDP's hooks and release its process group, until next needed."""
        self._ddp, self._sent = None, False
        self._accumulators, self._buffers, self._views = {}, {}, {}

    def _open(self) -> None:
        if self._ddp is not None:
            return
        with torch.enable_grad():
            self._ddp = nn.parallel.DistributedDataParallel(
                _Identity([*self.parameters.values(), self._anchor]),
                process_group=self._group.link,
                init_sync=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
                bucket_cap_mb=BUCKET_BYTES / 2**20,
            )
        self._ddp.register_comm_hook(None, self._all_reduce)
        self._accumulators = {n: get_gradient_edge(p).node for n, p in self.parameters.items()}

    def _prepare(
        self, loss: Tensor, unused: set[str], factor: Callable[[], float], totals: Gradients
    ) -> Tensor:
        # DDP takes any backward pass for a use of a parameter, and then insists on a gradient.
        self._unused = {name for name in unused if self.parameters[name].grad is None}
        for name in self._unused:
            self.parameters[name].grad = torch.zeros_like(self.parameters[name])
        self.used, self._factor, self._totals = set(), factor, totals
        return self._ddp(loss)

    def _all_reduce(self, _: None, bucket):  # type: ignore[no-untyped-def]
        # DDP checks a hook's annotations, and its types are missing from some builds of torch.
        buffer = self._buffers[bucket.index()] = bucket.buffer()
        if not (factor := self._factor()):
            buffer.zero_()  # The gradient of a mean over nothing may be NaN.
        elif factor != 1:
            buffer.mul_(factor)
        for parameter, memory in zip(bucket.parameters(), bucket.gradients(), strict=True):
            if (name := self._names.get(id(parameter))) is None:
                continue
            if name not in self._views:
                self._views[name] = strided_like(memory, parameter)
            if name in self._totals:
                self._views[name].add_(self._totals.pop(name))
            elif name in self._unused or parameter.grad is None:
                continue
            self.used.add(name)
        self._sent = bucket.is_last()
        work = dist.all_reduce(buffer, group=self._group.link, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])
