"""Set a trainer up for evaluation, and put everything back afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from treadle.engine.modes import in_eval_mode
from treadle.engine.parts import Parts
from treadle.parallel.shards import is_sharded
from treadle.randomness import seeded


@contextmanager
def substituted(model: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """Let `weights` stand in for the model's tensors of those names, without copying any."""
    own = dict(model.named_parameters()) | dict(model.named_buffers())
    # FSDP holds on to the memory of its slices, so theirs are copied after all.
    originals = {n: own[n].data.clone() if is_sharded(own[n]) else own[n].data for n in weights}

    def put(values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            if is_sharded(own[name]):
                own[name].detach().copy_(value)
            else:
                own[name].data = value.to(own[name].device)  # A loaded one is on the CPU.

    try:
        put(weights)
        yield
    finally:
        put(originals)


def evaluation_weights(parts: Parts) -> dict[str, Tensor]:
    """Give the tensors that stand in for the model's own outside training, such as averages."""
    transforms = parts.events.transforms
    return {name: t for item in transforms for name, t in item.evaluation_weights().items()}


@contextmanager
def outside_training(parts: Parts, seed: int | None) -> Iterator[None]:
    """Set eval mode, the evaluation weights and seeded draws, and put everything back after."""
    weights = evaluation_weights(parts)
    with (
        # Not inference mode: a task may turn gradients back on, and what a model caches here
        # must be fit for training.
        torch.set_grad_enabled(False),
        in_eval_mode(parts.model),
        substituted(parts.model, weights) if weights else nullcontext(),
        nullcontext() if seed is None else seeded(seed, parts.device),
    ):
        yield
