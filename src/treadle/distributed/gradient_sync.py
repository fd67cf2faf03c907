"""Average the ranks' gradients, weighted by true counts, into those of the global batch.

Each update ends in one small all-reduce, of the loss, its weight, BatchNorm's running statistics
and the control flags. All ranks then hold the same numbers, so each makes the same finite check and
the same update. The gradients of a model that fits in one of DDP's buckets go in that all-reduce
too, which saves two more. Those of a larger model go through DDP during the backward pass.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from treadle.data import Source
from treadle.distributed import reducer
from treadle.distributed.control_sync import SyncedControl
from treadle.distributed.dtensor import is_sharded
from treadle.distributed.flat_buffer import FlatBuffer
from treadle.distributed.process_group import DistributedGroup
from treadle.distributed.sync_batch_norm import SyncedBatchNorm
from treadle.engine.gradients import Gradients, GradientSync, StepView, Sums
from treadle.engine.rollback import Saved
from treadle.errors import ModelError
from treadle.internals import is_norm_layer
from treadle.internals.interception import nodes_of
from treadle.metrics.loss_meter import LossMeter
from treadle.model.overrides import replaced
from treadle.nested import map_leaves
from treadle.optim.groups import sparse_weights
from treadle.process_group import Group
from treadle.protocols import Output

_NUMBERS = 7  # Those that `reduce` sends in every update.


class Extras(NamedTuple):
    """What has no place in the flat buffer. It takes an all-gather, if any rank has some."""

    logs: dict[str, Any] | None
    outputs: list[Output]
    gradients: Gradients  # Sparse and complex ones, times the weight.
    buffers_changed: bool
    tier: tuple[Any, ...] | None


class AllReduceSync(GradientSync):
    """The all-reduce of one step's gradients, losses and buffers.

    Args:
        pool_outputs: Whether every rank is to have all ranks' outputs, as metrics need.

    Attributes:
        own_tier: Returns news of this rank's compile tier, and `all_tiers` gets every rank's.
    """

    def __init__(
        self, model: nn.Module, group: Group, device: torch.device, source: Source,
        control: SyncedControl, pool_outputs: bool, sync_batch_norm: bool,
    ) -> None:  # fmt: skip
        self._model, self.group, self._device = model, group, device
        self._source, self._control, self._pool_outputs = source, control, pool_outputs
        self.batch_norm = SyncedBatchNorm(model, group, sync_batch_norm)
        self.reduces_in_backward = bool(self.batch_norm.forwards) or not self.whole_model
        self.own_tier: Callable[[], tuple[Any, ...] | None] = lambda: None
        self.all_tiers: Callable[[list[Any]], None] = lambda news: None
        self._reducer: reducer.Reducer | None = None
        self._parameters: object = None
        self._trainable: list[bool] = []
        self._updates = 0

    def counts(self, batch: Any) -> bool:
        return self._source.counts(batch)

    def micro_batch(self, batch: Any, last: bool) -> AbstractContextManager[Any]:
        self.batch_norm.counts = self.counts(batch)
        return replaced(self.batch_norm.forwards) if self._reducer is None else self._through_ddp()

    @contextmanager
    def _through_ddp(self) -> Iterator[None]:
        try:
            with replaced(self.batch_norm.forwards):
                yield
        except RuntimeError as error:
            if self._reducer is not None:
                self._reducer.raise_if_disconnected(error)
            raise

    def weigh(self, output: Output, weight: float) -> Tensor:
        if not weight:
            _zero_non_finite(output.loss)
        return output.loss if weight and output.reduction == "sum" else output.loss * weight

    def uses_ddp(self, step: StepView) -> bool:
        """Return whether the step's gradients go through DDP, which needs autograd's backward."""
        self._assign_parameters(step)
        return self._reducer is not None

    def before_last_backward(
        self, step: StepView, loss: Tensor, factor: Callable[[], float], totals: Gradients
    ) -> Tensor:
        if self._reducer is not None:
            self._assign_parameters(step)
        return loss if self._reducer is None else self._reducer.overlap(loss, factor, totals)

    def after_last_backward(
        self, step: StepView, gradients: Gradients, factor: float, totals: Gradients
    ) -> None:
        self._assign_parameters(step)
        if self._reducer is not None:
            self._reducer.finish(gradients, factor, totals)

    def reduce(self, step: StepView, sums: Sums, saved: Saved, doubt: bool) -> Sums | None:
        self._updates += 1
        if self._updates.bit_count() == 1 and self.whole_model:
            self._check_replicas()
        own, gradients, factor, outputs = sums
        statistics, changed = self._compare_buffers(step, saved) if saved else ({}, False)
        loose = {name: g for name, g in gradients.items() if name not in self._flat.views}
        dense = {name: g.to_dense() for name, g in gradients.items() if name not in loose}
        extras = Extras(
            logs=own.everything or None,
            outputs=outputs if self._pool_outputs else [],
            gradients={name: g * factor for name, g in loose.items() if not is_sharded(g)},
            buffers_changed=changed,
            tier=self.own_tier(),
        )
        # A mean of their changes, unlike one of their values, leaves a frozen layer's bits alone.
        for name, (buffer, old) in statistics.items() if own.weight else ():
            dense[name] = (buffer - old) * (own.weight / factor)
        total = 0.0 if not own.weight else own.loss if own.summed else own.loss * own.weight
        numbers = [total, own.weight, own.summed, any(extras), doubt, *self._control.flags()]
        if (ddp := self._reducer) is not None:
            numbers += [name in ddp.used for name in ddp.parameters]
        total, weight, summed, any_extras, doubts, tick, requests, *used = self._flat.all_reduce(
            self.group, dense, factor, numbers
        )
        if doubts:
            return None
        self._control.receive(bool(tick), bool(requests))

        divisor = 1.0 if summed or not weight else weight
        found = self._flat.results(divisor)
        if ddp is not None:
            found |= ddp.results(compress(ddp.parameters, used), divisor)
        for name, (buffer, old) in statistics.items():
            buffer.data.copy_(old + found[name] * (divisor / weight) if name in found else old)
        # FSDP has averaged over the ranks what they had weighted.
        scale = self.group.world_size / divisor
        found |= {name: g.mul_(scale) for name, g in loose.items() if weight and is_sharded(g)}
        logs: dict[str, Any] = {}
        pooled: list[Output] = []
        if any_extras:
            logs, pooled = self._gather_extras(step, extras, own, found, divisor)
        whole = LossMeter()
        if weight:
            whole.add(total / divisor, weight, bool(summed), logs)
        else:  # A rank with only a dummy batch has no loss. That of the others is zero, or NaN.
            losses = self.group.all_gather(own.state_dict()["weightless"] or 0.0)
            whole.add(sum(losses), 0, False, {})
        return Sums(whole, found, 1.0, pooled if self._pool_outputs else outputs)

    def close(self) -> None:
        """Release DDP's buckets, hooks and process group, until they are next needed."""
        if self._reducer is not None:
            self._reducer.close()

    def _assign_parameters(self, step: StepView) -> None:
        """Assign each gradient to DDP or to the flat buffer, if other parameters now train."""
        parameters = step.parameters
        trainable = [parameter.requires_grad for parameter in parameters.values()]
        if parameters is self._parameters and trainable == self._trainable:
            return
        self._parameters, self._trainable = parameters, trainable
        sparse = sparse_weights(self._model)
        flat = {
            name: p
            for name, p in parameters.items()
            if p.requires_grad and not (p in sparse or p.is_complex() or is_sharded(p))
        }
        # Weighted sums would overflow float16, which the flat buffer widens.
        bucketed: dict[str, Tensor] = {
            name: p
            for name, p in flat.items()
            if type(p) is nn.Parameter
            and p.device.type == self._device.type
            and p.dtype is not torch.float16
        }
        if not self.whole_model or sum(p.nbytes for p in bucketed.values()) <= reducer.BUCKET_BYTES:
            bucketed = {}
        if self._reducer is None or not _same_tensors(self._reducer.parameters, bucketed):
            self.close()
            group = cast(DistributedGroup, self.group)
            self._reducer = reducer.Reducer(bucketed, group) if bucketed else None

        norms = filter(is_norm_layer, self._model.modules())
        buffers = [buffer for module in norms for buffer in module.buffers(recurse=False)]
        # Their counters need no all-reduce, since dummy batches keep the number of calls equal.
        self._norm_buffers = {id(buffer) for buffer in buffers}
        statistics = {f"#{at}": b for at, b in enumerate(buffers) if b.is_floating_point()}
        self._statistics = {id(buffer): name for name, buffer in statistics.items()}
        templates = {name: p for name, p in flat.items() if name not in bucketed} | statistics
        self._flat = FlatBuffer(templates, _NUMBERS + len(bucketed), self._device)

    def _check_replicas(self) -> None:
        """Refuse a model whose forward pass has made the ranks' parameters differ."""
        named = dict(self._model.named_parameters())
        own = torch.stack([p.detach().abs().sum().double() for p in named.values()])
        first, *others = self.group.all_gather(own)
        same = torch.stack([first.isclose(each, 1e-6, 0, equal_nan=True) for each in others])
        for name in compress(named, (~same.all(0)).tolist()):
            raise ModelError(
                f"{name} differs between the ranks: the model or a callback changes it "
                "according to each one's data, as Embedding(max_norm=...) does. Make the "
                "change in a td.Transform's after_update, or initialise it before the fit."
            )

    def _compare_buffers(
        self, step: StepView, saved: Saved
    ) -> tuple[dict[str, tuple[Tensor, Tensor]], bool]:
        """Return each running statistic with its old value, and whether another buffer changed."""
        pairs = list(zip(step.buffers.present(), (old for _, old in saved), strict=False))
        names = self._statistics
        same = all(id(new) in self._norm_buffers or torch.equal(new, old) for new, old in pairs)
        return {names[id(new)]: (new, old) for new, old in pairs if id(new) in names}, not same

    def _gather_extras(
        self, step: StepView, own: Extras, losses: LossMeter, gradients: Gradients, divisor: float
    ) -> tuple[dict[str, Any], list[Output]]:
        """Add all ranks' extra gradients to `gradients`, and return their logs and outputs."""
        ranks = self.group.all_gather((losses.weight, losses.summed, own))
        weights, summed, extras = zip(
            *map_leaves(partial(Tensor.to, device=self._device), ranks), strict=True
        )
        meter = LossMeter()
        for count, each in zip(weights, extras, strict=True):
            meter.add(0.0, count, any(summed), each.logs or {})
            for name, gradient in each.gradients.items():
                part = gradient / divisor
                gradients[name] = gradients[name] + part if name in gradients else part
        if any(each.buffers_changed for each in extras):  # Rank 0's win, as in torch's DDP.
            others = [b for b in step.buffers.present() if id(b) not in self._norm_buffers]
            for buffer, main in zip(others, self.group.broadcast(lambda: others), strict=False):
                if buffer.shape == main.shape:
                    buffer.data.copy_(main)
        self.all_tiers([each.tier for each in extras])
        return meter.everything, [output for each in extras for output in each.outputs]


def _same_tensors(one: dict[str, Tensor], other: dict[str, Tensor]) -> bool:
    return list(one) == list(other) and all(one[name] is other[name] for name in one)


def _zero_non_finite(loss: Tensor) -> None:
    """Keep the backward pass from a loss of no weight free of NaN, which others would receive."""

    def mend(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        return map_leaves(lambda gradient: gradient.nan_to_num(0.0, 0.0, 0.0), gradients)

    for node in nodes_of(loss):
        if node.next_functions:
            node.register_hook(mend)
