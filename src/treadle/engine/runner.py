"""The interface behind which a step is run eagerly, compiled, queued or vectorised."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch

from treadle.engine.forward import Forward
from treadle.engine.step import Step, StepResult
from treadle.protocols import Stateful

Tier = Literal["step", "model", "regions", "eager"]  # The highest first.
CompileSetting = bool | Literal["auto"]
Compute = Callable[[Any], Any]


class StepRunner(Stateful):
    """Runs a fit's updates. This one calls the step eagerly.

    Attributes:
        step: The step whose loss and outputs the loop reports.
        steps: All steps that an update may run.
        phase: The name of the step that ran last, if there are several.
    """

    phase: str | None = None

    def __init__(self, step: Step) -> None:
        self.step, self.steps = step, [step]

    @property
    def tier(self) -> Tier:
        """How much of the step is compiled."""
        return "eager"

    def update(self, window: list[Any], disturbed: bool, new_epoch: bool = False) -> StepResult:
        """Make one update. `disturbed` says that the user's code has run since the last one."""
        self.step.follow_param_groups()
        self.step.accumulation.check_loss(window, False, new_epoch)
        return self.step.update(window)

    def rebuild(self, make: Callable[[Step], "StepRunner"]) -> "StepRunner":
        """Return a new runner of the same steps, each run by what `make` returns for it."""
        return make(self.step)

    def run_ahead(self) -> bool:
        """Take over some of the loop's `quiet_steps`, and return whether it did."""
        return False

    def plan(self, updates: int) -> None:
        """After an eager update, learn how many the trainer will have made in all."""

    def explain(self) -> str:
        """Say how the updates are run, and why."""
        return "eager: compile=False" + self.step.accumulation.explain()

    def state_dict(self) -> dict[str, Any]:
        return {"tiers": {}, "accumulation": self.step.accumulation.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "accumulation" in state:  # A resume with other settings leaves it out.
            self.step.accumulation.load_state_dict(state["accumulation"])


class RunnerWrapper(StepRunner):
    """A runner that leaves all but `run_ahead` to another."""

    def __init__(self, inner: StepRunner) -> None:
        self.inner, self.step, self.steps = inner, inner.step, inner.steps

    @property
    def tier(self) -> Tier:
        return self.inner.tier

    def update(self, window: list[Any], disturbed: bool, new_epoch: bool = False) -> StepResult:
        return self.inner.update(window, disturbed, new_epoch)

    def rebuild(self, make: Callable[[Step], StepRunner]) -> StepRunner:
        return self.inner.rebuild(make)

    def plan(self, updates: int) -> None:
        self.inner.plan(updates)

    def explain(self) -> str:
        return self.inner.explain()

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner.load_state_dict(state)


@dataclass
class Runners:
    """Makes a trainer's runners, and keeps what they share. `replace` gives one that shares none.

    Attributes:
        setting: The trainer's `compile`.
    """

    setting: CompileSetting = False

    def for_step(self, step: Step) -> StepRunner:
        """Return the runner of a fit's updates."""
        return StepRunner(step)

    def for_evaluation(
        self, compute: Compute, forward: Forward, stage: str, batches: int | None, passes: int,
        undisturbed: bool,
    ) -> Compute:  # fmt: skip
        """Return what to call in place of `compute` for each batch of one pass over a set.

        Args:
            batches: Those of the pass, if that is known.
            passes: How many passes over the set are planned.
            undisturbed: Whether the batches are alike, and no user code runs between them.
        """
        return compute


@cache
def warm_allocator() -> None:
    """Allocate and free one large block.

    A step frees all its buffers by its end. glibc returns them to the system, to be faulted in
    again at the next step, unless it has once seen a block this large.
    """
    torch.empty(30_000_000, dtype=torch.uint8, device="cpu")
