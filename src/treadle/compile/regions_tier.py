"""The tier of a step with graph breaks: the model's regions, and the optimizer by itself."""

import logging
from collections.abc import Callable
from typing import Any

from treadle import internals
from treadle.compile import cost_model
from treadle.compile.errors import CannotCompile, Mismatch
from treadle.compile.function import CompiledFunction, verified
from treadle.compile.program import Programs, Stage
from treadle.compile.regions import Regions
from treadle.engine.gradients import BatchGradients
from treadle.engine.rollback import Saved, with_task
from treadle.engine.runner import CompileSetting
from treadle.engine.step import Step, StepResult
from treadle.protocols import Stateful

TITLE = "compiled between graph breaks"
log = logging.getLogger("treadle")


class RegionsTier(Stateful):
    """Runs `compute_loss` in regions, and `optimizer_step` compiled, each where that pays.

    Args:
        compile: Returns the compiled function of a stage.
        refresh: Reads the optimizer, and names the trainable parameters that have no state yet.

    Attributes:
        pays: Whether enough updates are planned for this tier.
    """

    def __init__(
        self, step: Step, programs: Programs, compile: Callable[[Stage], CompiledFunction],
        refresh: Callable[[], set[str]],
    ) -> None:  # fmt: skip
        self._step, self._programs, self._refresh = step, programs, refresh
        self._optimizer = compile(step.optimizer_step)
        self._regions: Regions | None = None  # It lists the modules, so is made as late as can be.
        self.pays, self._optimizer_pays = True, False

    @property
    def idle(self) -> bool:
        """Whether the model has turned out to have no region that is worth compiling."""
        return self._regions is not None and self._regions.idle

    @property
    def obstacle(self) -> str | None:
        """Why nothing can be compiled, if a region has shown that."""
        return self._regions.obstacle if self._regions else None

    def plan(self, setting: CompileSetting, break_even: int, updates: int) -> None:
        """Decide what so many updates would repay."""
        self.pays = cost_model.regions_pay(setting, break_even, updates)
        self._optimizer_pays = cost_model.optimizer_pays(setting, self._step, updates)

    def compiles(self, stage: Stage) -> bool:
        """Return whether to call this stage through `run`."""
        step = self._step
        if stage == step.optimizer_step:  # Ranks do not agree on this, and must round alike.
            alone = step.sync.group.world_size == 1
            return self._optimizer_pays and alone and step.traceable is not None
        return stage == step.compute_loss and not self.idle

    def run(self, stage: Stage, *arguments: Any) -> Any:
        """Call a stage that this tier `compiles`."""
        if stage == self._step.optimizer_step:
            return self._step_optimizer(*arguments)
        with self._model_regions().active():
            return stage(*arguments)

    def _model_regions(self) -> Regions:
        step, forward = self._step, self._step.forward
        if self._regions is None:
            model = with_task(forward.model, forward.task)
            self._regions = Regions(model, step.device, self._programs)
        return self._regions

    def _step_optimizer(self, batch: BatchGradients, saved: Saved) -> StepResult:
        """A branch may leave any parameters out, so the program is only for updates of them all."""
        step, unready = self._step, self._refresh()
        ready = {name for name, each in step.parameters.items() if each.requires_grad} - unready
        if batch.gradients.keys() == ready and not internals.has_step_hooks(step.optimizer):
            try:  # What eager code has logged may be of another kind each time.
                result = self._optimizer(batch._replace(logs={}, outputs=[], captured=None), saved)
                return StepResult(result.numbers, batch.summed, batch.logs, batch.outputs)
            except CannotCompile as failure:
                level = logging.WARNING if isinstance(failure, Mismatch) else logging.INFO
                log.log(level, "treadle: the optimizer runs eagerly: %s", failure)
                self._optimizer_pays, self._optimizer.program = False, None
        return step.optimizer_step(batch, saved)

    def explain(self, reason: str) -> str:
        """Say what is compiled, given the reason for the fallback to this tier."""
        title, regions = TITLE, self._regions.functions if self._regions else []
        if regions:
            title += f", in {len(regions)} region{'s' * (len(regions) > 1)}"
        elif self.idle:
            title = title if self._optimizer.program else "eager"
            reason += "; no part of the model is worth compiling by itself"
        if self._optimizer.program:
            title += " (the optimizer is compiled)"
        return f"{title}: {reason}{verified([self._optimizer, *regions])}"

    def state_dict(self) -> dict[str, Any]:
        paying = {"regions_pay": self.pays, "optimizer_pays": self._optimizer_pays}
        return paying | {"regions": self._regions and self._regions.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pays = state.get("regions_pay", True)
        self._optimizer_pays = state.get("optimizer_pays", False)
        if state.get("regions"):
            self._model_regions().load_state_dict(state["regions"])
