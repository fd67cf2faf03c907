"""Make a failed update again, watch for its first non-finite value, and undo it all."""

import copy
import math
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from treadle.checkpoint.state.extra_state import undone
from treadle.compile.compiler import Compiler
from treadle.diagnose import rewinding
from treadle.engine.events import overriding
from treadle.engine.fit import FitState
from treadle.engine.forward import Forward
from treadle.engine.gradients import Gradients, GradientSync, global_norm
from treadle.engine.runner import Runners, StepRunner
from treadle.engine.step import Step
from treadle.errors import Origin
from treadle.generators import generators_of, move_to, position
from treadle.multi_optimizer.runner import runner_for
from treadle.nested import leaves, map_leaves
from treadle.optim import needs_closure
from treadle.optim.groups import held_by
from treadle.optim.overflow import overflow_risk
from treadle.protocols import Output, Transform
from treadle.randomness import CPU, set_torch_state, torch_state


class Fault(NamedTuple):
    """Where a replay first met a non-finite value."""

    origin: Origin
    name: str | None = None
    phase: str | None = None


class Outcome(NamedTuple):
    """A replay's fault, if it failed; its loss; and the generators' states after it."""

    fault: Fault | None
    loss: float
    states: list[Any]


class _Watcher(Transform):
    """Keeps the first place with a non-finite value. It is tensor code, so it can be compiled."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.places = [Fault("transform"), Fault("gradient")]
        self.places += [Fault("module", name) for name, _ in model.named_modules()]
        self.places += [Fault("gradient", name) for name, _ in model.named_parameters()]
        self.places += [Fault("buffer", name) for name, _ in model.named_buffers()]
        self.numbers = {place[:2]: number for number, place in enumerate(self.places)}
        self.first = torch.tensor(0, device=device)
        self._model = model
        self._buffers = {name for name, buffer in model.named_buffers() if is_finite(buffer)}
        self._trail: list[tuple[int, Tensor]] = []

    def reset(self) -> None:
        self.first.fill_(-1)
        self._trail.clear()

    def note(self, number: int, value: Any) -> None:
        """Add a place to the trail, with its largest value: -inf if that is its only flaw."""
        plain = [t for t in leaves(value) if t.is_floating_point() and _is_plain(t) and t.numel()]
        for tensor in plain:
            low, high = tensor.detach().amin(), tensor.detach().amax()
            worst = torch.where((high < math.inf) & (low == -math.inf), low, high)
            self._trail.append((number, worst.to(self.first.device)))

    def hook(self, number: int, module: nn.Module, inputs: Any, output: Any) -> None:
        self.note(number, output)

    def on_output(self, output: Output, training: bool) -> Output:
        self._settle(~output.loss.isfinite())
        return output

    def on_gradients(self, gradients: Gradients, norm: Tensor) -> Gradients:
        # From the loss backwards, since a bad gradient spreads to all layers before its own.
        self._trail[:] = [
            (self.numbers.get(("gradient", name), 1), global_norm([gradients[name]]))
            for name in reversed(list(gradients))
        ]
        self._trail.append((1, norm))
        for name, buffer in self._model.named_buffers():
            if name in self._buffers:
                self.note(self.numbers["buffer", name], buffer)
        self._settle(True)
        return gradients

    def _settle(self, harmed: Tensor | bool) -> None:
        """Read the trail. Masks hold -inf by design, so that counts only if it is handed on."""
        if not self._trail:
            return
        numbers = self.first.new_tensor([number for number, _ in self._trail])
        values = torch.stack([value for _, value in self._trail])
        self._trail.clear()
        index, bad = torch.arange(len(values), device=values.device), ~values.isfinite()
        grave = ~(values < math.inf) | (bad & harmed & (index == len(values) - 1))
        end = torch.where(grave, index, len(values)).min()
        start = torch.where(~bad & (index < end), index + 1, 0).max()
        found = (numbers * (index == start)).sum()
        self.first.copy_(torch.where((self.first < 0) & grave.any(), found, self.first))


class _BatchWatcher(Transform):
    def __init__(self, watcher: _Watcher) -> None:
        self._watcher = watcher

    def on_batch(self, batch: Any, training: bool) -> Any:
        self._watcher.note(0, batch)
        return batch


class Replay:
    """Replays of the update that has just failed.

    Attributes:
        now: The states in which that update left the generators.
    """

    def __init__(self, fit: FitState, clean: bool) -> None:
        parts, forward = fit.parts, fit.forward
        self._parts, self._forward, self._runner = parts, forward, fit.runner
        self._compiler = Compiler(True)
        self._watcher = _Watcher(parts.model, parts.device)
        early = ("on_batch", "on_output", "on_gradients")
        own = [t for t in parts.events.transforms if any(overriding([t], name) for name in early)]
        self._transforms = [self._watcher, *own]
        if clean and forward.batch_transforms:  # Then only they can have spoilt the batch.
            self._transforms.append(_BatchWatcher(self._watcher))
        tasks = [parts.task, *getattr(parts.task, "subtasks", {}).values()]
        self._holders: list[Any] = [*tasks, *own]
        holders = [*parts.model.modules(), *self._holders]
        self._generators = [each for holder in holders for each in generators_of(holder).values()]
        self.now = self._states()

    def uses_torch_draws(self, states: list[Any]) -> bool:
        """Tell whether torch's generators had to be wound back to reach `states`."""
        pairs = zip(self.now, states, strict=True)
        return any(isinstance(a, Tensor) and not rewinding.same(a, b) for a, b in pairs)

    def with_its_draws(self, window: list[Any], compiled: bool) -> tuple[Outcome, list[Any], bool]:
        """Replay from as many draws back as an update makes.

        Gives the outcome, the states that it began with, and whether those were the update's.
        """
        states, outcome = self.now, self.run(window, self.now, compiled)
        if not self._ends_now(outcome):
            states = list(map(rewinding.mirrored, self.now, outcome.states))
            outcome = self.run(window, states, compiled)
        fell = compiled and any(
            isinstance(each, Exception) for each in self._compiler.programs.values()
        )
        return outcome, states, self._ends_now(outcome) and not fell

    def run(self, window: list[Any], states: list[Any], compiled: bool = False) -> Outcome:
        """Make the update with the generators at `states`, and undo it."""
        watcher = self._watcher
        watcher.reset()
        with self._undone(), ExitStack() as hooks:
            for name, module in self._parts.model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hook = partial(watcher.hook, watcher.numbers["module", name])
                    hooks.enter_context(module.register_forward_hook(hook))
            if not compiled:  # Also what the user compiled, whose graphs lack the hooks.
                hooks.enter_context(torch.compiler.set_stance("force_eager"))
            runner = self._twin(compiled)
            self._move_to(states)
            report = runner.update(map_leaves(torch.clone, window), True)
            applied, loss, _, _ = report.numbers.tolist()
            fault = self._fault(loss)._replace(phase=getattr(runner, "phase", None))
            return Outcome(None if applied else fault, loss, self._states())

    def _fault(self, loss: float) -> Fault:
        watcher = self._watcher
        first = int(watcher.first)
        optimizer = self._parts.optimizer
        risky = needs_closure(optimizer) or overflow_risk(optimizer)
        fault = (
            watcher.places[first] if first >= 0 else Fault("optimizer" if risky else "transform")
        )
        early = first >= 0 and fault.origin in ("module", "transform")
        if not early and not math.isfinite(loss):
            fault = Fault("loss")
        return fault

    def _twin(self, compiled: bool) -> StepRunner:
        """Build the update anew, so that the fit's own programs and choices stay as they are."""
        parts, transforms, forward = self._parts, self._transforms, copy.copy(self._forward)
        forward.batch_transforms = overriding(transforms, "on_batch")
        forward.output_transforms = overriding(transforms, "on_output")
        runners = self._compiler if compiled else Runners()

        def make(own: Forward, optimizer: torch.optim.Optimizer, kind: type[Step]) -> StepRunner:
            own.training.samples_in = self._runner.step.forward.training.samples_in
            step = kind(own, optimizer, transforms, parts.accumulate, GradientSync())
            return runners.for_step(step)

        twin = runner_for(parts, forward, make)
        twin.load_state_dict(self._runner.state_dict())
        return twin

    @contextmanager
    def _undone(self) -> Iterator[None]:
        """A replay with other draws or data may be applied, as any earlier phase is."""
        parts = self._parts
        optimizer = parts.optimizer
        state = map_leaves(lambda tensor: tensor, dict(optimizer.state))
        with ExitStack() as undo:
            undo.enter_context(undone(parts.model, parts.device))
            for generator in self._generators:
                undo.callback(move_to, generator, position(generator))
            for holder in self._holders:
                if hasattr(holder, "state_dict"):
                    undo.callback(holder.load_state_dict, copy.deepcopy(holder.state_dict()))
            for tensor in {*parts.model.parameters(), *held_by(optimizer), *leaves(state)}:
                if not nn.parameter.is_lazy(tensor):
                    undo.callback(tensor.detach().copy_, tensor.detach().clone())
            for group in optimizer.param_groups:
                undo.callback(group.update, dict(group))
            undo.callback(optimizer.state.update, state)
            undo.callback(optimizer.state.clear)
            yield

    def _ends_now(self, outcome: Outcome) -> bool:
        return all(map(rewinding.same, self.now, outcome.states))

    def _states(self) -> list[Any]:
        shared = [torch_state(CPU), torch_state(self._parts.device)]
        return [*shared, np.random.get_state(), random.getstate(), *map(position, self._generators)]

    def _move_to(self, states: list[Any]) -> None:
        host, device, numpy, python, *own = states
        set_torch_state(CPU, host)
        set_torch_state(self._parts.device, device)
        np.random.set_state(numpy)
        random.setstate(python)
        for generator, state in zip(self._generators, own, strict=True):
            move_to(generator, state)


def is_finite(tensor: Tensor) -> bool:
    """Tell whether a tensor is free of NaN and infinities. One of an odd kind is taken to be."""
    return nn.parameter.is_lazy(tensor) or not _is_plain(tensor) or bool(tensor.isfinite().all())


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
