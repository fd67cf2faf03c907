"""Step an optimizer whose update can only be checked afterwards, and roll back a non-finite one.

This copies the weights and the optimizer's state at every update, so it is used only for
optimizers that take a closure and for settings that can overflow. Ordinary settings pay nothing.
"""

import inspect
from collections.abc import Callable, Iterable

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from treadle.nested import leaves, map_leaves
from treadle.optim.groups import held_by
from treadle.optim.optimizers import needs_closure
from treadle.optim.overflow import overflow_risk


class NotFinite(Exception):
    """A closure computed a non-finite value, or the optimizer wrote one."""


class OptimizerBackup:
    """A copy of an optimizer's state and trainable parameters.

    Attributes:
        weights: Each of those parameters, with its copy.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._state, self._held = optimizer.state, set(held_by(optimizer))
        self._entries = _new_containers({key: self._state[key] for key in self._keys()})
        trainable = (p.detach() for p in self._held if p.requires_grad and not is_lazy(p))
        self.weights = [(tensor, tensor.clone()) for tensor in trainable]
        self._moments = [(tensor, tensor.clone()) for tensor in leaves(self._entries)]

    def _keys(self) -> list[Tensor]:
        """Several optimizers may share one state, and a key need not be a parameter."""
        return [key for key in self._state if key in self._held or not isinstance(key, Tensor)]

    def restore(self) -> None:
        """Restore both in place, since a compiled step holds these tensors."""
        for tensor, old in self.weights + self._moments:
            (tensor if tensor.is_sparse else tensor.data).copy_(old)
        for key in self._keys():
            del self._state[key]
        self._state.update(_new_containers(self._entries))


def _new_containers(state: dict[Tensor, object]) -> dict[Tensor, object]:
    return map_leaves(lambda tensor: tensor, state)


class GuardedOptimizer:
    """Calls `optimizer.step`, with a closure if it needs one, and checks the new weights.

    Where the closure is optional, as in sharpness-aware optimizers, only a step without one can
    show whether it is needed. So the first update of such an optimizer is guarded too.

    Attributes:
        is_needed: Whether the next update must go through `step`.
        is_always_needed: Whether every update must.
    """

    def __init__(self, optimizer: Optimizer, norm: Callable[[Iterable[Tensor]], Tensor]) -> None:
        self._optimizer, self._norm = optimizer, norm
        self._takes_closure = needs_closure(optimizer)
        self.is_always_needed = self._takes_closure or overflow_risk(optimizer) is not None
        step = type(optimizer).step
        optional = "closure" in inspect.signature(step).parameters and not self._takes_closure
        self._may_need_closure = optional and not step.__module__.startswith("torch.optim.")
        self.is_needed = self.is_always_needed or self._may_need_closure

    def step(self, closure: Callable[[], Tensor]) -> None:
        """Make one update from the gradients that `closure` sets. An error rolls it back."""
        optimizer, backup = self._optimizer, OptimizerBackup(self._optimizer)
        try:
            if not needs_closure(optimizer):
                closure()
            if not self._takes_closure:
                try:
                    optimizer.step()
                except (AssertionError, TypeError, ValueError, RuntimeError):
                    if not self._may_need_closure:
                        raise
                    backup.restore()
                    self._takes_closure = self.is_always_needed = True
                self._may_need_closure, self.is_needed = False, self.is_always_needed
            if self._takes_closure:
                optimizer.step(closure)  # type: ignore[arg-type]
            # NaN exactly where a finite weight has become non-finite.
            probes = [(0 * new).where(old.isfinite(), 0) for new, old in backup.weights]
            if probes and self._norm(probes).isnan():
                raise NotFinite
        except BaseException:
            backup.restore()
            raise
