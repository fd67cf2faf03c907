"""The eager optimizer step, without the overhead of `Optimizer.step` where that is safe.

For a small model, `step` spends far longer finding its tensors than updating them. So the fused
kernels of Adam and of SGD with momentum are called directly, and any other optimizer is called
without its idle profiler wrapper.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn, optim

from treadle import internals
from treadle.optim.combined import MultiOptimizer

Tensors = Mapping[str, Tensor]
# For each parameter group: the names of its gradients, the kernel's other lists, and the group.
KernelCalls = list[tuple[list[str], list[Tensor], list[list[Tensor]], dict[str, Any]]]
Operands = list[tuple[list[list[Tensor]], dict[str, Any]]]
# In the order that torch's fused kernels take them.
_ADAM_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
_SGD_STATE = ("momentum_buffer",)


class EagerOptimizer:
    """Does what `optimizer.step()` would, with gradients that are given by name."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._several = optimizer if type(optimizer) is MultiOptimizer else None
        members = [*self._several.members.values()] if self._several else [optimizer]
        self._optimizers = {optimizer, *members}
        kinds = set(map(type, members))
        self._adam, self._sgd = kinds <= {optim.Adam, optim.AdamW}, kinds == {optim.SGD}
        self._calls: KernelCalls | None = None
        self._sources: list[object] = []  # All that `_calls` was made from.

    def prepare(self, parameters: Tensors, gradients: Tensors) -> Callable[[], None]:
        """Return the step. It can be called again after the gradients have changed in place."""
        fused = self._fused(parameters, gradients)
        return fused or partial(self._plain_step, parameters, gradients)

    def _fused(self, parameters: Tensors, gradients: Tensors) -> Callable[[], None] | None:
        """Return the step, if it would only call a fused kernel once for each group."""
        optimizer = self._optimizer
        if not (self._adam or self._sgd):
            return None
        for each in self._optimizers:
            if "step" in vars(each) or internals.has_step_hooks(each):
                return None
        if self._several:
            self._several.check_members()
        groups, state = optimizer.param_groups, optimizer.state
        sources = [parameters, *gradients, *state, *chain(*map(dict.values, state.values()))]
        for group in groups:
            sources += group, group["fused"], *group["params"]
        if len(sources) != len(self._sources) or not all(map(is_, sources, self._sources)):
            keys = _ADAM_STATE if self._adam else _SGD_STATE
            self._calls = _kernel_calls(optimizer, parameters, gradients, keys)
            self._sources = sources
        if self._calls is None:
            return None
        operands = []
        for names, held, moments, group in self._calls:
            grads = [gradients[name] for name in names]
            for parameter, grad in zip(held, grads, strict=True):
                if grad.is_sparse or grad.stride() != parameter.stride():
                    return None
            operands.append(([held, grads, *moments], group))
        return partial(_run_adam if self._adam else _run_sgd, operands)

    def _plain_step(self, parameters: Tensors, gradients: Tensors) -> None:
        set_gradients(parameters, gradients)
        try:
            internals.step_without_profiling(self._optimizer)
        finally:
            clear_gradients(parameters)


def clear_gradients(parameters: Tensors) -> None:
    """Set each parameter's `grad` to `None`."""
    for parameter in parameters.values():
        parameter.grad = None


def set_gradients(parameters: Tensors, gradients: Tensors) -> None:
    """Put the gradients in each parameter's `grad`, and clear all others."""
    for name, parameter in parameters.items():
        gradient = gradients.get(name)
        # Fused optimizers walk memory in order, and a transform may have changed the layout.
        dense = gradient is not None and gradient.layout == torch.strided
        if gradient is not None and dense and gradient.stride() != parameter.stride():
            gradient = torch.empty_like(parameter).copy_(gradient)
        parameter.grad = gradient


def _kernel_calls(
    optimizer: optim.Optimizer, parameters: Tensors, gradients: Tensors, keys: tuple[str, ...]
) -> KernelCalls | None:
    names = {id(parameters[name]): name for name in gradients}
    calls: KernelCalls = []
    for group in optimizer.param_groups:
        if not (held := [p for p in group["params"] if id(p) in names]):
            continue
        states = [optimizer.state.get(p, {}) for p in held]
        kinds = {(type(p), p.dtype, p.device) for p in held}
        uniform = kinds == {(nn.Parameter, held[0].dtype, held[0].device)}
        if not (group["fused"] and uniform and all(s.get(keys[0]) is not None for s in states)):
            return None
        moments = [[state[key] for state in states if key in state] for key in keys]
        calls.append(([names[id(p)] for p in held], held, moments, group))
    return calls


def _run_adam(calls: Operands) -> None:
    for operands, group in calls:
        internals.count_up(operands[-1])
        internals.fused_adam(operands, group)


def _run_sgd(calls: Operands) -> None:
    for operands, group in calls:
        internals.fused_sgd(operands, group)
