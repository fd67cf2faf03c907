"""Run an extra eager forward and backward pass on the current batch, without side effects."""

from collections.abc import Callable
from typing import Protocol, cast

import torch
from torch import Tensor

from treadle.checkpoint.state.copying import is_lazy
from treadle.diagnose.hooks import Choices, forward_hooks
from treadle.diagnose.trial import StepUndo
from treadle.engine.error_hints import explain_error
from treadle.engine.gradients import Backward, Gradients
from treadle.engine.loop import Loop
from treadle.engine.parts import Parts
from treadle.engine.step import Step
from treadle.errors import SettingError
from treadle.internals.interception import uncompiled
from treadle.nested import leaves, map_leaves
from treadle.optim.groups import held_by
from treadle.protocols import TrainerView


class _Probed(Protocol):
    def probe_step(self) -> dict[str, Tensor]: ...


def sample(
    trainer: TrainerView, modules: Choices, note: Callable[[str, Tensor], None]
) -> dict[str, Tensor]:
    """Probe the step, and call `note` with each chosen module's first floating output."""

    def hook(name: str, module: object, inputs: object, output: object) -> None:
        floating = (t for t in leaves(output) if t.is_floating_point() and t.numel())
        if (values := next(floating, None)) is not None:
            note(name, values)

    with forward_hooks(trainer.model, hook, modules):
        return cast(_Probed, trainer).probe_step()


def probe(loop: Loop) -> dict[str, Tensor]:
    """Return the gradients of the latest training batch, by parameter name, working eagerly.

    The random draws are those that the next eager update will make.
    """
    parts = loop.parts
    if parts.status.stage != "train" or parts.status.batch is None or is_lazy(parts.model):
        raise SettingError(
            "probe_step needs a training batch and a model without lazy layers. Call it in "
            "before_step or after_step."
        )
    gradients: dict[str, Tensor] = {}
    with StepUndo(parts).trial(), torch.enable_grad(), uncompiled():
        for step in loop.runner.steps:
            gradients |= _gradients(parts, step)
    return gradients


def _gradients(parts: Parts, step: Step) -> dict[str, Tensor]:
    batch = map_leaves(torch.clone, parts.status.batch)  # The model may work on it in place.
    scale = 1.0 if parts.precision.scale is None else parts.precision.scale
    trained = set(held_by(step.optimizer))
    named: Gradients = {name: p for name, p in parts.model.named_parameters() if p in trained}
    parts.model.zero_grad()
    try:
        found = Backward()(step.compute_loss(batch).loss * scale, named)
    except Exception as error:
        explain_error(error, step.forward, [batch], parts.status.step == 0)
    return {name: gradient.div_(scale) for name, gradient in found.items()}
