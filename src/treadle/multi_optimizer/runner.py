"""A step of several phases: each is a `Step` in a tier of its own, and all stand or fall as one."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from treadle.compile import cost_model
from treadle.compile.tiers import CompiledRunner, Tier
from treadle.engine.events import overriding
from treadle.engine.forward import Forward
from treadle.engine.parts import Parts
from treadle.engine.step import Gradients, Step, StepResult
from treadle.errors import SettingError
from treadle.internals.tracing import is_tracing
from treadle.multi_optimizer.optimizer import Combined, phase_parameters, task_parameters
from treadle.nested import leaves
from treadle.optim.groups import held_by
from treadle.protocols import Output, Stateful


def has_phases(parts: Parts) -> bool:
    """Tell whether the task has phases, refusing an optimizer that was built for another."""
    phases, optimizer = getattr(parts.task, "phases", None), parts.optimizer
    phases = phases if isinstance(phases, Mapping) else {}
    members = optimizer.members if isinstance(optimizer, Combined) else {}
    if phases.keys() != members.keys() or not all(
        phase_parameters(parts.model, phase.parameters)
        .union(task_parameters(phase.task, parts.model).values())
        .issuperset(held_by(members[name]))
        for name, phase in phases.items()
    ):
        raise SettingError(
            f"The task has the phases {list(phases)}, but the optimizer was built for other "
            "parameters or phases. Replace both: trainer.configure(task=..., optimizer=...)."
        )
    return bool(phases)


class PhaseStep(Step):
    """The update of one phase. What follows an update waits until all phases are through."""

    def refresh_parameters(self) -> None:
        self.update_transforms = []
        super().refresh_parameters()

    def differentiate(self, loss: Tensor) -> Gradients:
        # Unlike `backward`, this leaves nothing in the other phases' parameters.
        trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        if is_tracing() or not (trainable and loss.requires_grad):
            return super().differentiate(loss) if trainable else {}
        self.order.impose(loss)
        loss.backward(inputs=list(trainable.values()))
        found = {name: p.grad for name, p in trainable.items() if p.grad is not None}
        self.set_gradients({})
        return found

    def is_frozen(self) -> bool:
        """Tell whether none of the phase's parameters trains."""
        return not any(parameter.requires_grad for parameter in self.parameters.values())

    def remember(self) -> Callable[[], None]:
        """Copy all that an update changes, and give the function that puts it back."""
        state, buffers = self.optimizer.state, self.buffers.save()
        trained = [p for p in self.parameters.values() if p.requires_grad]
        entries = [dict(state.get(parameter, ())) for parameter in trained]
        tensors = [p.detach() for p in trained if not torch.nn.parameter.is_lazy(p)]
        copies = [(tensor, tensor.clone()) for tensor in tensors + leaves(entries)]

        def undo() -> None:
            self.buffers.restore(buffers)
            for tensor, old in copies:
                tensor.copy_(old)
            for parameter, entry in zip(trained, entries, strict=True):
                state.pop(parameter, None)
                if entry:
                    state[parameter] = entry

        return undo


class PhasesRunner(Stateful):
    """Takes the place of a loop's `Step` and of its `CompiledRunner`, for a task with phases.

    The report is that of the task's leading phase, with the loss and the logs of each as logs.
    """

    def __init__(
        self,
        parts: Parts,
        forward: Forward,
        keep_outputs: bool,
        tiers_for: Callable[[Step], CompiledRunner] | None = None,
    ) -> None:
        task: Any = parts.task
        optimizer: Any = parts.optimizer
        transforms = parts.events.transforms
        self._parts, self._phases, self._leader = parts, task.phases, task.leader
        self._update_transforms = overriding(transforms, "after_update")
        self._steps: dict[str, PhaseStep] = {}
        self._tiers: dict[str, CompiledRunner] = {}
        for name, phase in self._phases.items():
            step = self._steps[name] = PhaseStep(
                forward.of(phase.task), optimizer.members[name], transforms, parts.accumulate,
                False, parts.device,
            )  # fmt: skip
            step.forward.training.samples_in = forward.training.samples_in
            self._tiers[name] = (tiers_for or parts.tiers_for)(step)
            step.inspect = self._inspector(name)
        self.keep_outputs = keep_outputs
        self.inspect: Callable[[Output], None] | None = None
        self.break_even: int | None = None  # The leading phase's; each goes by its own.

    @property
    def tier(self) -> Tier:
        """The lowest tier that any phase runs in."""
        tiers = {each.tier for each in self._tiers.values()}
        return "eager" if "eager" in tiers else "model" if "model" in tiers else "step"

    def update(self, window: list[Any], disturbed: bool) -> StepResult:
        """Run each phase that is due on the window. If one is not applied, none is."""
        done = self._parts.status.step
        due = [name for name, phase in self._phases.items() if done % phase.every == 0]
        self._steps[self._leader].keep_outputs = self.keep_outputs
        frozen = {name for name, step in self._steps.items() if step.is_frozen()}
        for name, step in self._steps.items():
            step.idle = name in frozen and len(frozen) < len(self._steps)
        undoings = []
        logs = {}
        try:
            for name in due:
                if name != due[-1]:
                    undoings.append(self._steps[name].remember())
                compiled = self._tiers[name].tier != "eager"
                self._steps[name].accumulation.settle(window, compiled, new_epoch=False)
                # Always disturbed: one phase may leave Python state for another to read.
                report = self._tiers[name].update(window, True)
                applied, loss, weight, _ = report.numbers.tolist()
                if name == self._leader:
                    leading = report
                if applied:
                    logs[name] = report.logs | {"loss": loss}
                elif weight != 0 or name == self._leader:
                    return report
            undoings.clear()
        finally:
            for undo in reversed(undoings):
                undo()
        with torch.no_grad():
            for transform in self._update_transforms:
                transform.after_update(self._parts.model)
        return leading._replace(logs=logs)

    def _inspector(self, name: str) -> Callable[[Output], None]:
        def inspect(output: Output) -> None:
            self._steps[name].inspect = None
            if name == self._leader and self.inspect is not None:
                self.inspect(output)
            if self._parts.compile is not False:
                self._tiers[name].break_even = cost_model.break_even(
                    output.loss, self._parts.accumulate
                )

        return inspect

    def refresh_parameters(self) -> None:
        """Find each phase's parameters, and the buffers."""
        for step in self._steps.values():
            step.refresh_parameters()

    def consider(self, planned: int) -> None:
        """Choose each phase's tier, by its share of the `planned` updates."""
        for name, tiers in self._tiers.items():
            tiers.consider(planned // self._phases[name].every)

    def explain(self) -> str:
        """Say which tier each phase runs in, and why."""
        return "\n".join(
            f"{name}: {tiers.explain()}{self._steps[name].accumulation.explain()}"
            for name, tiers in self._tiers.items()
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "phases": {name: tiers.state_dict() for name, tiers in self._tiers.items()},
            "accumulation": {n: step.accumulation.state_dict() for n, step in self._steps.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tiers in self._tiers.items():
            tiers.load_state_dict(state["phases"][name])
            if "accumulation" in state:
                self._steps[name].accumulation.load_state_dict(state["accumulation"][name])
            if tiers.break_even is not None:
                self._steps[name].inspect = None
        self.break_even = self._tiers[self._leader].break_even
