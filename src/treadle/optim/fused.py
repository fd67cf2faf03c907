"""The eager optimizer step, without the overhead of `Optimizer.step` where that is safe.

For a small model, `step` spends far longer finding its tensors than updating them. So fused Adam's
kernel is called directly, and any other optimizer is called without its idle profiler wrapper.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim

from treadle import internals

Tensors = Mapping[str, Tensor]
# For each parameter group: the kernel's lists of tensors, and the group.
KernelCalls = list[tuple[list[list[Tensor]], dict[str, Any]]]
# In the order that torch's fused kernel takes them.
_ADAM_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")


def prepare_step(
    optimizer: optim.Optimizer, parameters: Tensors, gradients: Tensors
) -> Callable[[], None]:
    """Return a function that does what `optimizer.step()` would with these gradients, by name.

    It may be called again after the gradients or the hyperparameters have changed in place.
    """
    if (calls := _fused_adam_calls(optimizer, parameters, gradients)) is not None:
        return partial(_run_kernels, calls)

    def step() -> None:
        set_gradients(parameters, gradients)
        try:
            internals.step_without_profiling(optimizer)
        finally:
            set_gradients(parameters, {})

    return step


def set_gradients(parameters: Tensors, gradients: Tensors) -> None:
    """Put the gradients in each parameter's `grad`, and clear all others."""
    for name, parameter in parameters.items():
        gradient = gradients.get(name)
        # Fused optimizers walk memory in order, and a transform may have changed the layout.
        dense = gradient is not None and gradient.layout == torch.strided
        if gradient is not None and dense and gradient.stride() != parameter.stride():
            gradient = torch.empty_like(parameter).copy_(gradient)
        parameter.grad = gradient


def _fused_adam_calls(
    optimizer: optim.Optimizer, parameters: Tensors, gradients: Tensors
) -> KernelCalls | None:
    """Return `None` if `step` would do more than call the kernel once for each group."""
    if type(optimizer) not in (optim.Adam, optim.AdamW) or "step" in vars(optimizer):
        return None
    if internals.has_step_hooks(optimizer):
        return None
    by_id = {id(parameters[name]): gradient for name, gradient in gradients.items()}
    calls: KernelCalls = []
    for group in optimizer.param_groups:
        if not (held := [p for p in group["params"] if id(p) in by_id]):
            continue
        grads, states = [by_id[id(p)] for p in held], [optimizer.state.get(p) for p in held]
        kinds = {
            (type(p), p.dtype, p.device, not grad.is_sparse and grad.stride() == p.stride())
            for p, grad in zip(held, grads, strict=True)
        }
        uniform = kinds == {(nn.Parameter, held[0].dtype, held[0].device, True)}
        if not (group["fused"] and uniform and all(states)):
            return None
        moments = [
            [state[key] for state in states if state and key in state] for key in _ADAM_STATE
        ]
        calls.append(([held, grads, *moments], group))
    return calls


def _run_kernels(calls: KernelCalls) -> None:
    for operands, group in calls:
        internals.count_up(operands[-1])
        internals.fused_adam(operands, group)
