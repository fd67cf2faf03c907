"""A trainer's components, which the loop and evaluation work on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from treadle.data import Source, open_source
from treadle.data.columns import Columns, check_columns
from treadle.data.model_inputs import Consumer
from treadle.data.sharded import Replicated
from treadle.engine.events import Events, overriding
from treadle.engine.forward import Forward
from treadle.engine.precision import Precision
from treadle.engine.runner import Runners
from treadle.engine.status import Status
from treadle.engine.strategy import Strategy
from treadle.engine.timing import Timing
from treadle.history import History
from treadle.metrics import MetricSet
from treadle.metrics.registry import named_metrics
from treadle.model.modes import Modes
from treadle.model.sync_param_groups import Named, sync_param_groups
from treadle.model.weights import floating_type
from treadle.nested import map_leaves
from treadle.process_group import Group
from treadle.protocols import Stage, Task
from treadle.randomness import RandomStream, derive_seed


@dataclass
class Parts:
    """Everything that outlives a fit."""

    model: nn.Module
    task: Task
    optimizer: torch.optim.Optimizer
    metrics: Any
    accumulate: int
    precision: Precision
    seed: int
    events: Events
    modes: Modes
    random: RandomStream
    strategy: Strategy
    runners: Runners
    changes: Any  # The checkpoint package's record of the attributes that fits have changed.
    status: Status = field(default_factory=Status)
    history: History = field(default_factory=History)
    told: set[int] = field(default_factory=set)  # Ids of the training data's `set_epoch` objects.
    known: Named = field(init=False)  # The model's parameters when they were last looked at.

    def __post_init__(self) -> None:
        self.known = dict(self.model.named_parameters())

    @property
    def device(self) -> torch.device:
        """Where the model is."""
        return self.precision.device

    @property
    def group(self) -> Group:
        """All ranks that train the model."""
        return self.strategy.group

    @property
    def timing(self) -> Timing:
        """Where the time of the fits has gone."""
        return self.events.timing

    def sync_param_groups(self) -> None:
        """Add to the optimizer any layers that the model has gained, and drop those it lost."""
        self._place_model()
        present = dict(self.model.named_parameters())
        sync_param_groups(self.optimizer, self.known, present)
        self.known = present

    def _place_model(self) -> None:
        if any(parameter.device != self.device for parameter in self.model.parameters()):
            self.model.to(self.device)

    def sync_model(self) -> None:
        """Follow changes to the layers, and give all ranks the same weights."""
        self.sync_param_groups()
        self.strategy.check(self.task, self.optimizer)
        self.strategy.broadcast_weights(self.optimizer)

    def open(
        self,
        data: Any,
        name: str,
        batch_size: Any,
        shuffle: bool = False,
        like: Source | None = None,
        scored: bool = False,
        drop_last: bool = False,
    ) -> Source:
        """Return the batches of `data`, on the device and in the model's floating type.

        Its columns must be those of `like`, or else those last trained on. `scored` says that data
        outside a fit has targets.
        """
        dtype = floating_type(self.model)
        if getattr(self.task, "narrows_inputs", False):  # So targets keep their precision.
            dtype = torch.promote_types(dtype, torch.float32)
        task: Any = self.task
        takers = [task, *overriding(self.events.transforms, "on_batch")]
        wide = [getattr(each, "takes_float64", False) for each in takers]
        # A task may feed any part of a batch to the model, and a transform may move it there.
        exact = getattr(task, "exact_targets", None)
        unknown = exact is None or (exact and not all(wide[1:]))
        exact = exact and not unknown and (scored or name in ("train", "valid"))
        training, in_fit = name == "train", like is not None or self.status.stage is not None
        source = open_source(
            data, name=name, batch_size=batch_size, shuffle=shuffle, training=training,
            seed=derive_seed(self.seed, name), device=self.device, dtype=dtype,
            keep_float64=any(wide), window=self.accumulate, unknown_roles=unknown,
            exact=(lambda batch: task.split(batch)[1]) if exact else None,
            columns=(like or self.status).columns, on_columns=partial(self._meet_columns, name),
            skip_set_epoch=self.told if in_fit and not training else (),
            drop_last=drop_last, consumer=Consumer(self.model, task, takers[1:]),
        )  # fmt: skip
        if training:
            self.told = set(source.set_epoch_ids)
        return source

    def _meet_columns(self, name: str, found: Columns) -> None:
        """Check the columns of a stream's first batch, and keep those of the training data."""
        check_columns(name, self.status.columns, found, retraining=name == "train")
        if name == "train":
            self.status.columns = found

    def shard(
        self,
        data: Any,
        name: str,
        batch_size: Any,
        shuffle: bool = False,
        like: Source | None = None,
        scored: bool = False,
        drop_last: bool = False,
    ) -> Source:
        """Return this rank's shard of what `open` returns. All ranks call it together."""
        if name != "train" and hasattr(self.task, "finish_evaluation"):  # It keeps its own sums.
            data = Replicated(data)
        opener = partial(self.open, name=name, shuffle=shuffle, like=like, scored=scored)
        return self.strategy.shard_data(
            data, batch_size, lambda own, size: opener(own, batch_size=size, drop_last=drop_last),
            name=name, window=self.accumulate,
        )  # fmt: skip

    def forward(self, model_kwargs: Mapping[str, Any] | None, stage: Stage = "valid") -> Forward:
        """Return the forward pass, with the active transforms."""
        if self.device.type != "cpu":  # The user may have moved it, or given it a new layer.
            self._place_model()
        fixed = map_leaves(lambda tensor: tensor.to(self.device), model_kwargs or {})
        transforms, step = self.events.transforms, self.status.step
        for transform in transforms:
            transform.attach(self.model, self.task)
        return Forward(self.model, self.task, transforms, self.precision, fixed, step, stage)

    def metric_set(self, metrics: Any) -> MetricSet:
        """Return fresh metrics, which read predictions as the task's loss does."""
        named = named_metrics(metrics)
        if "perplexity" in getattr(self.task, "log_directions", ()):  # The task reports it itself.
            named.pop("perplexity", None)
        return MetricSet(
            named,
            scores=lambda: getattr(self.task, "scores", None),
            ignore_index=lambda: getattr(self.task, "ignore_index", None),
            class_axis=lambda: getattr(self.task, "class_axis", None),
        )
