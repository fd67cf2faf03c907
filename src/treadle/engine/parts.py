"""What a trainer is made of, for the loop and evaluation to work on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from treadle.checkpoint.state.attributes import Changes
from treadle.compile.tiers import CompiledRunner, CompileSetting, Programs
from treadle.data import Source, open_source
from treadle.data.columns import Columns, check_columns, check_lone_rows
from treadle.data.shard_marks import Everywhere, unmarked
from treadle.data.streams import StreamSource
from treadle.distributed.sharding import share
from treadle.distributed.strategies import Layout
from treadle.engine.events import Events, overriding
from treadle.engine.forward import Forward
from treadle.engine.precision import Precision, floating_type
from treadle.engine.status import Status
from treadle.engine.step import Step
from treadle.engine.timing import Timing
from treadle.history import History
from treadle.internals import is_norm_layer
from treadle.metrics import MetricSet
from treadle.model.modes import Modes
from treadle.model.sync_param_groups import Named, follow_model
from treadle.multi_optimizer.optimizer import Combined
from treadle.nested import map_leaves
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
    compile: CompileSetting
    device: torch.device
    seed: int
    events: Events
    modes: Modes
    random: RandomStream
    layout: Layout
    status: Status = field(default_factory=Status)
    history: History = field(default_factory=History)
    programs: Programs = field(default_factory=dict)
    started: set[int] = field(default_factory=set)  # Ids of callbacks that have had `before_fit`.
    changes: Changes = field(default_factory=Changes)  # The attributes that fits have changed.
    told: set[int] = field(default_factory=set)  # Ids of the training data's `set_epoch` objects.
    later_stage: bool = False  # For the next fit's plan.
    known: Named = field(init=False)  # The model's parameters when they were last looked at.

    def __post_init__(self) -> None:
        self.known = dict(self.model.named_parameters())

    @property
    def timing(self) -> Timing:
        """Where the time of the fits has gone."""
        return self.events.timing

    def follow_model(self) -> None:
        """Take in any layers that have been put into the model since the fit before."""
        self._place_model()
        present = dict(self.model.named_parameters())
        follow_model(self.optimizer, self.known, present)
        self.known = present

    def _place_model(self) -> None:
        if any(parameter.device != self.device for parameter in self.model.parameters()):
            self.model.to(self.device)

    def align(self) -> None:
        """Before a fit, see to it that all processes can make it, and from the same weights."""
        if self.layout.group.world_size > 1:
            self.layout.check(self.task, self.optimizer)
            inside = set(self.model.parameters())
            held = (p for group in self.optimizer.param_groups for p in group["params"])
            self.layout.equalise(*(parameter for parameter in held if parameter not in inside))

    def open(
        self,
        data: Any,
        name: str,
        batch_size: Any,
        shuffle: bool = False,
        like: Source | None = None,
        scored: bool = False,
    ) -> Source:
        """Give the batches of `data`, on the device and in the model's floating type.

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
        source = open_source(
            data, name=name, batch_size=batch_size, shuffle=shuffle, training=name == "train",
            seed=derive_seed(self.seed, name), device=self.device, dtype=dtype,
            keep_float64=any(wide), window=self.accumulate, unknown_roles=unknown,
            exact=(lambda batch: task.split(batch)[1]) if exact else None,
        )  # fmt: skip
        source.free_size = batch_size == "auto"
        training, known = name == "train", (like or self.status).columns
        check_columns(name, known, source.columns, retraining=training)
        if known and not training:
            check_lone_rows(name, known, unmarked(data))
        if training:
            self.told = source.told_of_epochs() if isinstance(source, StreamSource) else set()
        if isinstance(source, StreamSource):
            source.on_columns = partial(self._meet_columns, name)
            if not training and (like is not None or self.status.stage is not None):  # In a fit.
                source.leave_alone(self.told)
        return source

    def _meet_columns(self, name: str, found: Columns) -> None:
        """Check the columns of a stream's first batch, and keep those of the training data."""
        check_columns(name, self.status.columns, found, retraining=name == "train")
        if name == "train":
            self.status.columns = found

    def share(
        self,
        data: Any,
        name: str,
        batch_size: Any,
        shuffle: bool = False,
        like: Source | None = None,
        scored: bool = False,
    ) -> Source:
        """Give this process's share of what `open` gives. All processes must call it."""
        training = name == "train"
        if not training and hasattr(self.task, "finish_evaluation"):  # It keeps its own tally.
            data = Everywhere(data)
        # BatchNorm cannot train on one sample.
        pairs = training and any(map(is_norm_layer, self.model.modules()))
        return share(
            data, batch_size, lambda own, size: self.open(own, name, size, shuffle, like, scored),
            self.layout.group, name=name, training=training, least=2 if pairs else 1,
            window=self.accumulate, move=lambda tensor: tensor.to(self.device),
        )  # fmt: skip

    def tiers_for(self, step: Step) -> CompiledRunner:
        """Give what runs the updates of a step that this process makes alone."""
        return CompiledRunner(step, self.compile, self.device, self.programs)

    def clear_optimizer(self) -> None:
        """Drop the optimizer's state, such as its momenta."""
        whole = self.optimizer
        whole.state.clear()
        for optimizer in whole.members.values() if isinstance(whole, Combined) else [whole]:
            if isinstance(optimizer, torch.optim.Adagrad):  # It makes its state when it is built.
                fresh = torch.optim.Adagrad(optimizer.param_groups, **optimizer.defaults)
                optimizer.state.update(fresh.state)

    def forward(self, model_kwargs: Mapping[str, Any] | None, stage: Stage = "valid") -> Forward:
        """Give the way from a batch to its loss, with the transforms now in force."""
        if self.device.type != "cpu":  # The user may have moved it, or given it a new layer.
            self._place_model()
        fixed = map_leaves(lambda tensor: tensor.to(self.device), model_kwargs or {})
        transforms, step = self.events.transforms, self.status.step
        for transform in transforms:
            transform.attach(self.model, self.task)
        return Forward(self.model, self.task, transforms, self.precision, fixed, step, stage)

    def metric_set(self, metrics: Any) -> MetricSet:
        """Give fresh metrics, which read predictions as the task's loss does."""
        return MetricSet(
            metrics,
            scores=lambda: getattr(self.task, "scores", None),
            ignore_index=lambda: getattr(self.task, "ignore_index", None),
            class_axis=lambda: getattr(self.task, "class_axis", None),
        )
