"""Turn each process's gradients into those of the whole batch, in one exchange for each update."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle.data import Source
from treadle.distributed.bucket import Bucket
from treadle.distributed.control_sync import SyncedControl
from treadle.distributed.dtensor import is_sharded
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


class Note(NamedTuple):
    """What does not fit the bucket. It takes a second exchange, if any process has some."""

    logs: dict[str, Any] | None
    outputs: list[Output]
    gradients: Gradients  # Sparse and complex ones, times the weight.
    buffers_changed: bool
    tier: tuple[Any, ...] | None


class AllReduceSync(GradientSync):
    """The all-reduce of a step's gradients. Afterwards all processes hold the same numbers.

    So each makes the same update and the same finite check, with no more to agree on.

    Args:
        pool_outputs: Whether every process is to have all outputs, as metrics need.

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
        self._parameters: object = None
        self._trainable: list[bool] = []
        self._updates = 0

    def counts(self, batch: Any) -> bool:
        return self._source.counts(batch)

    def micro_batch(self, batch: Any, last: bool) -> AbstractContextManager[Any]:
        self.batch_norm.counts = self.counts(batch)
        return replaced(self.batch_norm.forwards)

    def reduce(self, step: StepView, sums: Sums, saved: Saved, doubt: bool) -> Sums | None:
        self._step = step
        self._refresh_bucket()
        self._updates += 1
        if self._updates.bit_count() == 1 and self.whole_model:
            self._check_replicas()
        own, gradients, factor, outputs = sums
        statistics, changed = self._compare_buffers(saved) if saved else ({}, False)
        loose = {name: g for name, g in gradients.items() if name not in self._bucket.places}
        dense = {name: g.to_dense() for name, g in gradients.items() if name not in loose}
        note = Note(
            own.everything or None, outputs if self._pool_outputs else [],
            {name: g * factor for name, g in loose.items() if not is_sharded(g)}, changed,
            self.own_tier(),
        )  # fmt: skip
        # A mean of their moves, unlike one of their values, leaves a frozen layer's bits alone.
        for name, (buffer, old) in statistics.items() if own.weight else ():
            dense[name] = (buffer - old) * (own.weight / factor)
        total = 0.0 if not own.weight else own.loss if own.summed else own.loss * own.weight
        numbers = [total, own.weight, own.summed, any(note), doubt, *self._control.flags()]
        total, weight, summed, noted, doubts, *flags = self._bucket.all_reduce(
            self.group, dense, factor, numbers
        )
        if doubts:
            return None
        self._control.receive(flags)

        divisor = 1.0 if summed or not weight else weight
        found = self._bucket.results(divisor)
        for name, (buffer, old) in statistics.items():
            buffer.data.copy_(old + found[name] * (divisor / weight) if name in found else old)
        # FSDP has averaged over the processes what they had weighted.
        scale = self.group.world_size / divisor
        found |= {name: g.mul_(scale) for name, g in loose.items() if weight and is_sharded(g)}
        logs, pooled = self._read_notes(note, own.weight, found, divisor) if noted else ({}, [])
        if not self._pool_outputs:
            pooled = outputs
        whole = LossMeter()
        if weight:
            whole.add(total / divisor, weight, bool(summed), logs)
        else:  # A rank with only a stand-in has no loss. That of the others is zero, or NaN.
            losses = self.group.all_gather(own.state_dict()["weightless"] or 0.0)
            whole.add(sum(losses), 0, False, {})
        return Sums(whole, found, 1.0, pooled)

    def _check_replicas(self) -> None:
        """Refuse a model whose forward pass has made the ranks' parameters differ."""
        named = dict(self._model.named_parameters())
        own = torch.stack([p.detach().abs().sum().double() for p in named.values()])
        first, *others = self.group.all_gather(own)
        for name, mine, *theirs in zip(named, first, *others, strict=True):
            if not all(mine.isclose(each, rtol=1e-6, atol=0, equal_nan=True) for each in theirs):
                raise ModelError(
                    f"{name} differs between the processes: the model or a callback changes it "
                    "according to each one's data, as Embedding(max_norm=...) does. Make the "
                    "change in a td.Transform's after_update, or initialise it before the fit."
                )

    def weigh(self, output: Output, weight: float) -> Tensor:
        if not weight:
            _silence(output.loss)
        return output.loss if weight and output.reduction == "sum" else output.loss * weight

    def _refresh_bucket(self) -> None:
        """Make the bucket anew if other parameters train. All processes do so together."""
        parameters = self._step.parameters
        trainable = [parameter.requires_grad for parameter in parameters.values()]
        if parameters is self._parameters and trainable == self._trainable:
            return
        self._parameters, self._trainable = parameters, trainable
        sparse = sparse_weights(self._model)
        models = {
            name: p
            for name, p in parameters.items()
            if p.requires_grad and not (p in sparse or p.is_complex() or is_sharded(p))
        }
        norms = filter(is_norm_layer, self._model.modules())
        buffers = [buffer for module in norms for buffer in module.buffers(recurse=False)]
        # Their counters need no exchange, since stand-ins keep the calls equal.
        self._settled = {id(buffer) for buffer in buffers}
        statistics = {f"#{at}": b for at, b in enumerate(buffers) if b.is_floating_point()}
        self._statistics = {id(buffer): name for name, buffer in statistics.items()}
        self._bucket = Bucket(models | statistics, 5 + len(self._control.flags()), self._device)

    def _compare_buffers(self, saved: Saved) -> tuple[dict[str, tuple[Tensor, Tensor]], bool]:
        """Give each running statistic with its old value, and tell if another buffer changed."""
        pairs = list(zip(self._step.buffers.present(), (old for _, old in saved), strict=False))
        names = self._statistics
        same = all(id(new) in self._settled or torch.equal(new, old) for new, old in pairs)
        return {names[id(new)]: (new, old) for new, old in pairs if id(new) in names}, not same

    def _read_notes(
        self, own: Note, weight: float, gradients: Gradients, divisor: float
    ) -> tuple[dict[str, Any], list[Output]]:
        """Take in every process's note, adding to `gradients`. Gives the logs and the outputs."""
        move = partial(Tensor.to, device=self._device)
        weights, notes = zip(*map_leaves(move, self.group.all_gather((weight, own))), strict=True)
        tally = LossMeter()
        for each, note in zip(weights, notes, strict=True):
            tally.add(0.0, each, False, note.logs or {})
            for name, gradient in note.gradients.items():
                part = gradient / divisor
                gradients[name] = gradients[name] + part if name in gradients else part
        if any(note.buffers_changed for note in notes):  # As in torch's DDP, the main one's hold.
            others = [b for b in self._step.buffers.present() if id(b) not in self._settled]
            for buffer, main in zip(others, self.group.broadcast(lambda: others), strict=False):
                if buffer.shape == main.shape:
                    buffer.data.copy_(main)
        self.all_tiers([note.tier for note in notes])
        return tally.everything, [output for note in notes for output in note.outputs]


def _silence(loss: Tensor) -> None:
    """Keep the backward pass from a loss of no weight free of NaN, which others would receive."""

    def mend(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        return map_leaves(lambda gradient: gradient.nan_to_num(0.0, 0.0, 0.0), gradients)

    for node in nodes_of(loss):
        if node.next_functions:
            node.register_hook(mend)
