"""Set a trainer up for evaluation, and put everything back afterwards."""

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from treadle.copies import host_copy
from treadle.engine.parts import Parts
from treadle.engine.rollback import Buffers
from treadle.errors import TreadleWarning
from treadle.internals import all_modules, buffer_slots, is_norm_layer, unsaved_buffer_names
from treadle.internals.switching import in_train_mode, modes_of, switched
from treadle.model.weights import tensors_of
from treadle.randomness import seeded


@contextmanager
def swapped_data(values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Within the block, swap each tensor's `data` for its value."""
    originals = {own: own.data.clone() if _is_subclass(own) else own.data for own in values}

    def put(values: Mapping[Tensor, Tensor]) -> None:
        for own, value in values.items():
            if _is_subclass(own):
                own.detach().copy_(value)
            else:
                own.data = value.to(own.device)  # A loaded one is on the CPU.

    try:
        put(values)
        yield
    finally:
        put(originals)


def _is_subclass(tensor: Tensor) -> bool:
    """A tensor subclass keeps its memory elsewhere, so its values must be copied after all."""
    return type(tensor.data) is not Tensor


@contextmanager
def substituted(model: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """Within the block, use `weights` in place of the model's own, without copying any."""
    own, modes = tensors_of(model), modes_of(model)
    values = {own[name]: value for name, value in weights.items()}
    with in_train_mode(model), swapped_data(values), switched(modes):
        yield


def evaluation_weights(parts: Parts) -> dict[str, Tensor]:
    """Return the weights that evaluation uses in place of the model's own, such as an EMA."""
    transforms = parts.events.transforms
    return {name: t for item in transforms for name, t in item.evaluation_weights().items()}


def exported_state(parts: Parts, model: nn.Module) -> dict[str, Any]:
    """Return the state of the model, or of a part of it, with which a new one evaluates alike."""
    own = tensors_of(parts.model)
    values = {own[name]: value for name, value in evaluation_weights(parts).items()}
    with (
        parts.modes.optimizer_in_eval_mode() as averaged,
        in_train_mode(model) as unmerged,
        swapped_data(values),
    ):
        state = model.state_dict()
        # Values that are in the model's own memory are there only for now.
        return host_copy(state) if averaged or unmerged or any(map(_is_subclass, values)) else state


@contextmanager
def evaluating(parts: Parts, seed: int | None) -> Iterator[None]:
    """Within the block, set eval mode, the evaluation weights and a seeded RNG state."""
    weights = evaluation_weights(parts)
    with (
        # Not inference mode: a task may turn gradients back on, and what a model caches here
        # must be fit for training.
        torch.set_grad_enabled(False),
        parts.modes.optimizer_in_eval_mode(),
        substituted(parts.model, weights) if weights else nullcontext(),
        parts.modes.in_eval_mode(),
        _guarding_buffers(parts.model) if parts.modes.fitting else nullcontext(),
        nullcontext() if seed is None else seeded(seed, parts.device),
    ):
        yield


@contextmanager
def _guarding_buffers(model: nn.Module) -> Iterator[None]:
    """Keep held-out data out of torch's quantization observers, which ignore the mode.

    Any other module may change its buffers on purpose, so those are only reported.
    """
    quantization = sys.modules.get("torch.ao.quantization")
    kinds = (quantization.ObserverBase, quantization.FakeQuantizeBase) if quantization else ()
    modules = [module for module in all_modules(model) if buffer_slots(module)]
    before = [
        (module, name, buffer.clone())
        for module in modules
        if not (isinstance(module, kinds) or is_norm_layer(module))
        for name, buffer in buffer_slots(module).items()
        if type(buffer) is Tensor and buffer.layout == torch.strided
        if name not in unsaved_buffer_names(module)
    ]
    with ExitStack() as undo:
        if observers := [module for module in modules if isinstance(module, kinds)]:
            buffers = Buffers(nn.ModuleList(observers), [])
            undo.callback(buffers.restore, buffers.save())
        yield
    for module, name, old in before:
        if not _is_unchanged(dict(buffer_slots(module).items()).get(name), old):
            warnings.warn(
                f"Evaluation changed the buffer {type(module).__name__}.{name}, so held-out data "
                "can affect training. Unless that is meant, update it only `if self.training`.",
                TreadleWarning,
                stacklevel=2,
            )


def _is_unchanged(now: Tensor | None, old: Tensor) -> bool:
    if now is None or now.shape != old.shape:  # A cache that has grown.
        return True
    return torch.equal(now, old) or bool(((now == old) | (now.isnan() & old.isnan())).all())
