"""Choose how much of the step is compiled, and fall back when a model cannot be."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from treadle import internals
from treadle.compile import cost_model
from treadle.compile.backends.inductor import CannotCompile, KeepsChanging, device_obstacle
from treadle.compile.dynamic_shapes import ShapePolicy
from treadle.compile.program import Program, Programs, verified
from treadle.engine.runner import CompileSetting, StepRunner, Tier
from treadle.engine.step import Step, StepResult
from treadle.errors import TreadleError
from treadle.nested import leaves
from treadle.optim.functional import place_counts
from treadle.optim.overflow import overflow_risk
from treadle.protocols import Output

Stage = Callable[..., Any]
TITLES = {
    "step": "whole step compiled",
    "model": "model and loss compiled, eager optimizer",
    "eager": "eager",
}
log = logging.getLogger("treadle")


class CompiledRunner(StepRunner):
    """Runs a fit's updates in the fastest tier that is right for them.

    The first update is always eager. It makes the optimizer's state and any lazy parameters,
    shows how much work an update is, and meets bad input with a plain traceback.

    Attributes:
        break_even: Updates from which compiling pays; `None` until the first has been measured.
        pure: Whether the latest update was one program, with no effect on anything in Python.
    """

    def __init__(self, step: Step, setting: CompileSetting, programs: Programs) -> None:
        super().__init__(step)
        self._whole: tuple[Stage, ...] = (step.update,)  # The stages of an update of one batch.
        self._setting = setting
        self._device = step.device
        self._programs = programs
        self._shapes = ShapePolicy()
        self._tier: Tier = "eager"
        self.break_even: int | None = None
        self._reason = "compile=False" if setting is False else "no update has been made yet"
        self._chosen = setting is False
        self._unused: set[str] = set()  # Parameters that an eager update gave no gradient.
        self._stages: tuple[Stage, ...] = ()
        self._repeat: Callable[[list[torch.Tensor]], StepResult] | None = None
        self._repeatable = False
        self._fell = self.pure = False
        self._in_use: set[Program] = set()
        step.dispatch = self._run
        if setting is not False:
            step.forward_hooks.append(self._estimate)

    @property
    def tier(self) -> Tier:
        return self._tier

    def _estimate(self, output: Output) -> None:
        if self.break_even is None:
            self.break_even = cost_model.break_even(output.loss, self.step.accumulate)

    def explain(self) -> str:
        tier = f"{TITLES[self._tier]}: {self._reason}{verified(self._in_use)}"
        return tier + self.step.accumulation.explain()

    def update(self, window: list[Any], disturbed: bool, new_epoch: bool = False) -> StepResult:
        disturbed |= self.step.accumulation.check_loss(window, self._tier != "eager", new_epoch)
        try:
            return self._update(window, disturbed)
        except RuntimeError as error:
            if self._tier == "eager" or isinstance(error, TreadleError):
                raise
            failure = error
        self._raise_eagerly(window)
        raise failure

    def _raise_eagerly(self, window: list[Any]) -> None:
        """A kernel's error says little, and the eager one says where."""
        saved = self.step.buffers.save()
        try:
            for batch in window:
                self.step.forward(batch, True)
        finally:
            self.step.buffers.restore(saved)

    def _update(self, window: list[Any], disturbed: bool) -> StepResult:
        step = self.step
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
        step.follow_param_groups()
        unready = self._prepare()
        report: StepResult = self._run(step.update, window)
        if self._fell:  # One line, even for a fall through two tiers.
            self._fell = False
            log.warning("treadle: %s", self.explain())
        if unready and report.numbers[0]:
            self._unused = self._refresh()
        return report

    def plan(self, updates: int) -> None:
        if self._chosen or self.break_even is None:
            return
        if self._setting == "auto" and updates < self.break_even:
            self._reason = (
                f"compile='auto', and compiling pays from about {self.break_even:,} updates on, "
                f"but {updates:,} are planned"
            )
            return
        self._chosen = True
        self._tier, self._reason = "step", "compile=True"
        if self._setting == "auto":
            self._reason = (
                f"compile='auto', and compiling pays from about {self.break_even:,} updates on"
            )
        if obstacle := device_obstacle(self._device):
            self._fall("eager", obstacle)
        elif self.step.traceable is None:
            optimizer = self.step.optimizer
            lacks = f"{type(optimizer).__name__} has no update rule that can be traced"
            self._fall("model", overflow_risk(optimizer) or lacks)

    def _prepare(self) -> bool:
        """Set the stages to compile in this update. Tells if the optimizer lacks some state."""
        step = self.step
        if self._tier == "step" and internals.has_step_hooks(step.optimizer):
            self._fall("model", "the optimizer has step hooks")
        if self._tier == "step" and any(
            map(internals.has_gradient_hooks, step.parameters.values())
        ):
            self._fall("model", "a parameter has a gradient hook")
        if self._tier == "step" and not self._refresh() <= self._unused:
            self._stages = ()
            return True
        if self._tier == "step" and self._device.type != "cpu":
            place_counts(step.optimizer, self._device)
        self._set_stages()
        return not self._chosen and self.break_even is None

    def _refresh(self) -> set[str]:
        traceable = self.step.traceable
        if traceable is None:
            return set()
        unready = traceable.refresh(self.step.optimizer, self.step.names)
        traceable.read_groups()
        return unready

    def _set_stages(self) -> None:
        # With accumulation the model is compiled once, and not for each batch of the window.
        step = self.step
        whole = (
            self._whole if step.accumulate == 1 else (step.forward_backward, step.optimizer_step)
        )
        self._stages = {"step": whole, "model": (step.compute_loss,), "eager": ()}[self._tier]

    def _run(self, stage: Stage, *arguments: Any) -> Any:
        step = self.step
        if stage not in self._stages:
            if not self._chosen and stage == step.forward_backward:
                self._shapes.admits(leaves(arguments))
            return stage(*arguments)
        marked = arguments
        if stage != step.optimizer_step:
            if not self._shapes.admits(leaves(arguments)):
                return stage(*arguments)
            marked = self._shapes.marked(arguments)

        key = self._key(stage)
        if key not in self._programs:
            self._programs[key] = Program(self._device, stage != step.compute_loss)
        program = self._programs[key]
        if isinstance(program, Program):
            try:
                repeatable = self._repeatable and stage in self._whole
                result = program(stage, *marked, roots=self._roots, repeatable=repeatable)
            except CannotCompile as failure:
                program = self._programs[key] = type(failure)(str(failure))  # No traceback.
            else:
                self._in_use.add(program)
                self._repeat, program.repeat = program.repeat, None
                self.pure = program.pure and stage == step.update
                return result
        if self._unused and stage in (step.update, step.optimizer_step):
            # It may be only that a parameter has its first gradient, and no state yet.
            self._stages = ()
            result = stage(*arguments)
            if (unused := self._refresh()) != self._unused:
                self._unused = unused
                del self._programs[key]
            else:
                self._fall("model", f"cannot compile: {program}")
            return result
        hopeless = self._tier == "model" or isinstance(program, KeepsChanging)
        self._fall("eager" if hopeless else "model", f"cannot compile: {program}")
        return stage(*arguments)

    def _roots(self) -> list[Any]:
        return [*self.step.forward.user_code(), self.step.optimizer, *self.step.transforms]

    def _key(self, stage: Any) -> tuple[Any, ...]:
        """Tell apart the programs that would otherwise use up each other's recompiles."""
        step = self.step
        return (
            stage.__func__, self._shapes.pattern, id(step.forward.task), type(step.optimizer),
            tuple(map(type, step.transforms)), step.keep_outputs,
            tuple([parameter.requires_grad for parameter in step.parameters.values()]),
        )  # fmt: skip

    def _fall(self, tier: Tier, reason: str) -> None:
        if self._tier == "step" and self.step.traceable is not None:
            place_counts(self.step.optimizer, torch.device("cpu"))
        self._tier, self._reason = tier, reason
        self._in_use.clear()
        self._set_stages()
        self._fell = True

    def state_dict(self) -> dict[str, Any]:
        tiers = {
            "tier": self._tier,
            "reason": self._reason,
            "chosen": self._chosen,
            "break_even": self.break_even,
            "unused": sorted(self._unused),
            "shapes": self._shapes.state_dict(),
        }
        return super().state_dict() | {"tiers": tiers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._repeat = None
        if not (own := state.get("tiers")):  # It is an eager runner's.
            return
        self.break_even, self._unused = own["break_even"], set(own["unused"])
        if not state.get("resharded"):  # Otherwise this rank's batches are now of another size.
            self._shapes.load_state_dict(own["shapes"])
        if self._setting is not False and own["reason"] != "compile=False":
            self._tier, self._reason, self._chosen = own["tier"], own["reason"], own["chosen"]
