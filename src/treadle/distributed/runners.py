"""Compile a step on many ranks: in two stages, and in the same tier on all."""

from typing import Any, cast

from treadle.compile.compiler import Compiler
from treadle.compile.program import Programs
from treadle.compile.tiers import TITLES, CompiledRunner, Stage
from treadle.distributed import reducer
from treadle.distributed.gradient_sync import AllReduceSync
from treadle.engine.runner import CompileSetting, StepRunner
from treadle.engine.step import Step


class DDPCompiler(Compiler):
    """The runners of one of many ranks."""

    def for_step(self, step: Step) -> StepRunner:
        return DDPRunner(step, self.setting, self.programs)


class DDPRunner(CompiledRunner):
    """Compiles what comes before the all-reduce and what follows it as separate programs.

    The tiers round differently, so all ranks keep to the same one, or their weights would drift.
    """

    two_stage = True

    def __init__(self, step: Step, setting: CompileSetting, programs: Programs) -> None:
        super().__init__(step, setting, programs)
        self._sync = sync = cast(AllReduceSync, step.sync)
        sync.own_tier, sync.all_tiers = self._own_tier, self._agree
        if sync.batch_norm.forwards:
            self.obstacle = "synchronised BatchNorm calls collectives as it runs"
        self._agreed: tuple[Any, ...] = ()

    def stages(self) -> tuple[Stage, ...]:
        # DDP's hooks run only in autograd's backward pass, so that must stay out of the graph.
        # The graph is split at the buckets, so that their gradients are ready one after another.
        step, stages = self.step, super().stages()
        self.bucket_bytes = reducer.BUCKET_BYTES if self._sync.uses_ddp(step) else None
        if self.bucket_bytes and step.forward_backward in stages:
            return step.compute_loss, step.optimizer_step
        return stages

    def _own_tier(self) -> tuple[Any, ...] | None:
        """Return this rank's choice, if it has changed since the ranks last agreed."""
        present = self.tier, self.reason, self.break_even
        return None if present[::2] == self._agreed else present

    def _agree(self, choices: list[tuple[Any, ...] | None]) -> None:
        """Fall back to the lowest tier of any rank, and take rank 0's cost estimate."""
        for each in choices:
            tier, reason = each[:2] if each else (self._agreed[0], "another rank cannot compile")
            if list(TITLES).index(tier) > list(TITLES).index(self.tier):
                self.fall_back(tier, reason)
        if choices[0] is not None:
            self.break_even = choices[0][2]
        self._agreed = self.tier, self.break_even
