"""One update, written once: the eager tier calls it, and the compiled tiers trace it."""

import inspect
import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.compile.kernels.scatters import EagerOrder
from treadle.engine.accumulation import Accumulation
from treadle.engine.events import overriding
from treadle.engine.forward import Forward
from treadle.engine.rollback import Buffers, Saved, global_norm, only_if, with_task
from treadle.errors import ModelError
from treadle.internals import step_without_profiling
from treadle.internals.tracing import is_tracing
from treadle.nested import leaves, map_leaves
from treadle.optim import needs_closure
from treadle.optim.functional import RULES, TraceableOptimizer
from treadle.optim.fused import step_fused
from treadle.optim.overflow import overflow_risk
from treadle.protocols import Output, Transform
from treadle.weighting.weighted import Evidence

Gradients = dict[str, Tensor]
SAMPLES = math.inf


class StepResult(NamedTuple):
    """What an update tells the host.

    Attributes:
        numbers: Whether it was applied, its loss, its weight and its gradient norm. A weight of
            `SAMPLES` stands for the batch's samples, which only the host knows.
        outputs: Those of its batches, if they are wanted.
    """

    numbers: "Tensor | array[float]"
    summed: bool
    logs: dict[str, Any]
    outputs: list[Output]


class BatchGradients(NamedTuple):
    """The gradients of one batch or of several, with the loss that they are of."""

    gradients: Gradients
    loss: Tensor
    weight: Tensor
    summed: bool
    logs: dict[str, Any]
    outputs: list[Output]
    evidence: Any = None


def call(stage: Callable[..., Any], *arguments: Any) -> Any:
    """Run a stage of the step as it is."""
    return stage(*arguments)


