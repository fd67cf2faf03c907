"""Verify a step under `vmap` against a member's own, on the batch that is about to be used."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from treadle.compile.errors import Mismatch
from treadle.compile.verification import verify
from treadle.engine.step import Step
from treadle.ensemble.stack import Stack, Tensors, batch_gradients, weight_of
from treadle.internals.draws import RowMajorDraws
from treadle.nested import leaves, map_leaves
from treadle.randomness import seeded


class _NoAutogradReads(TorchFunctionMode):
    """Under `vmap` no tensor seems to need a gradient, so code that asks takes another branch.

    That branch, such as a hook that clips, may agree on the batches compared and differ later.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(getattr(func, "__self__", None), "__name__", None)
        if name in ("requires_grad", "grad_fn") and result:
            reader = sys._getframe(1).f_globals.get("__name__", "")
            if not reader.startswith("treadle."):
                raise Mismatch(f"under vmap, the model cannot read a tensor's {name}")
        return result


def verify_vmap(stack: Stack, batch: Any, member: int, step: Step, own_batch: Any) -> bool:
    """Raise `Mismatch` unless `member` gets the same under `vmap` as from its own `step`.

    That covers the loss, its weight, the gradients and the buffers, and changes none of them. Both
    sides draw the same random numbers. Return false if a batch that is not finite left it open.
    """
    weights = list(step.forward.model.parameters())
    device, rows = weights[0].device, leaves(own_batch)

    def run(function: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
        with seeded(0, device), RowMajorDraws():
            return function(*arguments)

    alone, mapped = (
        partial(run, _alone, step, own_batch),
        partial(run, _mapped, stack, batch, member),
    )
    return verify(alone, mapped, (), weights + rows, device, perturbed=rows)


def _alone(step: Step, batch: Any) -> dict[str, Any]:
    saved = step.buffers.save()
    try:
        with _NoAutogradReads():
            output = step.compute_loss(map_leaves(torch.clone, batch))
        found, weight = step.backward(output.loss, step.parameters), weight_of(output, batch)
        with torch.no_grad():
            gradients, _, report = step.unscale_and_check(
                batch_gradients(found, output.loss.detach(), weight)
            )
            buffers = {name: b.clone() for name, b in step.forward.model.named_buffers()}
    finally:
        step.buffers.restore(saved)
    return _named(report.numbers, gradients, buffers)


def _mapped(stack: Stack, batch: Any, member: int) -> dict[str, Any]:
    saved = stack.save_buffers()
    try:
        stack.randomness = "same"
        numbers, names = stack.forward_backward(map_leaves(torch.clone, batch))
        gradients = {name: stack.gradient_views[member][name] for name in names}
        buffers = {name: tensor[member] for name, tensor in stack.save_buffers().items()}
    finally:
        stack.randomness = "different"
        stack.restore_buffers(saved)
    return _named(numbers[member], gradients, buffers)


def _named(numbers: Any, gradients: Tensors, buffers: Tensors) -> dict[str, Any]:
    applied, loss, weight, _ = numbers.tolist()
    if not applied:  # The member will make this update by itself.
        return {"loss": math.nan}
    return {"loss": loss, "loss's weight": weight, "gradient of": gradients, "buffer": buffers}
