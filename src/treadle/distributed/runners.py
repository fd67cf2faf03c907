"""The tiers of a step that many processes make together."""

from collections.abc import Callable
from typing import Any, cast

import torch

from treadle.compile.backends.inductor import CannotCompile
from treadle.compile.compiler import Compiler
from treadle.compile.program import Programs
from treadle.compile.tiers import TITLES, CompiledRunner
from treadle.distributed.gradient_sync import AllReduceSync
from treadle.engine.runner import CompileSetting, StepRunner
from treadle.engine.step import Step, StepResult
from treadle.nested import leaves


class DDPCompiler(Compiler):
    """The runners of one of many ranks."""

    def for_step(self, step: Step) -> StepRunner:
        return DDPRunner(step, self.setting, self.programs)


class DDPRunner(CompiledRunner):
    """Compiles what comes before the exchange and what follows it, apart.

    The tiers round differently, so all processes keep to one, or their weights would part.

    Attributes:
        obstacle: Why nothing can be compiled, if so.
    """

    def __init__(self, step: Step, setting: CompileSetting, programs: Programs) -> None:
        super().__init__(step, setting, programs)
        self._whole = step.forward_backward, step.optimizer_step
        sync = cast(AllReduceSync, step.sync)
        sync.own_tier, sync.all_tiers = self.news, self.hear
        self.obstacle: str | None = None
        if sync.batch_norm.forwards:
            self.obstacle = "synchronised BatchNorm talks to the other processes as it runs"
        self._agreed: tuple[Any, ...] = ()
        self._repeats: dict[Any, tuple[Any, Callable[[list[torch.Tensor]], Any]]] = {}

    def news(self) -> tuple[Any, ...] | None:
        """Give this process's choice, if it has changed since all last heard each other's."""
        present = self.tier, self._reason, self.break_even
        return None if present[::2] == self._agreed else present

    def hear(self, news: list[tuple[Any, ...] | None]) -> None:
        """Fall to the lowest tier of any process, and take the main one's estimate of the work."""
        for each in news:
            tier, reason = each[:2] if each else (self._agreed[0], "another process cannot compile")
            if list(TITLES).index(tier) > list(TITLES).index(self.tier):
                self._fall(tier, reason)
        if news[0] is not None:
            self.break_even = news[0][2]
        self._agreed = self.tier, self.break_even

    def plan(self, updates: int) -> None:
        super().plan(updates)
        if self.obstacle is not None and self.tier != "eager":
            self._fall("eager", self.obstacle)

    def _update(self, window: list[Any], disturbed: bool) -> StepResult:
        step = self.step
        if disturbed or step.traceable is None or not self._repeating():
            self._repeats.clear()
            return super()._update(window, disturbed)
        step.traceable.read_groups()
        return step.update(window)

    def _repeating(self) -> bool:
        """Tell whether both programs may run without Dynamo's checks, as a whole step would."""
        return self.tier == "step" and len(self._repeats) == len(self._whole)

    def _run(self, stage: Callable[..., Any], *arguments: Any) -> Any:
        if stage not in self._whole or self.tier != "step":
            return super()._run(stage, *arguments)
        tensors, first = leaves(arguments), arguments[0]
        form: Any = [tensor.shape for tensor in tensors]
        if stage == self.step.optimizer_step:  # Logs and outputs hold more than tensors.
            form = None if first.logs or first.outputs else (form, [*first.gradients], first.summed)
        if self._repeating():
            known, repeat = self._repeats[stage]
            if form == known:
                try:
                    return repeat(tensors)
                except CannotCompile:
                    pass  # The program raises it again below.
            self._repeats.clear()
        result = super()._run(stage, *arguments)
        if self._repeat is not None and form is not None:
            self._repeats[stage] = form, self._repeat
        else:
            self._repeats.clear()
        self._repeat = None
        return result
