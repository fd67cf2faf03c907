"""Recompute BatchNorm's running statistics, as averaged weights need."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, closing
from itertools import chain
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from treadle.data import open_source
from treadle.data.sharded import Replicated
from treadle.distributed.sync_batch_norm import BATCH_NORMS
from treadle.errors import DataError
from treadle.model.weights import floating_type
from treadle.nested import leaves
from treadle.protocols import TrainerView
from treadle.transforms.averaging import Average


class Evaluator(TrainerView, Protocol):
    """The part of `Trainer` that `recompute_batch_norm` uses."""

    @property
    def device(self) -> torch.device: ...
    @property
    def seed(self) -> int: ...

    def evaluate(self, data: Any, *, metrics: Any = ..., model_kwargs: Any = ...) -> Any: ...
    def predict(self, data: Any, *, model_kwargs: Any = ...) -> Any: ...


def recompute_batch_norm(
    trainer: Evaluator,
    data: Any,
    *,
    batch_size: int | Literal["auto"] | None = "auto",
    shuffle: bool = True,
    model_kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Set each BatchNorm layer's running statistics to their mean over the batches of `data`.

    The statistics are those of the evaluation weights: an average's if one is in use, else the
    model's. They equal those of torch's `update_bn`, except that dropout is off and frozen layers
    keep theirs.

    Args:
        trainer: The trainer whose model, or weight average, is updated.
        data: Data as for `fit`. The inputs alone are enough if they are one array.
        batch_size: As for `fit`.
        shuffle: As for `fit`.
        model_kwargs: Keyword arguments for each call of the model.

    Batch transforms apply as in evaluation, and `num_batches_tracked` stays as it was.

    >>> import treadle as td
    >>> trainer = td.Trainer(nn.BatchNorm1d(1), nn.MSELoss())
    >>> recompute_batch_norm(trainer, torch.tensor([[1.0], [3.0]]))
    >>> trainer.model.running_mean, trainer.model.running_var
    (tensor([2.]), tensor([2.]))
    """
    layers = [module for module in trainer.model.modules() if _can_recompute(module)]
    if not layers:
        return
    dtype = torch.promote_types(floating_type(trainer.model), torch.float32)
    source = open_source(
        data,
        name="data",
        batch_size=batch_size,
        shuffle=shuffle,
        training=True,
        seed=trainer.seed,
        device=trainer.device,
        dtype=dtype,
    )
    with closing(source.epoch(0)) as batches, ExitStack() as rollback, ExitStack() as cleanup:
        hook = _StatisticsHook(rollback, cleanup)
        for layer in layers:
            cleanup.callback(layer.register_forward_pre_hook(hook.prepare).remove)
            cleanup.callback(setattr, layer, "training", layer.training)
            cleanup.callback(setattr, layer, "momentum", layer.momentum)
        first = next(batches)
        unsharded = Replicated(chain([first], batches))  # All ranks compute the same statistics.
        if len(leaves(first)) == 1:
            trainer.predict(unsharded, model_kwargs=model_kwargs)
        else:
            trainer.evaluate(unsharded, metrics=(), model_kwargs=model_kwargs)
        statistics = hook.results(trainer.model)
        rollback.pop_all()
    for callback in trainer.callbacks:
        # A half-precision model was evaluated on a rounded copy of the average's tensors.
        if isinstance(callback, Average) and callback.evaluation_weights():
            callback.overwrite(statistics)


class _StatisticsHook:
    """A forward pre-hook that runs BatchNorm layers in train mode within an evaluation."""

    def __init__(self, rollback: ExitStack, cleanup: ExitStack) -> None:
        self._rollback = rollback
        self._cleanup = cleanup
        self._calls: Counter[nn.Module] = Counter()
        self._statistics: dict[Tensor, Tensor] = {}

    def prepare(self, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        layer.training = inputs[0].numel() > layer.num_features  # One value has no variance.
        if not layer.training:
            return
        self._calls[layer] += 1
        layer.momentum = 1 / self._calls[layer]
        if self._calls[layer] == 1:
            # Only now is it known whether the buffers hold the model's memory or an average's.
            for buffer in (layer.running_mean, layer.running_var):
                memory = self._statistics[buffer] = buffer.data
                self._rollback.callback(memory.copy_, memory.clone())
            counter = layer.num_batches_tracked
            self._cleanup.callback(counter.copy_, counter.clone())
            layer.reset_running_stats()

    def results(self, model: nn.Module) -> dict[str, Tensor]:
        found = self._statistics
        if not found:
            raise DataError(
                "No BatchNorm layer saw more than one value per channel. Use larger batches."
            )
        named = {name: found[buffer] for name, buffer in model.named_buffers() if buffer in found}
        for name, values in named.items():
            if not values.isfinite().all():
                raise DataError(
                    f"`data` makes {name} NaN or infinite, so the statistics stay as they were. "
                    "Look for such values in the inputs."
                )
        return named


def _can_recompute(module: nn.Module) -> bool:
    trainable = [parameter.requires_grad for parameter in module.parameters()]
    frozen = bool(trainable) and not any(trainable)
    return isinstance(module, BATCH_NORMS) and module.track_running_stats and not frozen
