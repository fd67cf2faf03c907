"""The tiers of a step that many processes make together."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from treadle.compile.backends.inductor import CannotCompile
from treadle.compile.dynamic_shapes import VARIES
from treadle.compile.program import Program
from treadle.compile.tiers import TITLES, CompiledRunner
from treadle.distributed.strategies import ShardedLayout
from treadle.distributed.sync_batch_norm import replaced
from treadle.engine.parts import Parts
from treadle.engine.step import Step, StepResult
from treadle.nested import leaves


class DDPRunner(CompiledRunner):
    """Compiles what comes before the exchange and what follows it, apart.

    The tiers round differently, so all processes keep to one, or their weights would part.

    Attributes:
        obstacle: Why nothing can be compiled, if so.
    """

    obstacle: str | None = None
    _whole = ("measure", "apply")

    def __init__(self, step: Step, parts: Parts) -> None:
        super().__init__(step, parts.compile, parts.device, parts.programs)
        self._agreed: tuple[Any, ...] = ()
        self._repeats: dict[str, tuple[Any, Callable[[list[torch.Tensor]], Any]]] = {}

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

    def consider(self, planned: int) -> None:
        super().consider(planned)
        if self.obstacle is not None and self.tier != "eager":
            self._fall("eager", self.obstacle)

    def _update(self, window: list[Any], disturbed: bool) -> StepResult:
        step = self._step
        if disturbed or step.traceable is None or not self._repeating():
            self._repeats.clear()
            return super()._update(window, disturbed)
        step.traceable.read_groups()
        return step.update(window)

    def _repeating(self) -> bool:
        """Tell whether both programs may run without Dynamo's checks, as a whole step would."""
        return self.tier == "step" and len(self._repeats) == len(self._whole)

    def _run(self, stage: Callable[..., Any], *arguments: Any) -> Any:
        name = stage.__name__
        if name not in self._whole or self.tier != "step":
            return super()._run(stage, *arguments)
        tensors, first = leaves(arguments), arguments[0]
        form: Any = [tensor.shape for tensor in tensors]
        if name == "apply":  # Logs and outputs hold more than tensors.
            form = None if first.logs or first.outputs else (form, [*first.gradients], first.summed)
        if self._repeating():
            known, repeat = self._repeats[name]
            if form == known:
                try:
                    return repeat(tensors)
                except CannotCompile:
                    pass  # The program raises it again below.
            self._repeats.clear()
        result = super()._run(stage, *arguments)
        if self._repeat is not None and form is not None:
            self._repeats[name] = form, self._repeat
        else:
            self._repeats.clear()
        self._repeat = None
        return result


class FSDPRunner(DDPRunner):
    """Compiles each of FSDP's blocks. The transfers between them, and the optimizer, are eager."""

    def __init__(self, step: Step, parts: Parts, layout: ShardedLayout) -> None:
        step.traceable = None
        super().__init__(step, parts)
        self._layout = layout
        if not layout.blocks:
            self.obstacle = "FSDP compiles block by block, and the model has none"

    def update(self, window: list[Any], disturbed: bool) -> StepResult:
        if not isinstance(self._step.optimizer, torch.optim.Adam):  # No other fuses on slices.
            for group in self._step.optimizer.param_groups:
                group.update({"fused": False} if group.get("fused") else {})
        try:
            return self._update(window, disturbed)  # No replay: the others would take no part.
        finally:
            self._layout.reshard()

    def consider(self, planned: int) -> None:
        super().consider(planned)
        if self.tier == "model":
            self._reason = "FSDP transfers weights between its blocks, so each is compiled alone"

    def _run(self, stage: Callable[..., Any], *arguments: Any) -> Any:
        if stage.__name__ == "predict_loss":
            return self._layout.run(stage, *arguments)
        if stage.__name__ != "measure" or not self._shapes.admits(leaves(arguments)):
            return stage(*arguments)
        # Inside a block Dynamo would choose which sizes vary, by what this process has seen.
        if self.tier == "eager" or any(VARIES in shape for shape in self._shapes.pattern):
            return stage(*arguments)
        blocks = self._layout.blocks
        with replaced({block: partial(self._run_block, block, block.forward) for block in blocks}):
            return stage(*arguments)

    def _run_block(self, block: Any, forward: Any, *inputs: Any, **named: Any) -> Any:
        key = ("block", id(block), self._shapes.pattern)
        if key not in self._programs:
            self._programs[key] = Program(self._device, trace_gradients=False)
        program = self._programs[key]
        if isinstance(program, Program) and self.tier != "eager":
            try:
                self._in_use.add(program)
                return program(_call, forward, inputs, named, roots=lambda: [block])
            except CannotCompile as failure:
                self._fall("eager", f"cannot compile: {failure}")
        return forward(*inputs, **named)


def _call(forward: Callable[..., Any], inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return forward(*inputs, **named)
