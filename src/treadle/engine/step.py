"""One optimizer update, written once: eager mode calls it, and the compiler traces it."""

import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.engine.accumulation import Accumulation
from treadle.engine.events import overriding
from treadle.engine.forward import Forward
from treadle.engine.gradients import Backward, BatchGradients, Gradients, GradientSync, host_norm
from treadle.engine.rollback import Buffers, Saved, is_conditional, only_if, with_task
from treadle.errors import ModelError
from treadle.internals.tracing import is_tracing
from treadle.nested import leaves, map_leaves
from treadle.optim.functional import RULES, TraceableOptimizer
from treadle.optim.fused import EagerOptimizer, clear_gradients, set_gradients
from treadle.optim.groups import held_by
from treadle.optim.guarded import GuardedOptimizer, NotFinite
from treadle.protocols import Output, Transform
from treadle.weighting.weighted import CapturedOutput

SAMPLES = math.inf  # As a weight: the batch's samples, which only the host can count.


class StepResult(NamedTuple):
    """What an update returns to the loop.

    Attributes:
        numbers: Whether it was applied, its loss, the loss's weight and the gradient norm.
        summed: Whether the loss is a sum, and not a mean.
        outputs: Those of its batches, if they are wanted.
    """

    numbers: "Tensor | array[float]"
    summed: bool
    logs: dict[str, Any]
    outputs: list[Output]


