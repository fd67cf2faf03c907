"""Choose how much of the step is compiled, and fall back when a model cannot be."""

import logging
from collections.abc import Callable
from typing import Any, Literal

import torch

from treadle import internals
from treadle.compile.backends.inductor import CannotCompile, KeepsChanging, device_obstacle
from treadle.compile.dynamic_shapes import ShapePolicy
from treadle.compile.program import Program, verified
from treadle.engine.allocator import warm_allocator
from treadle.engine.step import Step, StepResult
from treadle.errors import TreadleError
from treadle.nested import leaves
from treadle.optim.functional import place_counts
from treadle.optim.overflow import overflow_risk
from treadle.protocols import Stateful

Tier = Literal["step", "model", "eager"]
CompileSetting = bool | Literal["auto"]
# Compiled stages, or the reason why one could not be. The trainer keeps them between fits.
Programs = dict[tuple[Any, ...], Program | CannotCompile]

TITLES = {
    "step": "whole step compiled",
    "model": "model and loss compiled, eager optimizer",
    "eager": "eager",
}
log = logging.getLogger("treadle")


class CompiledRunner(Stateful):
    """Runs a fit's updates in the fastest tier that is right for them.

    The first update is always eager. It makes the optimizer's state and any lazy parameters,
    shows how much work an update is, and meets bad input with a plain traceback.

    Attributes:
        break_even: Updates from which compiling pays; `None` until the first has been measured.
        pure: Whether the latest update was one program, with no effect on anything in Python.
    """

    _whole: tuple[str, ...] = ("update",)  # The stages that make up an update of one batch.

    def __init__(
        self, step: Step, setting: CompileSetting, device: torch.device, programs: Programs
    ) -> None:
        self._step = step
        self._setting = setting
        self._device = device
        self._programs = programs
        self._shapes = ShapePolicy()
        self.tier: Tier = "eager"
        self.break_even: int | None = None
        self._reason = "compile=False" if setting is False else "no update has been made yet"
        self._chosen = setting is False
        self._unused: set[str] = set()  # Parameters that an eager update gave no gradient.
        self._stages: tuple[str, ...] = ()
        self._repeat: Callable[[list[torch.Tensor]], StepResult] | None = None
        self._repeatable = False
        self._fell = self.pure = False
        self._in_use: set[Program] = set()
        step.runner = self._run
        warm_allocator()

    def explain(self) -> str:
        """Say which tier runs, why, and whether it has been verified."""
        return f"{TITLES[self.tier]}: {self._reason}{verified(self._in_use)}"

    def update(self, window: list[Any], disturbed: bool) -> StepResult:
        """Make one update. `disturbed`: the user's code has run since the last one."""
        try:
            return self._update(window, disturbed)
        except RuntimeError as error:
            if self.tier == "eager" or isinstance(error, TreadleError):
                raise
            failure = error
        self._step.replay(window)  # A kernel's error says little, and the eager one says where.
        raise failure

    def _update(self, window: list[Any], disturbed: bool) -> StepResult:
        step = self._step
        if self._repeat is not None and not disturbed and step.traceable is not None:
            tensors = leaves(window[0])
            if self._shapes.admits(tensors):
                step.traceable.read_groups()
                try:
                    return self._repeat(tensors)
                except CannotCompile:
                    pass  # The program raises it again below.
        self._repeat, self.pure = None, False
        # Kept outputs go to metrics, which may be the user's code.
        self._repeatable = not disturbed and not step.keep_outputs
        if sum(len(group["params"]) for group in step.optimizer.param_groups) != len(step.names):
            step.refresh_parameters()
        unready = self._prepare()
        report: StepResult = self._run(step.update, window)
        if self._fell:  # One line, even for a fall through two tiers.
            self._fell = False
            log.warning("treadle: %s", self.explain())
        if unready and report.numbers[0]:
            self._unused = self._refresh()
        return report

    def consider(self, planned: int) -> None:
        """Choose a tier, if `planned` updates in all make it time to."""
        if self._chosen or self.break_even is None:
            return
        if self._setting == "auto" and planned < self.break_even:
            self._reason = (
                f"compile='auto', and compiling pays from about {self.break_even:,} updates on, "
                f"but {planned:,} are planned"
            )
            return
        self._chosen = True
        self.tier, self._reason = "step", "compile=True"
        if self._setting == "auto":
            self._reason = (
                f"compile='auto', and compiling pays from about {self.break_even:,} updates on"
            )
        if obstacle := device_obstacle(self._device):
            self._fall("eager", obstacle)
        elif self._step.traceable is None:
            optimizer = self._step.optimizer
            lacks = f"{type(optimizer).__name__} has no update rule that can be traced"
            self._fall("model", overflow_risk(optimizer) or lacks)

    def _prepare(self) -> bool:
        """Set the stages to compile in this update. Tells if the optimizer lacks some state."""
        step = self._step
        if self.tier == "step" and internals.has_step_hooks(step.optimizer):
            self._fall("model", "the optimizer has step hooks")
        if self.tier == "step" and any(map(internals.has_gradient_hooks, step.parameters.values())):
            self._fall("model", "a parameter has a gradient hook")
        if self.tier == "step" and not self._refresh() <= self._unused:
            self._stages = ()
            return True
        if self.tier == "step" and self._device.type != "cpu":
            place_counts(step.optimizer, self._device)
        self._set_stages()
        return not self._chosen and self.break_even is None

    def _refresh(self) -> set[str]:
        traceable = self._step.traceable
        if traceable is None:
            return set()
        unready = traceable.refresh(self._step.optimizer, self._step.names)
        traceable.read_groups()
        return unready

    def _set_stages(self) -> None:
        # With accumulation the model is compiled once, and not for each batch of the window.
        whole = self._whole if self._step.accumulate == 1 else ("measure", "apply")
        self._stages = {"step": whole, "model": ("predict_loss",), "eager": ()}[self.tier]

    def _run(self, stage: Callable[..., Any], *arguments: Any) -> Any:
        name = stage.__name__
        if name not in self._stages:
            if name == "measure" and not self._chosen:
                self._shapes.admits(leaves(arguments))
            return stage(*arguments)
        marked = arguments
        if name != "apply":
            if not self._shapes.admits(leaves(arguments)):
                return stage(*arguments)
            marked = self._shapes.marked(arguments)

        key = self._key(name)
        if key not in self._programs:
            self._programs[key] = Program(self._device, name != "predict_loss")
        program = self._programs[key]
        if isinstance(program, Program):
            try:
                repeatable = self._repeatable and name in self._whole
                result = program(stage, *marked, roots=self._roots, repeatable=repeatable)
            except CannotCompile as failure:
                program = self._programs[key] = type(failure)(str(failure))  # No traceback.
            else:
                self._in_use.add(program)
                self._repeat, program.repeat = program.repeat, None
                self.pure = program.pure and name == "update"
                return result
        if self._unused and name in ("update", "apply"):
            # It may be only that a parameter has its first gradient, and no state yet.
            self._stages = ()
            result = stage(*arguments)
            if (unused := self._refresh()) != self._unused:
                self._unused = unused
                del self._programs[key]
            else:
                self._fall("model", f"cannot compile: {program}")
            return result
        hopeless = self.tier == "model" or isinstance(program, KeepsChanging)
        self._fall("eager" if hopeless else "model", f"cannot compile: {program}")
        return stage(*arguments)

    def _roots(self) -> list[Any]:
        return [*self._step.forward.user_code(), self._step.optimizer, *self._step.transforms]

    def _key(self, stage: str) -> tuple[Any, ...]:
        """Tell apart the programs that would otherwise use up each other's recompiles."""
        step = self._step
        return (
            stage, self._shapes.pattern, id(step.forward.task), type(step.optimizer),
            tuple(map(type, step.transforms)), step.keep_outputs,
            tuple([parameter.requires_grad for parameter in step.parameters.values()]),
        )  # fmt: skip

    def _fall(self, tier: Tier, reason: str) -> None:
        if self.tier == "step" and self._step.traceable is not None:
            place_counts(self._step.optimizer, torch.device("cpu"))
        self.tier, self._reason = tier, reason
        self._in_use.clear()
        self._set_stages()
        self._fell = True

    def state_dict(self) -> dict[str, Any]:
        return {
            "tier": self.tier,
            "reason": self._reason,
            "chosen": self._chosen,
            "break_even": self.break_even,
            "unused": sorted(self._unused),
            "shapes": self._shapes.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.break_even, self._unused = state["break_even"], set(state["unused"])
        self._shapes.load_state_dict(state["shapes"])
        self._repeat = None
        if self._setting is not False and state["reason"] != "compile=False":
            self.tier, self._reason, self._chosen = state["tier"], state["reason"], state["chosen"]