class Step:
    """The update of one fit.

    Its stages (`update`, `measure`, `compute_loss` and `apply`) are reached through `run`, which
    is where a compiled program takes the place of one.

    Attributes:
        parameters: The optimizer's, by name.
        inspect: Called with the next eager output, before it is differentiated.
        after_forward: Called after each eager forward pass, which may have made a layer.
        idle: Whether to have no gradients is in order, as for a frozen phase beside others.
        halted: If results are read late: set by an update that fails, so that none follows it.
    """

    idle = False
    halted: Tensor | None = None
    # Where the backward pass mixes the ranks' gradients: what weights a loss for that.
    weigh: Callable[[Output], Tensor] | None = None

    def __init__(
        self,
        forward: Forward,
        optimizer: torch.optim.Optimizer,
        transforms: Sequence[Transform],
        accumulate: int,
        keep_outputs: bool,
        device: torch.device,
    ) -> None:
        self.forward = forward
        self.optimizer = optimizer
        self.transforms = list(transforms)
        self.accumulate = accumulate
        self.keep_outputs = keep_outputs
        self.searches = needs_closure(optimizer) or overflow_risk(optimizer) is not None
        # Whether `step` takes a closure. Where it is optional, only a step without one can tell.
        self._closure = None if may_need_closure(optimizer) else needs_closure(optimizer)
        self.accumulation = Accumulation(self, device)
        self.order = EagerOrder()
        self.after_forward: Callable[[], Any] = lambda: None
        traces = type(optimizer) in RULES and not self.searches
        self.traceable = TraceableOptimizer(optimizer, device) if traces else None
        self.gradient_transforms = overriding(transforms, "on_gradients")
        self.update_transforms = overriding(transforms, "after_update")
        self.runner: Callable[..., Any] = call
        self.inspect: Callable[[Output], None] | None = None
        self.refresh_parameters()

    def refresh_parameters(self) -> None:
        """Find the parameters, the buffers and the transforms' state."""
        self.find_parameters()
        model = self.forward.model
        early = self.forward.batch_transforms + self.forward.output_transforms
        early += self.gradient_transforms
        late = [transform for transform in self.update_transforms if transform not in early]
        states = leaves([transform.state_dict() for transform in early])
        self.buffers = Buffers(with_task(model, self.forward.task), states)
        self.updated_state = leaves([transform.state_dict() for transform in late])

    def find_parameters(self) -> None:
        """Name the optimizer's parameters."""
        model = self.forward.model
        named = {id(parameter): name for name, parameter in model.named_parameters()}
        held = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self.names = {id(p): named.get(id(p), f"optimizer.{index}") for index, p in enumerate(held)}
        self.parameters = {self.names[id(parameter)]: parameter for parameter in held}

    def run(self, stage: Callable[..., Any], *arguments: Any) -> Any:
        """Run one stage, compiled if the tier has it so."""
        if is_tracing():
            return stage(*arguments)
        return self.runner(stage, *arguments)

    def update(self, window: list[Any]) -> StepResult:
        """Make one update from a window of batches, or none if it would not be finite."""
        saved = self.buffers.save()
        try:
            if self.searches or self._closure is None:
                return self.search(window, saved)
            measured = self.measure_window(window, saved)
            if not measured.gradients:  # No target counts; not worth a program of its own.
                return self.apply(measured, saved)
            return self.run(self.apply, measured, saved)
        except BaseException:
            self.buffers.restore(saved)
            raise

    def replay(self, window: list[Any]) -> None:
        """Run the model eagerly on the window, to raise whatever it raises. Nothing changes."""
        saved = self.buffers.save()
        try:
            for batch in window:
                self.forward(batch, True)
        finally:
            self.buffers.restore(saved)

    def compute_loss(self, batch: Any) -> Output:
        """Run the transforms and the task."""
        return self.forward(batch, True)

    def measure(self, batch: Any) -> BatchGradients:
        """Give the gradients of one batch, still scaled if the loss is."""
        if eager := not is_tracing():
            self.set_gradients({})  # As `zero_grad` does: other code may have left some.
        run = self.run if self.forward.training.stand_in is None else self.accumulation.ranks.run
        output = run(self.compute_loss, batch)
        if eager:
            self.after_forward()
            if self.inspect is not None:
                self.inspect(output)
        scale = self.forward.precision.scale
        aim = output.loss if self.weigh is None else self.weigh(output)
        gradients = self.differentiate(aim if scale is None else aim * scale)

        loss, weight = output.loss.detach(), output.weight
        if not isinstance(weight, Tensor):
            weight = torch.full_like(loss, SAMPLES if weight is None else weight)
        elif weight.ndim or weight.requires_grad:
            weight = weight.detach().reshape(())
        logs = map_leaves(Tensor.detach, output.logs) if output.logs else {}
        kept = []
        if self.keep_outputs:
            prediction, target = map_leaves(Tensor.detach, (output.prediction, output.target))
            known = None if output.weight is None else weight
            kept.append(Output(loss, known, output.reduction, prediction, target, logs))
        summed = output.reduction == "sum"
        evidence = output.evidence if isinstance(output, Evidence) else None
        return BatchGradients(gradients, loss, weight, summed, logs, kept, evidence)

    def differentiate(self, loss: Tensor) -> Gradients:
        """Give the gradient of each parameter that `loss` depends on."""
        trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        if not loss.requires_grad:
            found: Sequence[Tensor | None] = [None] * len(trainable)
        elif is_tracing():
            found = torch.autograd.grad(loss, list(trainable.values()), allow_unused=True)
        else:
            # `backward` serves hooks and re-entrant checkpoints, and lays each gradient out as
            # its parameter is, which the fused optimizers rely on.
            self.order.impose(loss)
            loss.backward()
            found = [parameter.grad for parameter in trainable.values()]
            for parameter in trainable.values():
                parameter.grad = None
        return {name: g for name, g in zip(trainable, found, strict=True) if g is not None}

    def measure_window(self, window: list[Any], saved: Saved) -> BatchGradients:
        """Give the gradients that the window's batches would have as one batch."""
        if self.accumulate == 1 and self.accumulation.ranks.group.world_size == 1:
            return self.run(self.measure, window[0])
        tally, gradients, _, outputs = self.accumulation.measure(window, saved)
        loss, weight = self.accumulation.like.new_tensor([tally.loss, tally.weight]).unbind()
        ordered = {name: gradients[name] for name in self.parameters if name in gradients}
        return BatchGradients(ordered, loss, weight, tally.summed, tally.everything, outputs)

    def unscale_and_check(
        self, measured: BatchGradients
    ) -> tuple[Gradients, Tensor | bool, StepResult]:
        """Unscale and transform the gradients, and tell whether they may be applied."""
        gradients, loss, weight = measured.gradients, measured.loss, measured.weight
        if not gradients and not self.idle and weight != 0:
            raise ModelError(
                "The loss does not depend on any trainable parameter. Check that the model is not "
                "all frozen, and that nothing detaches its output (.detach(), .item(), argmax, "
                "NumPy or torch.no_grad())."
            )
        scale = self.forward.precision.scale
        if scale is not None:
            gradients = {name: gradient / scale for name, gradient in gradients.items()}
        norm = global_norm(gradients.values() or [loss])
        checked, present = self.buffers.magnitudes(), norm
        for transform in self.gradient_transforms:
            gradients = transform.on_gradients(gradients, present)
            present = global_norm(gradients.values() or [loss])
            checked.append(present)
        values: list[Any] = [loss, weight, norm, *checked]
        values += [] if self.halted is None else [self.halted]
        tracing = is_tracing()
        if not tracing:  # Python's arithmetic is far cheaper than torch's.
            values = _read(values)
        ready = True if self.halted is None else values.pop() == 0
        # A loss of zero over no target makes an update, as in a plain loop: momentum and decay act.
        counts = (values[1] > 0) | ((values[1] == 0) & (values[0] == 0) & (len(gradients) > 0))
        healthy = (sum(values[2:], abs(values[0])) < math.inf) & counts & ready
        if self.halted is not None and tracing:
            self.halted.copy_(~healthy)
        elif self.halted is not None and not healthy:
            self.halted.fill_(True)
        found = [healthy, *values[:3]]
        numbers = torch.stack(found) if tracing else array("d", found)
        return (
            gradients,
            healthy,
            StepResult(numbers, measured.summed, measured.logs, measured.outputs),
        )

    @torch.no_grad()
    def apply(self, measured: BatchGradients, saved: Saved) -> StepResult:
        """Change the weights if all is finite; otherwise put the buffers back."""
        gradients, healthy, report = self.unscale_and_check(measured)

        def change() -> None:
            if is_tracing() and self.traceable is not None:
                self.traceable.step(gradients)
            else:
                self.step_optimizer(gradients)
            self.after_update()

        def changed() -> list[Tensor]:
            return (
                self.traceable.tensors(gradients) if self.traceable else []
            ) + self.updated_state

        only_if(healthy, change, changed)
        self.buffers.restore(saved, unless=healthy)
        return report

    def step_optimizer(self, gradients: Gradients) -> None:
        """Let the optimizer itself make the update."""
        by_id = {id(self.parameters[name]): gradient for name, gradient in gradients.items()}
        if not any(g.is_sparse for g in by_id.values()) and step_fused(self.optimizer, by_id):
            return
        self.set_gradients(gradients)
        try:
            step_without_profiling(self.optimizer)
        finally:
            self.set_gradients({})

    def set_gradients(self, gradients: Gradients) -> None:
        """Put the gradients where an optimizer looks for them, and clear all others."""
        for name, parameter in self.parameters.items():
            gradient = gradients.get(name)
            # Fused optimizers walk memory in order, and a transform may have changed the layout.
            if (
                self.gradient_transforms
                and gradient is not None
                and not gradient.is_sparse
                and gradient.stride() != parameter.stride()
            ):
                gradient = torch.empty_like(parameter).copy_(gradient)
            parameter.grad = gradient

    def after_update(self) -> None:
        """Run the transforms that follow the optimizer."""
        for transform in self.update_transforms:
            transform.after_update(self.forward.model)

    def search(self, window: list[Any], saved: Saved) -> StepResult:
        """Update from a copy, with an optimizer whose result must be checked afterwards.

        That is one that measures the window many times, as LBFGS does, or one that may overflow.
        The first update of one that may want a closure, as sharpness-aware ones do, comes here too.
        """
        held = [p for p in self.parameters.values() if not torch.nn.parameter.is_lazy(p)]
        weights = [parameter.detach().clone() for parameter in held]
        state = map_leaves(torch.clone, dict(self.optimizer.state))
        reports: list[StepResult] = []

        def go_back() -> None:
            for parameter, weight in zip(held, weights, strict=True):
                parameter.data.copy_(weight)
            self.optimizer.state.clear()
            self.optimizer.state.update(map_leaves(torch.clone, state))

        @torch.enable_grad()
        def closure() -> Tensor:
            measured = self.measure_window(window, saved)
            with torch.no_grad():
                gradients, healthy, report = self.unscale_and_check(measured)
            reports.append(report)
            if not healthy:
                raise _SearchFailed
            self.set_gradients(gradients)
            return measured.loss

        try:
            if not needs_closure(self.optimizer):
                closure()
            if not self._closure:
                try:
                    self.optimizer.step()
                    self._closure = False
                except (AssertionError, TypeError, ValueError, RuntimeError):
                    if self._closure is False:
                        raise
                    go_back()
                    self._closure = self.searches = True
            if self._closure:
                self.optimizer.step(closure)  # type: ignore[arg-type]
            pairs = zip(held, weights, strict=True)
            if global_norm((0 * p.detach()).where(old.isfinite(), 0) for p, old in pairs).isnan():
                reports[-1].numbers[0] = 0
                raise _SearchFailed
        except BaseException as error:
            go_back()
            if not isinstance(error, _SearchFailed):
                raise
            self.buffers.restore(saved)
            return reports[-1]
        finally:
            self.set_gradients({})
        with torch.no_grad():
            self.after_update()
        return reports[0]


def may_need_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether `step` has an optional closure, and is not torch's, which do without."""
    step = type(optimizer).step
    optional = "closure" in inspect.signature(step).parameters and not needs_closure(optimizer)
    return optional and not step.__module__.startswith("torch.optim.")


def _read(scalars: list[Tensor]) -> list[float]:
    """Wait for the device, once. On a CPU, to join the scalars would take longer."""
    if any(scalar.is_cpu for scalar in scalars):
        return [scalar.item() for scalar in scalars]
    return torch.stack(scalars).tolist()


class _SearchFailed(Exception):
    """Breaks out of an optimizer whose closure met a non-finite value."""