class Step:
    """The update of one fit. A *window* is the list of micro-batches that make up one update.

    Its stages are `update`, `forward_backward`, `compute_loss` and `optimizer_step`. Each is
    called through `run`, where a `StepRunner` may put a compiled program in its place.

    Attributes:
        parameters: The optimizer's, by name.
        keep_outputs: Whether the result is to hold each batch's output.
        forward_hooks: Called with each eager output, before the backward pass.
        dispatch: Calls a stage with its arguments.
        halted: If results are read late: set by an update that fails, so that none follows it.
    """

    def __init__(
        self,
        forward: Forward,
        optimizer: torch.optim.Optimizer,
        transforms: Sequence[Transform],
        accumulate: int,
        sync: GradientSync,
    ) -> None:
        self.forward, self.optimizer, self.sync = forward, optimizer, sync
        self.transforms, self.accumulate = list(transforms), accumulate
        self.device = forward.precision.device
        self.gradient_transforms = overriding(transforms, "on_gradients")
        self.update_transforms = overriding(transforms, "after_update")
        self._transforms_take_condition = all(
            is_conditional(each.after_update) for each in self.update_transforms
        )
        self.backward = Backward()
        self.accumulation = Accumulation(self, sync, self.device)
        self.eager = EagerOptimizer(optimizer)
        self.guarded = GuardedOptimizer(optimizer, sync.norm)
        traces = type(optimizer) in RULES and not self.guarded.is_needed
        self.traceable = TraceableOptimizer(optimizer, self.device) if traces else None
        self.keep_outputs = False
        self.forward_hooks: list[Callable[[Output], None]] = []
        self.dispatch: Callable[..., Any] | None = None
        self.halted: Tensor | None = None
        self.refresh_parameters()

    def update(self, window: list[Any]) -> StepResult:
        """Make one update. If anything in it is not finite, nothing changes."""
        saved = self.buffers.save()  # The forward pass may change them, as BatchNorm does.
        try:
            if self.guarded.is_needed:
                return self.closure_step(window, saved)
            batch = self.accumulate_gradients(window, saved)
            if not batch.gradients:  # No target counts, which is not worth a compile.
                return self.optimizer_step(batch, saved)
            return self.run(self.optimizer_step, batch, saved)
        except BaseException:
            self.buffers.restore(saved)
            raise

    def accumulate_gradients(self, window: list[Any], saved: Saved) -> BatchGradients:
        """Return the gradients that all ranks' windows would have as one batch."""
        if self.accumulate == 1 and self.sync.group.world_size == 1:
            return self.run(self.forward_backward, window[0])
        return self.accumulation.gradients(window, saved)

    def forward_backward(self, batch: Any) -> BatchGradients:
        """Return the gradients of one batch, still scaled if the loss is."""
        if eager := not is_tracing():
            clear_gradients(self.parameters)  # Other code may have left some.
        if self.forward.training.loss_override is None:
            output = self.run(self.compute_loss, batch)
        else:  # The loss has been called on the whole window's outputs, which is never compiled.
            output = self.compute_loss(batch)
        for hook in self.forward_hooks if eager else ():
            hook(output)
        loss, scale = output.loss, self.forward.precision.scale
        if eager:
            loss = self.accumulation.before_backward(output)
        gradients = self.backward(loss if scale is None else loss * scale, self.parameters)
        return _detached(output, gradients, self.keep_outputs)

    def compute_loss(self, batch: Any) -> Output:
        """Run the batch transforms, the task and the output transforms."""
        return self.sync.call_model(self.forward, batch, True)

    def optimizer_step(self, batch: BatchGradients, saved: Saved) -> StepResult:
        """Update the weights if all is finite; otherwise restore the buffers."""
        with torch.set_grad_enabled(False):  # As a decorator, it would take twice as long.
            gradients, finite, result = self.unscale_and_check(batch)
            if is_tracing() and self.traceable is not None:
                self._traced_update(self.traceable, gradients, finite)
            elif finite:
                self.eager.prepare(self.parameters, gradients)()
                self.after_update()
            self.buffers.restore(saved, unless=finite)
        return result

    def _traced_update(self, rules: TraceableOptimizer, gradients: Gradients, finite: Any) -> None:
        """A graph cannot branch, so each part leaves its tensors as they are unless `finite`."""
        rules.step(gradients, finite)
        if self._transforms_take_condition:
            for transform in self.update_transforms:
                transform.after_update(self.forward.model, applied=finite)
        else:
            only_if(finite, self.after_update, rules.tensors(gradients) + self.updated_state)

    def unscale_and_check(
        self, batch: BatchGradients
    ) -> tuple[Gradients, Tensor | bool, StepResult]:
        """Unscale and transform the gradients, and return whether they may be applied."""
        gradients, loss, weight = batch.gradients, batch.loss, batch.weight
        if not gradients and weight != 0:
            self.without_gradients()
        scale = self.forward.precision.scale
        if scale is not None:
            gradients = {name: gradient / scale for name, gradient in gradients.items()}
        tracing, tensors = is_tracing(), gradients.values() or [loss]
        only_read = not (tracing or self.gradient_transforms)
        norm: Any = host_norm(tensors) if only_read and self.sync.whole_model else None
        norm = present = self.sync.norm(tensors) if norm is None else norm
        checked = self.buffers.magnitudes()
        for transform in self.gradient_transforms:
            gradients = transform.on_gradients(gradients, present)
            present = self.sync.norm(gradients.values() or [loss])
            checked.append(present)
        values: list[Any] = [loss, weight, norm, *checked]
        values += [] if self.halted is None else [self.halted]
        if not tracing:  # Python's arithmetic is far cheaper than torch's.
            values = _read(values)
        ready = True if self.halted is None else values.pop() == 0
        # A loss of zero over no target makes an update, as in a plain loop: momentum and decay act.
        counts = (values[1] > 0) | ((values[1] == 0) & (values[0] == 0) & (len(gradients) > 0))
        finite = (sum(values[2:], abs(values[0])) < math.inf) & counts & ready
        if self.halted is not None and tracing:
            self.halted.copy_(~finite)
        elif self.halted is not None and not finite:
            self.halted.fill_(True)
        found = [finite, *values[:3]]
        numbers = torch.stack(found) if tracing else array("d", found)
        return gradients, finite, StepResult(numbers, batch.summed, batch.logs, batch.outputs)

    def without_gradients(self) -> None:
        """Refuse a loss that no parameter can change."""
        raise ModelError(
            "The loss does not depend on any trainable parameter. Check that the model is not "
            "all frozen, and that nothing detaches its output (.detach(), .item(), argmax, "
            "NumPy or torch.no_grad())."
        )

    def after_update(self) -> None:
        """Run the transforms that follow the optimizer, such as an EMA."""
        for transform in self.update_transforms:
            transform.after_update(self.forward.model)

    def closure_step(self, window: list[Any], saved: Saved) -> StepResult:
        """Update with an optimizer that calls the loss itself, as LBFGS does, or may overflow."""
        results: list[StepResult] = []

        @torch.enable_grad()
        def closure() -> Tensor:
            batch = self.accumulate_gradients(window, saved)
            with torch.no_grad():
                gradients, finite, result = self.unscale_and_check(batch)
            results.append(result)
            if not finite:
                raise NotFinite
            set_gradients(self.parameters, gradients)
            return batch.loss

        try:
            self.guarded.step(closure)
        except NotFinite:
            self.buffers.restore(saved)
            results[-1].numbers[0] = 0
            return results[-1]
        finally:
            clear_gradients(self.parameters)
        with torch.no_grad():
            self.after_update()
        return results[0]

    def run(self, stage: Callable[..., Any], *arguments: Any) -> Any:
        """Call one stage, through the runner."""
        if is_tracing() or self.dispatch is None:
            return stage(*arguments)
        return self.dispatch(stage, *arguments)

    def follow_param_groups(self) -> None:
        """Take in any parameters that were added to the optimizer."""
        if sum(len(group["params"]) for group in self.optimizer.param_groups) != len(self.names):
            self.refresh_parameters()

    def refresh_parameters(self, buffers: bool = True) -> None:
        """Find the optimizer's parameters again, and the `buffers` that a failure restores."""
        forward, held = self.forward, held_by(self.optimizer)
        named = {id(parameter): name for name, parameter in forward.model.named_parameters()}
        self.names = {id(p): named.get(id(p), f"optimizer.{index}") for index, p in enumerate(held)}
        self.parameters = {self.names[id(parameter)]: parameter for parameter in held}
        if buffers:
            early = forward.batch_transforms + forward.output_transforms + self.gradient_transforms
            late = [transform for transform in self.update_transforms if transform not in early]
            states = leaves([transform.state_dict() for transform in early])
            self.buffers = Buffers(with_task(forward.model, forward.task), states)
            self.updated_state = leaves([transform.state_dict() for transform in late])


def _detached(output: Output, gradients: Gradients, keep_output: bool) -> BatchGradients:
    loss, weight = output.loss.detach(), output.weight
    if not isinstance(weight, Tensor):
        weight = torch.full_like(loss, SAMPLES if weight is None else weight)
    elif weight.ndim or weight.requires_grad:
        weight = weight.detach().reshape(())
    logs = map_leaves(Tensor.detach, output.logs) if output.logs else {}
    kept = []
    if keep_output:
        prediction, target = map_leaves(Tensor.detach, (output.prediction, output.target))
        known = None if output.weight is None else weight
        kept.append(Output(loss, known, output.reduction, prediction, target, logs))
    captured = output.captured if isinstance(output, CapturedOutput) else None
    return BatchGradients(gradients, loss, weight, output.reduction == "sum", logs, kept, captured)


def _read(scalars: list[Any]) -> list[float]:
    """Synchronise with the device, once. On a CPU, to stack the scalars would take longer."""
    for scalar in scalars:
        if type(scalar) is float or scalar.is_cpu:
            return [each if type(each) is float else each.item() for each in scalars]
    return torch.stack(scalars).tolist()
