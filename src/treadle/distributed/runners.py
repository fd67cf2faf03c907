"""The tiers of a step that many processes make together."""

from typing import Any, cast

from treadle.compile.compiler import Compiler
from treadle.compile.program import Programs
from treadle.compile.tiers import TITLES, CompiledRunner
from treadle.distributed.gradient_sync import AllReduceSync
from treadle.engine.runner import CompileSetting, StepRunner
from treadle.engine.step import Step


class DDPCompiler(Compiler):
    """The runners of one of many ranks."""

    def for_step(self, step: Step) -> StepRunner:
        return DDPRunner(step, self.setting, self.programs)


class DDPRunner(CompiledRunner):
    """Compiles what comes before the exchange and what follows it, apart.

    The tiers round differently, so all processes keep to one, or their weights would part.
    """

    two_stage = True

    def __init__(self, step: Step, setting: CompileSetting, programs: Programs) -> None:
        super().__init__(step, setting, programs)
        sync = cast(AllReduceSync, step.sync)
        sync.own_tier, sync.all_tiers = self.news, self.hear
        if sync.batch_norm.forwards:
            self.obstacle = "synchronised BatchNorm talks to the other processes as it runs"
        self._agreed: tuple[Any, ...] = ()

    def news(self) -> tuple[Any, ...] | None:
        """Give this process's choice, if it has changed since all last heard each other's."""
        present = self.tier, self.reason, self.break_even
        return None if present[::2] == self._agreed else present

    def hear(self, news: list[tuple[Any, ...] | None]) -> None:
        """Fall to the lowest tier of any process, and take the main one's estimate of the work."""
        for each in news:
            tier, reason = each[:2] if each else (self._agreed[0], "another process cannot compile")
            if list(TITLES).index(tier) > list(TITLES).index(self.tier):
                self.fall_back(tier, reason)
        if news[0] is not None:
            self.break_even = news[0][2]
        self._agreed = self.tier, self.break_even
