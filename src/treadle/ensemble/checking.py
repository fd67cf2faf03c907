"""Compare a mapped step with a member's own, on the batch that is about to be used."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle.engine.step import Step
from treadle.ensemble.stack import Stack, Tensors, measurement, weight_of
from treadle.internals.draws import RowMajorDraws
from treadle.randomness import seeded


class Mismatch(Exception):
    """Says how a mapped step departs from a member's own."""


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
                raise Mismatch(f"the model cannot read a tensor's {name}")
        return result


def check_mapping(stack: Stack, batch: Any, place: int, step: Step, own_batch: Any) -> bool:
    """Raise `Mismatch` unless the member at `place` gets the same mapped as from its own `step`.

    That covers the loss, its weight, the gradients and the buffers, and changes none of them. Both
    sides draw the same random numbers. Return false if a batch that is not finite left it open.
    """
    device = next(iter(stack.tensors.values())).device
    with seeded(0, device), RowMajorDraws():
        wanted = _alone(step, own_batch)
    if wanted is None:
        return False
    saved = stack.save_buffers()
    try:
        stack.randomness = "same"
        with seeded(0, device), RowMajorDraws():
            numbers, names = stack.measure_and_judge(batch)
        gradients = {name: stack.gradient_views[place][name] for name in names}
        buffers = {name: tensor[place] for name, tensor in stack.save_buffers().items()}
    finally:
        stack.randomness = "different"
        stack.restore_buffers(saved)
    for found, own in zip(_named(numbers[place], gradients, buffers), wanted, strict=True):
        if name := disagreement(found, own):
            raise Mismatch(f"{name} is not that of member {place} alone")
    return True


def _alone(step: Step, batch: Any) -> list[Tensors] | None:
    saved = step.buffers.save()
    try:
        with _NoAutogradReads():
            output = step.predict_loss(batch)
        found, loss = step.differentiate(output.loss), output.loss.detach()
        with torch.no_grad():
            weight = weight_of(output, batch)
            gradients, healthy, report = step.judge(measurement(found, loss, weight))
            buffers = {name: b.clone() for name, b in step.forward.model.named_buffers()}
    finally:
        step.buffers.restore(saved)
    return _named(loss.new_tensor(report.numbers), gradients, buffers) if healthy else None


def _named(numbers: Tensor, gradients: Tensors, buffers: Tensors) -> list[Tensors]:
    return [
        {"the loss": numbers[1]},
        {"the weight of the loss": numbers[2]},
        {f"the gradient of {name}": gradient for name, gradient in gradients.items()},
        *({f"the buffer {name}": buffers[name]} for name in sorted(buffers)),
    ]


def disagreement(found: Tensors, wanted: Tensors) -> str | None:
    if names := found.keys() ^ wanted.keys():
        return min(names)
    largest = max(
        (t.double().nan_to_num(0, 0, 0).norm().item() for t in wanted.values()), default=0
    )
    for name, own in wanted.items():
        if found[name].equal(own):
            continue
        if not own.is_floating_point():
            return name
        eps = torch.finfo(own.dtype).eps
        if not (found[name] - own).nan_to_num(0).norm() <= 10 * eps**0.5 * own.nan_to_num(
            0, 0, 0
        ).norm() + 100 * eps * max(largest, 1e-2):
            return name
    return None
