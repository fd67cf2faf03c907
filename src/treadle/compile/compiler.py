"""`Compiler`: makes a trainer's compiled runners for training and for evaluation."""

from dataclasses import dataclass, field

from treadle.compile.evaluation import CompiledPass, may_compile
from treadle.compile.program import Programs
from treadle.compile.tiers import CompiledRunner
from treadle.engine.forward import Forward
from treadle.engine.runner import Compute, Runners, StepRunner
from treadle.engine.step import Step


@dataclass
class Compiler(Runners):
    """Keeps compiled programs from one fit or evaluation to the next."""

    programs: Programs = field(default_factory=dict, init=False)

    def for_step(self, step: Step) -> StepRunner:
        if self.setting is False:
            return StepRunner(step)
        return CompiledRunner(step, self.setting, self.programs)

    def for_evaluation(
        self, compute: Compute, forward: Forward, stage: str, batches: int | None, passes: int,
        undisturbed: bool,
    ) -> Compute:  # fmt: skip
        if not may_compile(self.setting, forward.model, batches, passes):
            return compute
        return CompiledPass(
            compute, forward, stage, batches, passes, undisturbed, self.setting, self.programs
        )
