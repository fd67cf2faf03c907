"""One pass of the model over a set, outside training: compiled, where that is asked for or pays."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from treadle.compile.backends.inductor import CannotCompile, device_obstacle
from treadle.compile.dynamic_shapes import ShapePolicy
from treadle.compile.program import Program, Programs
from treadle.compile.verification import Mismatch
from treadle.engine.forward import Forward
from treadle.engine.runner import CompileSetting, Compute
from treadle.internals import Work, all_modules, has_forward_hooks
from treadle.nested import leaves

# A pass of fewer batches is eager even with compile=True.
LEAST_BATCHES = 16
# Under "auto", fewer batches than this are not even weighed.
LEAST_WEIGHED = 1000
# Seconds, as in `payoff`, for a forward pass alone: saved for each operation and each element.
SAVED = {"cpu": (3e-6, 2e-10), "accelerator": (1e-5, 2e-12)}
COMPILE_BASE = 12.0
COMPILE_PER_OPERATION = 0.1

log = logging.getLogger("treadle")


def may_compile(setting: CompileSetting, model: nn.Module, count: int | None, passes: int) -> bool:
    """Return whether so many passes of `count` batches could be worth compiling."""
    if setting is False:
        return False
    if count is not None and (
        count < LEAST_BATCHES or (setting == "auto" and count * passes < LEAST_WEIGHED)
    ):
        return False
    return not any(map(_must_stay_eager, all_modules(model)))


def _must_stay_eager(module: nn.Module) -> bool:
    # Such an nn.TransformerEncoder gives zeros at padded places, but not once it is compiled.
    skips_padding = vars(module).get("use_nested_tensor", False)
    # Outside training, a hook is nearly always there to collect something.
    return skips_padding or has_forward_hooks(module)


class CompiledPass:
    """Computes the batches of one pass, through a program once that is due.

    Which batches are compiled follows from this pass alone, and never from the programs that
    earlier ones left. So a set scores the same each time, in a resumed run as in an unbroken one.
    The first batch is eager: a task learns from it, and bad input meets a plain traceback.

    Args:
        count: The batches in the pass. If that is unknown, those seen so far stand for it.
        calm: Whether the batches are alike, and none of the user's code runs between them.
    """

    def __init__(
        self,
        compute: Compute,
        forward: Forward,
        stage: str,
        count: int | None,
        passes: int,
        calm: bool,
        setting: CompileSetting,
        programs: Programs,
    ) -> None:
        self._compute, self._forward, self._stage = compute, forward, stage
        self._programs, self._device = programs, forward.precision.device
        self._roots = [*forward.user_code(), *forward.prediction_transforms]
        self._count, self._passes, self._calm = count, passes, calm
        self._shapes = ShapePolicy()
        self._seen = 0
        self._break_even = 0.0 if setting is True else math.inf
        self._repeat: Callable[[list[torch.Tensor]], Any] | None = None

    def __call__(self, batch: Any) -> Any:
        tensors = leaves(batch)
        self._seen += 1
        if not self._shapes.admits(tensors):
            return self._compute(batch)
        try:
            if self._repeat is not None:
                return self._repeat(tensors)
            # Only an eager call settles how the loss is weighted.
            settled = self._compute is not self._forward or self._forward.evaluation.rule.settled
            due = self._seen > 1 and settled and self._planned() >= self._break_even
            if due and (program := self._program()):
                marked = self._shapes.marked(batch)
                result = program(
                    self._compute, marked, roots=self._roots.copy, repeatable=self._calm
                )
                self._repeat, program.repeat = program.repeat, None
                return result
        except CannotCompile as failure:
            self._programs[self._key()] = CannotCompile(str(failure))  # No traceback.
            self._repeat = None
            if isinstance(failure, Mismatch):
                log.warning("treadle: %s runs eagerly: %s", self._stage, failure)
        except (RuntimeError, IndexError):
            pass  # A kernel's error says little, and the eager one says where.
        if self._break_even == math.inf and self._planned() >= LEAST_WEIGHED:
            return self._weigh(batch)
        return self._compute(batch)

    def _planned(self) -> int:
        """Count the batches that a program would serve: less than none, if the pass is short."""
        count = self._count or self._seen
        return count * self._passes if count >= LEAST_BATCHES else -1

    def _weigh(self, batch: Any) -> Any:
        """Compute a batch eagerly, and see from its work how many would repay a compile."""
        with torch.compiler.set_stance("force_eager"), Work() as work:
            result = self._compute(batch)
        operations, on_cpu = max(work.operations, 1), self._device.type == "cpu"
        per_operation, per_element = SAVED["cpu" if on_cpu else "accelerator"]
        saved = operations * per_operation + work.elements * per_element
        self._break_even = (COMPILE_BASE + operations * COMPILE_PER_OPERATION) / saved
        return result

    def _key(self) -> tuple[Any, ...]:
        """Tell apart the programs that would otherwise use up each other's recompiles."""
        transforms = tuple(map(type, self._forward.transforms))
        return self._stage, self._shapes.pattern, id(self._forward.task), transforms

    def _program(self) -> Program | None:
        programs, device, key = self._programs, self._device, self._key()
        if key not in programs:
            able = device_obstacle(device) is None
            # Code that adds to a list would run a few batches compiled, in a process's first pass.
            programs[key] = Program(device, True, may_collect=False) if able else CannotCompile()
        program = programs[key]
        return program if isinstance(program, Program) else None
