"""Compile the forward passes of evaluation and prediction, where that is asked for or pays."""

import logging
import math
from typing import Any

from torch import nn

from treadle.compile import cost_model
from treadle.compile.dynamic_shapes import ShapePolicy
from treadle.compile.errors import CannotCompile, Mismatch
from treadle.compile.function import CompiledFunction
from treadle.compile.program import Programs
from treadle.engine.forward import Forward
from treadle.engine.runner import CompileSetting, Compute
from treadle.internals import all_modules, has_forward_hooks
from treadle.nested import leaves

# A pass of fewer batches is eager even with compile=True.
LEAST_BATCHES = 16
# Under "auto", the cost model is not even asked about fewer batches than this in all.
LEAST_ESTIMATED = 1000

log = logging.getLogger("treadle")


def may_compile(setting: CompileSetting, model: nn.Module, count: int | None, passes: int) -> bool:
    """Return whether so many passes of `count` batches could be worth compiling."""
    if setting is False:
        return False
    if count is not None and (
        count < LEAST_BATCHES or (setting == "auto" and count * passes < LEAST_ESTIMATED)
    ):
        return False
    return not any(map(_must_stay_eager, all_modules(model)))


def _must_stay_eager(module: nn.Module) -> bool:
    # Such an nn.TransformerEncoder gives zeros at padded positions, but not once compiled.
    skips_padding = vars(module).get("use_nested_tensor", False)
    # Outside training, a hook is nearly always there to collect something.
    return skips_padding or has_forward_hooks(module)


class CompiledPass:
    """Computes the batches of one pass, through a program once that is due.

    Which batches are compiled follows from this pass alone, and never from the programs that
    earlier ones left. So a set scores the same each time, in a resumed run as in an unbroken one.
    The first batch is eager: a task learns from it, and bad input gets a plain traceback.

    Args:
        count: The batches in the pass. If that is unknown, those seen so far stand for it.
        undisturbed: Whether the batches are alike, and none of the user's code runs between them.
    """

    def __init__(
        self,
        compute: Compute,
        forward: Forward,
        stage: str,
        count: int | None,
        passes: int,
        undisturbed: bool,
        setting: CompileSetting,
        programs: Programs,
    ) -> None:
        self._forward, self._stage, self._count, self._passes = forward, stage, count, passes
        self._assume = True if undisturbed else None
        self._seen = 0
        self._break_even = 0.0 if setting is True else math.inf
        self._shapes = ShapePolicy()
        roots = [*forward.user_code(), *forward.prediction_transforms]
        key = stage, id(forward.task), tuple(map(type, forward.transforms))
        # Code that adds to a list would run a few batches compiled, in a process's first pass.
        options = {"may_collect": False}
        device = forward.precision.device
        self._compiled = CompiledFunction(
            compute, device, roots.copy, programs, lambda: key, self._shapes, options
        )

    def __call__(self, batch: Any) -> Any:
        compiled, eager = self._compiled, self._compiled.function
        self._seen += 1
        if compiled.unguarded is None and not self._shapes.admits(leaves(batch)):
            return eager(batch)
        if compiled.unguarded is not None or self._is_due():
            try:
                return compiled(batch, assume=self._assume)
            except Mismatch as mismatch:
                log.warning("treadle: %s runs eagerly: %s", self._stage, mismatch)
            except (CannotCompile, RuntimeError, IndexError):
                pass  # A kernel's error says little, and the eager one says where.
        if self._break_even == math.inf and self._planned() >= LEAST_ESTIMATED:
            result, work = cost_model.run_counting(eager, batch)
            self._break_even = cost_model.break_even(work, compiled.device)
            return result
        return eager(batch)

    def _is_due(self) -> bool:
        forward = self._forward
        # Only an eager call settles how the loss is weighted.
        settled = self._compiled.function is not forward or forward.evaluation.rule.settled
        return self._seen > 1 and settled and self._planned() >= self._break_even

    def _planned(self) -> int:
        """Count the batches that a program would run: less than none, if the pass is short."""
        count = self._count or self._seen
        return count * self._passes if count >= LEAST_BATCHES else -1
