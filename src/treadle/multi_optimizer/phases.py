"""`Phases`: a task made of several subtasks, each with its own parameters and optimizer."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from torch import nn

from treadle.engine.forward import computation
from treadle.errors import SettingError
from treadle.optim import OptimizerSpec, checks
from treadle.protocols import Output, Stateful, Task
from treadle.weighting.weighted import as_output


@dataclass
class Phase:
    """One optimizer's update within a step of `td.Phases`.

    Args:
        task: `task(model, batch)` returns this phase's loss. It receives the whole model.
        parameters: The parameters to train: a module's name, a glob, or a list of those.
        optimizer: Its optimizer, in any form that a trainer takes. By default the trainer's kind.
        lr: Its learning rate. By default the trainer's, or else its optimizer's own.
        every: It runs in the first step, and in every Nth after that.

    >>> phase = Phase(lambda model, batch: model.critic(batch).mean(), "critic", lr=4e-4, every=5)
    """

    task: Task
    parameters: str | Sequence[str]
    _: KW_ONLY
    optimizer: OptimizerSpec | None = None
    lr: float | None = None
    every: int = 1

    def __post_init__(self) -> None:
        if isinstance(self.task, type | Phases) or not callable(self.task):
            raise SettingError(
                f"A phase's task must be a function or object, task(model, batch), with no phases "
                f"of its own, but is {self.task!r:.60}."
            )
        self.every = checks.count("every", self.every, low=1)


def _from_leader(name: str) -> property:
    def get(phases: "Phases") -> Any:
        return getattr(phases.subtasks[phases.leader], name, None)

    return property(get, doc=f"The `{name}` of the leading phase's task, which metrics read.")


class Phases(Stateful):
    """A task whose step runs several optimizers in turn on one batch, as a GAN needs.

    Each phase's loss is logged as `<name>/loss`. If any phase is not finite, the whole step is
    undone.

    Args:
        **phases: A `td.Phase` for each name, in the order in which they run. No two may train the
            same parameter, and at least one must have `every=1`.

    Attributes:
        leader: The first phase that runs in every step. The history's loss is its loss.

    - A phase's loss reaches only its own parameters, detached or not. The modules of its task join
      its optimizer, and its logs are `<phase>/<name>`. Evaluation runs every phase.
    - The gradient norm, the metrics and the weights of means over batches are the leader's.
    - The history shows the trainer's `lr`, or else the first phase's. `fit(lr=...)`, schedules and
      `fine_tune`'s `layer_decay` scale all phases; pass `layers` if the networks do not follow one
      another.
    - Clipping, batch transforms and the compile tier are each phase's own. Weight averages and
      Lookahead act once, after the last phase.
    - To be able to undo a step, it copies the weights and optimizer state of all phases but the
      last.
    - A phase of weight 0 is skipped, unless its loss is zero too; if it leads, the whole step is. A
      phase whose parameters are all frozen is still computed and logged.
    - LBFGS is refused, and activation checkpointing needs `use_reentrant=False`.

    >>> import torch, treadle as td
    >>> model = nn.ModuleDict({"generator": nn.Linear(2, 2), "critic": nn.Linear(2, 1)})
    >>> def forge(model, real):
    ...     return -model.critic(model.generator(torch.randn_like(real))).mean()
    >>> def criticize(model, real):
    ...     return -forge(model, real) - model.critic(real).mean()
    >>> task = Phases(critic=Phase(criticize, "critic"), forger=Phase(forge, "generator", every=2))
    >>> history = td.Trainer(model, task=task).fit(torch.randn(8, 2), steps=4, progress=False)
    >>> history.steps["forger/loss"].notna().tolist()
    [True, False, True, False]
    """

    class_axis = _from_leader("class_axis")
    scores = _from_leader("scores")
    ignore_index = _from_leader("ignore_index")

    def __init__(self, **phases: Phase) -> None:
        for name, phase in phases.items():
            if not isinstance(phase, Phase):
                raise SettingError(f"{name}={phase!r:.60} must be a td.Phase(task, parameters).")
        constant = [name for name, phase in phases.items() if phase.every == 1]
        if not constant:
            raise SettingError(
                "No phase has every=1, so some steps would update nothing. Let the most frequent "
                "phase run in every step."
            )
        self.phases = phases
        self.leader = constant[0]
        self.subtasks: dict[str, Any] = {name: phase.task for name, phase in phases.items()}
        self.log_directions = {f"{name}/loss": "min" for name in phases}
        self.log_directions |= self._gathered("log_directions")
        self.metric_directions = self._gathered("metric_directions")

    def __call__(self, model: Any, batch: Any, /, *, step: Any = None, **keywords: Any) -> Output:
        """Return the leader's validation output, with every phase's loss in its logs."""
        return self._score("valid", model, batch, step, keywords)

    def test(self, model: Any, batch: Any, /, *, step: Any = None, **keywords: Any) -> Output:
        """Return the leader's test output, with every phase's loss in its logs."""
        return self._score("test", model, batch, step, keywords)

    def _score(self, stage: Any, model: Any, batch: Any, step: Any, keywords: Any) -> Output:
        outputs = {
            name: as_output(computation(task, stage, step)(model, batch, **keywords))
            for name, task in self.subtasks.items()
        }
        logs = {name: output.logs | {"loss": output.loss} for name, output in outputs.items()}
        return replace(outputs[self.leader], logs=logs)

    def prepare(self, model: nn.Module, batches: Iterable[Any]) -> None:
        """Call `prepare` on each phase's task that has it."""
        for task in self._having("prepare").values():
            task.prepare(model, batches)

    def start_evaluation(self, model: nn.Module) -> None:
        """Call `start_evaluation` on each phase's task that has it."""
        for task in self._having("start_evaluation").values():
            task.start_evaluation(model)

    def finish_evaluation(self, model: nn.Module, results: dict[str, float]) -> dict[str, Any]:
        """Return the metrics from each task's `finish_evaluation`, by the phase's name."""
        finished = {}
        for name, task in self._having("finish_evaluation").items():
            prefix = f"{name}/"
            own = {k.removeprefix(prefix): v for k, v in results.items() if k.startswith(prefix)}
            finished[name] = task.finish_evaluation(model, own)
        return finished

    def state_dict(self) -> dict[str, Any]:
        return {name: task.state_dict() for name, task in self._having("state_dict").items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, task in self._having("state_dict").items():
            if name in state:
                task.load_state_dict(state[name])

    def _having(self, attribute: str) -> dict[str, Any]:
        return {name: t for name, t in self.subtasks.items() if getattr(t, attribute, None)}

    def _gathered(self, attribute: str) -> dict[str, Any]:
        return {
            f"{name}/{key}": direction
            for name, task in self._having(attribute).items()
            for key, direction in getattr(task, attribute).items()
        }
