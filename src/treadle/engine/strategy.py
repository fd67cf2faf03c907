"""The interface behind which training is spread over processes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from treadle.data import Source
from treadle.engine.control import Control
from treadle.engine.events import Events
from treadle.engine.gradients import GradientSync
from treadle.engine.runner import Runners
from treadle.engine.status import Position, Status
from treadle.model.overrides import recomputing, replaced
from treadle.model.task_modules import TaskModules
from treadle.process_group import Group
from treadle.protocols import Output, Task
from treadle.weighting.weighted import WeightedTask

Opener = Callable[[Any, Any], Source]  # Of the data and a batch size.


class Strategy:
    """Where the model and the data are, and how ranks work together. This one is a single process.

    Args:
        recomputed: The modules to train with activation checkpointing.

    Attributes:
        group: All ranks that train the model.
        whole_model: Whether this rank holds the whole model, and so may call it, read its weights
            or change its layers by itself.
    """

    group = Group()
    whole_model = True

    def __init__(self, model: nn.Module, recomputed: Sequence[nn.Module] = ()) -> None:
        self.model, self._recomputed = model, list(recomputed)

    @property
    def data_group(self) -> Group:
        """The ranks that take different shards of a batch: all, unless some split a layer."""
        return self.group

    def check(self, task: Task, optimizer: Any) -> None:
        """Refuse a task, or an optimizer (built or not), that cannot be trained this way."""

    def require_whole_model(self, feature: str) -> None:
        """Refuse a feature that needs the whole model, if this rank has only a part."""

    def task_parameters(self, task: Task) -> dict[str, nn.Parameter]:
        """Return the task's own parameters that the optimizer is to hold."""
        return TaskModules(task, self.model).parameters()

    def broadcast_weights(self, optimizer: Optimizer | None = None) -> None:
        """Copy rank 0's model to all ranks, and any other parameters that the optimizer holds."""

    def shard_data(
        self, data: Any, batch_size: Any, opener: Opener, *, name: str, window: int
    ) -> Source:
        """Return this rank's batches. All ranks call it together."""
        return opener(data, batch_size)

    def call_model(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that uses the model."""
        return function(*arguments)

    def training(self) -> AbstractContextManager[None]:
        """Return the context of a whole fit."""
        return replaced(recomputing(self._recomputed))

    def runners(self, runners: Runners) -> Runners:
        """Return what to use in place of a single process's runners."""
        return runners

    def control(self, status: Status, position: Position, events: Events) -> Control:
        """Return the control flow of one fit."""
        return Control(status, position, events)

    def gradient_sync(self, source: Source, control: Control, pool_outputs: bool) -> GradientSync:
        """Return what reduces one step's gradients, and pools its outputs if metrics need them."""
        return GradientSync()

    def whole_batch_loss(
        self, task: WeightedTask, source: Source
    ) -> Callable[[Output, Any], Output] | None:
        """Return what corrects a shard's loss in evaluation, if ranks score separate shards."""
        return None

    def state_to_save(self, state: Any) -> Any:
        """Return a state in the form that this rank saves. All ranks call it together."""
        return state

    def local_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return this rank's part of the model's weights, which may have been read whole."""
        return weights

    def describe(self) -> str:
        """Name the strategy and the world size; nothing for a single process."""
        return ""

    def explain(self, source: Source) -> str:
        """Return a line, with its line break, on how the data is sharded."""
        return ""
