"""The members' tensors, stacked, and the trainer's step mapped over them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from treadle import internals
from treadle.copies import deep_copy
from treadle.engine.forward import Forward
from treadle.engine.gradients import BatchGradients, Gradients, GradientSync
from treadle.engine.rollback import Buffers
from treadle.engine.step import Step
from treadle.ensemble.vmap_compatibility import inner_transforms
from treadle.ensemble.vmap_fixes import VmapFixes
from treadle.internals.tracing import as_if_tracing
from treadle.model.weights import floating_type, tensors_of
from treadle.nested import leaves
from treadle.optim.functional import Hyperparameters, TraceableOptimizer
from treadle.protocols import Output

Tensors = dict[str, Tensor]
States = dict[str, Tensors]


class _Rebindable(TraceableOptimizer):
    def bind(self, tensors: Tensors, states: States, hyperparameters: Tensor) -> None:
        """Work on these parameters, states and hyperparameters from now on."""
        self._members = [
            {name: (tensors[name], states[name]) for name in group} for group in self._members
        ]
        self._hyperparameters = hyperparameters


class Stack:
    """Maps a copy of one member's `Step` over tensors with a leading dimension of members.

    Eagerly, the model, the loss, clipping and the finite check are mapped, and each member's
    own optimizer makes its update. For the compiler, `update` maps all of `Step.optimizer_step`.

    Attributes:
        step: The copy. Under `vmap`, the stacked tensors stand in for its model's own.
        tensors: The parameters and buffers, by name.
        summed: Whether the loss is a sum.
        needs_fixes: Whether the model has layers that need `VmapFixes`.
        randomness: That of `vmap`: whether the members' random draws are the same.
        gradients: Where `forward_backward` leaves them, each laid out as its parameter is.
        states: The optimizer's state, if it is one whose update can be traced.
        hyperparameters: Each member's learning rates, weight decays and momenta, for `update`.
    """

    def __init__(self, like: Step, width: int, device: torch.device) -> None:
        own = like.forward
        model, task, transforms, optimizer = deep_copy(
            (own.model, own.task, inner_transforms(like), like.optimizer)
        )
        forward = Forward(model, task, transforms, own.precision, own.model_kwargs)
        forward.training.rule = own.training.rule
        self.step = Step(forward, optimizer, transforms, 1, GradientSync())
        self.step.update_transforms, self.step.updated_state = [], []
        self.step.buffers = Buffers(model, [])  # One task serves all members.
        self.width = width
        self.summed = self.needs_fixes = False
        self.randomness = "different"
        self._own = tensors_of(model)
        names = {id(tensor): name for name, tensor in self._own.items()}
        self._slots: list[tuple[Any, str, str]] = [
            (holder, key, names[id(tensor)])
            for module in model.modules()
            for holder in (internals.parameter_slots(module), internals.buffer_slots(module))
            for key, tensor in holder.items()
            if tensor is not None
        ]
        self._buffers = [name for name, _ in model.named_buffers()]
        self._trainable = [name for name, p in self.step.parameters.items() if p.requires_grad]
        # A mapped linear layer gives its weight's gradient transposed. An update that goes element
        # by element is much quicker if the weight and its state lie the same way.
        known = self.step.traceable is not None
        linear = {id(m.weight) for m in model.modules() if known and isinstance(m, nn.Linear)}
        self._transposed = {name for name, tensor in self._own.items() if id(tensor) in linear}
        self.tensors = {name: self._allocate(name, tensor) for name, tensor in self._own.items()}
        for name in self._trainable:
            self.tensors[name].requires_grad_()
        self._views = self._by_member(self.tensors)
        self.gradients = {name: self._allocate(name, self._own[name]) for name in self._trainable}
        self.gradient_views = self._by_member(self.gradients)
        self.states: States = {
            name: {key: self._allocate(name, tensor) for key, tensor in state.items()}
            for name, state in (_states(self.step) if known else {}).items()
        }
        self._state_views = {name: self._by_member(state) for name, state in self.states.items()}

    def make_traceable(self, device: torch.device) -> None:
        """Get ready for `update`."""
        optimizer = self.step.optimizer
        self.step.traceable = self._traceable = _Rebindable(optimizer, device)
        self._traceable.refresh(optimizer, self.step.names)
        # Unlike a scalar, a stack of float64 hyperparameters would widen all the arithmetic.
        dtype = torch.promote_types(floating_type(self.step.forward.model), torch.float32)
        shape = self.width, len(optimizer.param_groups), len(Hyperparameters._fields)
        self.hyperparameters = torch.zeros(shape, dtype=dtype, device=device)
        self._traceable.bind(self.tensors, self.states, self.hyperparameters)

    def _allocate(self, name: str, tensor: Tensor) -> Tensor:
        if name in self._transposed and tensor.ndim == 2:
            return tensor.detach().new_empty(self.width, *tensor.mT.shape).mT.detach()
        # Fused optimizers walk a parameter, its gradient and its state in memory order.
        strides = (tensor.numel(), *torch.empty_like(tensor).stride())
        return tensor.detach().new_empty_strided((self.width, *tensor.shape), strides)

    def _by_member(self, tensors: Tensors) -> list[Tensors]:
        return [{name: t.detach()[at] for name, t in tensors.items()} for at in range(self.width)]

    @contextmanager
    def holding(self, steps: dict[int, Step]) -> Iterator[None]:
        """Make these members' tensors views of the stack for a block, then copy the values back.

        Any other member's row holds a copy of the first of them, whose results nobody reads.
        """
        lent = []
        for member in range(self.width):
            step = steps.get(member) or next(iter(steps.values()))
            tensors = tensors_of(step.forward.model)
            pairs = [(own, self._views[member][name]) for name, own in tensors.items()]
            for name, state in _states(step).items() if self.states else ():
                pairs += [(own, self._state_views[name][member][key]) for key, own in state.items()]
            for own, view in pairs:
                view.copy_(storage := own.data)
                lent += [(own, storage, view)] if member in steps else []
        try:
            for own, _, view in lent:
                own.data = view
            yield
        finally:
            for own, storage, view in lent:
                own.data = storage.copy_(view)

    def _map(self, stage: Callable[..., Any], tensors: Tensors, *arguments: Any) -> Any:
        """Run `stage` for each member, with that member's share of `tensors` in the model."""
        slots = [slot for slot in self._slots if slot[2] in tensors]

        def for_one(own: Tensors, *given: Any) -> Any:
            for holder, key, name in slots:
                holder[key] = own[name]
            result = stage(own, *given)
            for holder, key, name in slots:
                if holder[key] is not own[name]:  # A buffer was replaced with a new tensor.
                    own[name].copy_(holder[key].detach())
            return result

        try:
            return torch.vmap(for_one, randomness=self.randomness)(tensors, *arguments)
        finally:
            for holder, key, name in slots:
                holder[key] = self._own[name]

    def compute_loss(self, batch: Any) -> tuple[Tensor, Tensor]:
        """Return each member's loss on its batch, and the weight of that loss."""

        def stage(_: Tensors, batch: Any) -> tuple[Tensor, Tensor]:
            with VmapFixes() if self.needs_fixes else nullcontext():
                output = self.step.compute_loss(batch)
            if output.logs:
                raise NotImplementedError("the task gives logs")
            self.summed = output.reduction == "sum"
            return output.loss, weight_of(output, batch)

        return self._map(stage, self.tensors, batch)

    def _gradients_of(self, batch: Any) -> tuple[Gradients, Tensor, Tensor]:
        loss, weight = self.compute_loss(batch)
        # Members share nothing, so the gradient of the sum holds each one's own.
        named = self.step.backward(loss.sum(), {n: self.tensors[n] for n in self._trainable})
        return named, loss.detach(), weight

    def save_buffers(self) -> Tensors:
        """Copy the buffers, which a forward pass may change."""
        return {name: self.tensors[name].clone() for name in self._buffers}

    def restore_buffers(self, saved: Tensors, member: int | slice = slice(None)) -> None:
        """Put back one member's buffers, or everyone's."""
        for name, old in saved.items():
            self.tensors[name][member] = old[member]

    def forward_backward(self, batch: Any) -> tuple[Tensor, tuple[str, ...]]:
        """Return each member's `StepResult.numbers`, and the names of the gradients found."""
        changes = bool(self.step.gradient_transforms)

        def stage(_: Tensors, *measured: Any) -> tuple[Gradients, Any]:
            gradients, _finite, result = self.step.unscale_and_check(batch_gradients(*measured))
            return gradients if changes else {}, result.numbers

        # Each tensor that enters or leaves `vmap` takes time.
        read = self.tensors if changes else {name: self.tensors[name] for name in self._buffers}
        with as_if_tracing():
            gradients, loss, weight = self._gradients_of(batch)
            with torch.no_grad():
                changed, numbers = self._map(stage, read, gradients, loss, weight)
        gradients = changed if changes else gradients
        for name, gradient in gradients.items():
            self.gradients[name].copy_(gradient)
        return numbers, tuple(gradients)

    def update(self, batch: Any) -> Tensor:
        """Make each member's update if it is finite, and return its numbers. For the compiler."""

        def stage(
            tensors: Tensors, states: States, hyperparameters: Tensor, saved: Any, *rest: Any
        ) -> Any:
            self._traceable.bind(tensors, states, hyperparameters)
            return self.step.optimizer_step(batch_gradients(*rest), saved).numbers

        saved = self._map(lambda _: self.step.buffers.save(), self.tensors)
        measured = self._gradients_of(batch)
        with torch.no_grad():
            numbers = self._map(
                stage, self.tensors, self.states, self.hyperparameters, saved, *measured
            )
        self._traceable.bind(self.tensors, self.states, self.hyperparameters)
        return numbers


def weight_of(output: Output, batch: Any) -> Tensor:
    """Return what the loss of a batch of arrays is a mean over, as a scalar."""
    weight = len(leaves(batch)[0]) if output.weight is None else output.weight
    if isinstance(weight, Tensor):
        return weight.detach().reshape(())
    return torch.full_like(output.loss, weight)


def batch_gradients(gradients: Gradients, loss: Tensor, weight: Tensor) -> BatchGradients:
    """Return what `Step.unscale_and_check` takes, for one batch without logs."""
    return BatchGradients(gradients, loss, weight, False, {}, [])


def _states(step: Step) -> States:
    held = step.optimizer.state
    return {
        name: {key: value for key, value in held.get(p, {}).items() if isinstance(value, Tensor)}
        for name, p in step.parameters.items()
    }
