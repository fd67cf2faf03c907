"""The DDP strategy: data parallelism in which every rank holds the whole model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from treadle.data import Source
from treadle.distributed.control_sync import SyncedControl
from treadle.distributed.dtensor import is_sharded
from treadle.distributed.evaluation import DistributedEvaluation
from treadle.distributed.gradient_sync import AllReduceSync
from treadle.distributed.options import Options, choose
from treadle.distributed.runners import DDPCompiler
from treadle.distributed.sharding import ShardedSource, shard
from treadle.engine.control import Control
from treadle.engine.events import Events
from treadle.engine.gradients import GradientSync
from treadle.engine.runner import Runners
from treadle.engine.status import Position, Status
from treadle.engine.strategy import Opener, Strategy
from treadle.errors import SettingError
from treadle.internals import is_norm_layer
from treadle.optim.groups import held_by
from treadle.process_group import Group
from treadle.protocols import Output
from treadle.weighting.weighted import WeightedTask


class DDPStrategy(Strategy):
    """Each rank takes a shard of every batch, and the gradients are all-reduced.

    `group` is all ranks, which agree on control flow and start from the same weights. The data, the
    gradients and the losses go by `data_group`. A subclass that spreads one replica over several
    ranks, as tensor parallelism does, overrides that with `group.subgroup(...)`.
    """

    name = "DDP"

    def __init__(
        self, model: nn.Module, options: Options, group: Group, device: torch.device
    ) -> None:
        super().__init__(model, choose(model, options.recompute, "recompute"))
        self.options, self.group, self.device = options, group, device
        self._world_size = group.world_size
        self._syncs: list[AllReduceSync] = []

    @contextmanager
    def training(self) -> Iterator[None]:
        def close() -> None:
            for sync in self._syncs:
                sync.close()

        earlier = len(self._syncs)  # A callback may run a fit inside another.
        try:
            with super().training(), self.data_group.on_abort(close):
                yield
        finally:
            close()
            del self._syncs[earlier:]

    def broadcast_weights(self, optimizer: Optimizer | None = None) -> None:
        inside = set(self.model.parameters())
        others = [p for p in held_by(optimizer) if p not in inside] if optimizer else []
        own = [*self.model.parameters(), *self.model.buffers(), *others]
        if any(map(nn.parameter.is_lazy, own)):
            raise SettingError(
                "The model has lazy layers, which each rank would initialise differently. "
                "Call it on one batch before making the trainer."
            )
        forms = self.group.all_gather([(tensor.shape, tensor.dtype) for tensor in own])
        count = len(list(self.model.parameters()))
        if any(len(form) != len(own) or form[:count] != forms[0][:count] for form in forms):
            raise SettingError("The ranks have different models. Build the same one in each.")
        # A buffer of another size is a cache that has grown with that rank's batches.
        alike = [t for t, *each in zip(own, *forms, strict=True) if len(set(each)) == 1]
        self.group.broadcast_tensors(t for t in alike if not (is_sharded(t) or t.is_meta))

    def shard_data(
        self, data: Any, batch_size: Any, opener: Opener, *, name: str, window: int
    ) -> Source:
        training = name == "train"
        # BatchNorm cannot train on one sample.
        least = 2 if training and any(map(is_norm_layer, self.model.modules())) else 1
        return shard(
            data, batch_size, opener, self.data_group, name=name, training=training, least=least,
            window=window, move=lambda tensor: tensor.to(self.device),
        )  # fmt: skip

    def runners(self, runners: Runners) -> Runners:
        return DDPCompiler(runners.setting)

    def control(self, status: Status, position: Position, events: Events) -> Control:
        return SyncedControl(status, position, events, self.group)

    def gradient_sync(self, source: Source, control: Control, pool_outputs: bool) -> GradientSync:
        sync = AllReduceSync(
            self.model, self.data_group, self.device, source, cast(SyncedControl, control),
            pool_outputs, self.options.sync_batch_norm,
        )  # fmt: skip
        self._syncs.append(sync)
        return sync

    def whole_batch_loss(
        self, task: WeightedTask, source: Source
    ) -> Callable[[Output, Any], Output] | None:
        if not isinstance(source, ShardedSource) or source.whole:
            return None
        return DistributedEvaluation(task, source, self.data_group, self.call_model).of_whole_batch

    def describe(self) -> str:
        return f"{self._world_size} ({self.name})"

    def explain(self, source: Source) -> str:
        shards = cast(ShardedSource, source).explain()
        return f"\n{self._world_size} processes ({self.name}): {shards}"
