"""Run a step of several phases atomically, each through its own `StepRunner`."""

from collections.abc import Callable
from typing import Any, get_args

import torch
from torch.optim import Optimizer

from treadle.engine.events import overriding
from treadle.engine.forward import Forward
from treadle.engine.gradients import Backward
from treadle.engine.parts import Parts
from treadle.engine.runner import StepRunner, Tier
from treadle.engine.status import Status
from treadle.engine.step import Step, StepResult
from treadle.errors import SettingError
from treadle.multi_optimizer.phases import Phases
from treadle.optim.combined import Combined
from treadle.optim.groups import held_by, select_any
from treadle.optim.guarded import OptimizerBackup

MakeRunner = Callable[[Forward, Optimizer, type[Step]], StepRunner]


def check_phases(parts: Parts) -> None:
    """Raise if the optimizer was not built for the task's phases."""
    phases = parts.task.phases if isinstance(parts.task, Phases) else {}
    members = parts.optimizer.members if type(parts.optimizer) is Combined else {}
    if phases.keys() != members.keys() or not all(
        select_any(parts.model, phase.parameters)
        .union(parts.strategy.task_parameters(phase.task).values())
        .issuperset(held_by(members[name]))
        for name, phase in phases.items()
    ):
        raise SettingError(
            f"The task has the phases {list(phases)}, but the optimizer was built for other "
            "parameters or phases. Replace both: trainer.configure(task=..., optimizer=...)."
        )


def runner_for(parts: Parts, forward: Forward, make: MakeRunner) -> StepRunner:
    """Return the runner of the trainer's task: one that `make` builds, or one for each phase."""
    task, optimizer = parts.task, parts.optimizer
    if not (isinstance(task, Phases) and isinstance(optimizer, Combined)):
        return make(forward, optimizer, Step)
    runners = {
        name: make(forward.of(phase.task), optimizer.members[name], PhaseStep)
        for name, phase in task.phases.items()
    }
    return PhasesRunner(parts.status, task, runners)


class PhaseStep(Step):
    """The update of one phase. `after_update` hooks run only once all phases are done."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.backward = Backward(exclusive=True)  # No gradients for other phases' parameters.
        self.update_transforms, self.idle = [], False
        self.refresh_parameters()

    def without_gradients(self) -> None:
        if not self.idle:  # A frozen phase is not an error while another one trains.
            super().without_gradients()


class PhasesRunner(StepRunner):
    """Runs the phases in turn. Returns the leader's result, with each phase's loss in its logs.

    Attributes:
        phase: The name of the phase that ran last.
    """

    steps: list[Any]

    def __init__(self, status: Status, task: Phases, runners: dict[str, StepRunner]) -> None:
        self._status, self._task, self._runners = status, task, runners
        self.step, self.steps = runners[task.leader].step, [each.step for each in runners.values()]
        self._update_transforms = overriding(self.step.transforms, "after_update")
        self.phase: str | None = None

    @property
    def tier(self) -> Tier:
        return max((each.tier for each in self._runners.values()), key=get_args(Tier).index)

    def update(self, window: list[Any], disturbed: bool, new_epoch: bool = False) -> StepResult:
        leader, done = self._task.leader, self._status.step
        due = [name for name, phase in self._task.phases.items() if done % phase.every == 0]
        trains = [any(p.requires_grad for p in step.parameters.values()) for step in self.steps]
        for step, own in zip(self.steps, trains, strict=True):
            step.idle = not own and any(trains)
        backups, logs = [], {}
        try:
            for self.phase in due:
                name, step = self.phase, self._runners[self.phase].step
                if name != due[-1]:
                    backups.append((step, step.buffers.save(), OptimizerBackup(step.optimizer)))
                # Always disturbed: one phase may leave Python state for another to read.
                result = self._runners[name].update(window, True, new_epoch)
                applied, loss, weight, _ = result.numbers.tolist()
                if name == leader:
                    leading = result
                if applied:
                    logs[name] = result.logs | {"loss": loss}
                elif weight != 0 or name == leader:
                    return result
            backups.clear()
        finally:
            for step, buffers, backup in reversed(backups):
                step.buffers.restore(buffers)
                backup.restore()
        with torch.no_grad():
            for transform in self._update_transforms:
                transform.after_update(self.step.forward.model)
        return leading._replace(logs=logs)

    def rebuild(self, make: Callable[[Step], StepRunner]) -> StepRunner:
        runners = {name: make(runner.step) for name, runner in self._runners.items()}
        return PhasesRunner(self._status, self._task, runners)

    def plan(self, updates: int) -> None:
        for name, runner in self._runners.items():
            runner.plan(updates // self._task.phases[name].every)

    def explain(self) -> str:
        return "\n".join(f"{name}: {runner.explain()}" for name, runner in self._runners.items())

    def state_dict(self) -> dict[str, Any]:
        states = {name: runner.state_dict() for name, runner in self._runners.items()}
        tiers = {name: state["tiers"] for name, state in states.items()}
        accumulation = {name: state["accumulation"] for name, state in states.items()}
        return {"tiers": {"phases": tiers, "accumulation": accumulation}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stored = state["tiers"]
        for name, runner in self._runners.items():
            own = {"tiers": stored["phases"][name]}
            if "accumulation" in stored:
                own["accumulation"] = stored["accumulation"][name]
            runner.load_state_dict(state | own)
