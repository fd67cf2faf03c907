"""Run a failed update again with hooks, find its first non-finite value, and undo it.

So a healthy update records nothing but the RNG state in which it began.
"""

import copy
import math
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle.compile.compiler import Compiler
from treadle.diagnose.trial import StepUndo, early_transforms
from treadle.engine.events import overriding
from treadle.engine.gradients import Gradients, GradientSync, global_norm
from treadle.engine.loop import Failure
from treadle.engine.runner import Runners, StepRunner
from treadle.engine.step import Step
from treadle.errors import Origin
from treadle.internals.interception import uncompiled
from treadle.nested import leaves, map_leaves
from treadle.optim import needs_closure
from treadle.optim.guarded import OptimizerBackup
from treadle.optim.overflow import overflow_risk
from treadle.protocols import Output, Transform


class Fault(NamedTuple):
    """Where a replay first met a non-finite value."""

    origin: Origin
    name: str | None = None
    phase: str | None = None


class Outcome(NamedTuple):
    """The result of a replay.

    Attributes:
        fault: `None` if the update was applied.
        exact: Whether it left every generator where the failed update did, so drew as that did.
    """

    fault: Fault | None
    loss: float
    exact: bool


class _Watcher(Transform):
    """Records the first place with a non-finite value. It is tensor code, so it can be compiled."""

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
        self._find_first(~output.loss.isfinite())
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
        self._find_first(True)
        return gradients

    def _find_first(self, harmed: Tensor | bool) -> None:
        """Read the trail. Masks hold -inf by design, so that counts only if it propagates."""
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
    """Replays of the update that has just failed. `clean` is whether its batches were finite.

    Attributes:
        torch_drew: After a `run`: whether the failed update drew random numbers from torch.
    """

    def __init__(self, failure: Failure, clean: bool) -> None:
        self._fit, self._rng_state = failure.fit, failure.rng_state
        parts = self._parts = failure.fit.parts
        self._compiler = Compiler(True)
        self._watcher = _Watcher(parts.model, parts.device)
        self._transforms = [self._watcher, *early_transforms(parts)]
        if clean and failure.fit.forward.batch_transforms:  # Only they can have spoilt the batch.
            self._transforms.append(_BatchWatcher(self._watcher))
        # A replay with other draws or data may be applied, as may an earlier step of the update.
        self._backup = OptimizerBackup(parts.optimizer)
        self._undo = StepUndo(parts, parts.optimizer, parts.optimizer.param_groups)
        self.torch_drew = False

    def run(self, window: list[Any], compiled: bool = False) -> Outcome:
        """Make the update from its RNG state, and undo it. An eager replay must come first."""
        watcher = self._watcher
        watcher.reset()
        with ExitStack() as stack:
            stack.callback(self._undo.restore)
            stack.callback(self._backup.restore)
            if not compiled:  # Recording would keep a compiled replay eager.
                stack.enter_context(self._undo.recording())
                stack.enter_context(uncompiled())  # The user's compiled graphs lack the hooks.
            for name, module in self._parts.model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hook = partial(watcher.hook, watcher.numbers["module", name])
                    stack.enter_context(module.register_forward_hook(hook))
            runner = self._twin(compiled)
            if self._rng_state is not None:
                self.torch_drew = self._parts.random.rewind(self._rng_state)
            result = runner.update(map_leaves(torch.clone, window), True)
            applied, loss, _, _ = result.numbers.tolist()
            fault = self._fault(loss)._replace(phase=runner.phase)
            fell_back = any(isinstance(p, Exception) for p in self._compiler.programs.values())
            return Outcome(None if applied else fault, loss, not (self._undo.drew() or fell_back))

    def _fault(self, loss: float) -> Fault:
        first, optimizer = int(self._watcher.first), self._parts.optimizer
        fault = self._watcher.places[first] if first >= 0 else None
        if not math.isfinite(loss) and not (fault and fault.origin in ("module", "transform")):
            return Fault("loss")
        risky = needs_closure(optimizer) or overflow_risk(optimizer)
        return fault or Fault("optimizer" if risky else "transform")

    def _twin(self, compiled: bool) -> StepRunner:
        """Build the update anew, so that the fit's own programs and choices stay as they are."""
        runners = self._compiler if compiled else Runners()

        def make(step: Step) -> StepRunner:
            forward, transforms = copy.copy(step.forward), self._transforms
            forward.batch_transforms = overriding(transforms, "on_batch")
            forward.output_transforms = overriding(transforms, "on_output")
            return runners.for_step(
                type(step)(forward, step.optimizer, transforms, step.accumulate, GradientSync())
            )

        twin = self._fit.runner.rebuild(make)
        twin.load_state_dict(self._fit.runner.state_dict())
        return twin


def is_finite(tensor: Tensor) -> bool:
    """Return whether a tensor is finite. A lazy, sparse or nested one is taken to be."""
    return nn.parameter.is_lazy(tensor) or not _is_plain(tensor) or bool(tensor.isfinite().all())


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
