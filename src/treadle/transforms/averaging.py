"""Weight averaging (`EMA` and `SMA`): evaluation uses the average, and training does not."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from treadle.distributed.dtensor import whole
from treadle.engine.eval_mode import substituted
from treadle.engine.rollback import conditional
from treadle.errors import SettingError
from treadle.internals import is_norm_layer
from treadle.internals.for_each import ForEach, Row
from treadle.internals.spectral_norm import singular_vectors
from treadle.internals.switching import replacing_weights
from treadle.internals.tracing import is_tracing
from treadle.model.weights import tensors_of
from treadle.optim import checks
from treadle.optim.lengths import Length, LengthConverter, check_length
from treadle.protocols import TrainerView
from treadle.transforms.weight_tracker import WeightTracker


class Average(WeightTracker):
    """A running average of one model's weights. A subclass defines `_lerp_weight`.

    Trainable parameters are averaged, and so are the running statistics of normalisation layers.
    Spectral normalization's singular vectors are computed for the averaged weight. Frozen
    parameters and all other buffers, such as integer counters, are the model's own.
    """

    order = 800  # After whatever else changes the weights.

    def __init__(self, start: Length = 0, *, in_use: bool = True) -> None:
        super().__init__()
        self.start = check_length("start", start)
        self.in_use = in_use

    def _lerp_weight(self, count: Any) -> Any:
        """Return the newest weights' coefficient in an average of `count` updates."""
        raise NotImplementedError

    @property
    def count(self) -> int:
        """The number of updates in the average."""
        return max(int(self._count), 0)

    @property
    def needs_length(self) -> bool:
        """Whether the step at which it starts depends on the length of the coming fit."""
        fresh = not self._shadows or self._is_stale(self._model)
        return fresh and isinstance(self.start, float) and self.start > 0

    def weights(self) -> dict[str, Tensor]:
        """Return the averaged tensors by name, in the model's dtypes. Empty before `start`."""
        if not self.count:
            return {}
        if self._model is None:
            return dict(self._shadows)
        own = tensors_of(self._model)
        values = {own[name]: t.to(own[name]) for name, t in self._shadows.items() if name in own}
        values |= singular_vectors(self._model, lambda t: whole(values[t]) if t in values else None)
        return {name: values[tensor] for name, tensor in own.items() if tensor in values}

    def applied(self, model: nn.Module) -> AbstractContextManager[None]:
        """Return a context in which `model` holds the average in place of its own weights."""
        return substituted(model, self._weights_for(model))

    @torch.no_grad()
    def copy_to(self, model: nn.Module) -> None:
        """Overwrite the weights of `model`, the trained one or a copy of it, with the average."""
        own, weights = tensors_of(model), self._weights_for(model)
        with replacing_weights(model):
            for name, weight in weights.items():
                own[name].copy_(weight)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Return a context in which the trainer evaluates, predicts and saves the raw weights."""
        before, self.in_use = self.in_use, False
        try:
            yield
        finally:
            self.in_use = before

    def overwrite(self, tensors: Mapping[str, Tensor]) -> None:
        """Replace the averages of these names, as `recompute_batch_norm` does."""
        for name in tensors.keys() & self._shadows.keys():
            self._shadows[name].copy_(tensors[name])

    def before_fit(self, trainer: TrainerView) -> None:
        self.before_evaluate(trainer)
        super().before_fit(trainer)

    def before_evaluate(self, trainer: TrainerView) -> None:
        if self._model is not None and self._model is not trainer.model:
            raise SettingError(
                f"This {self!r} holds the average of another model. Give each trainer a new one."
            )
        used = [item for item in trainer.callbacks if isinstance(item, Average) and item.in_use]
        if len(used) > 1:
            raise SettingError(
                f"Evaluation can use one average, but there are {used}. Pass all but one "
                "in_use=False: they are still maintained."
            )

    @conditional
    def after_update(self, model: nn.Module, applied: Tensor | bool = True) -> None:
        """Update the average. Traced code cannot branch, and passes whether there was an update."""
        count = self._count_update(model, applied)  # It is 0 or less before `start`.
        if is_tracing():
            weight = self._lerp_weight(count.clamp(min=1).double()) * ((count > 0) & applied)
            pairs = zip(self._shadows.values(), self._live, strict=True)
            _move([{"shadow": shadow, "live": live} for shadow, live in pairs], {"weight": weight})
        elif count > 0 and self._live:
            self._lerp(self._lerp_weight(count))

    def evaluation_weights(self) -> dict[str, Tensor]:
        return self.weights() if self.in_use and not self._is_stale(self._model) else {}

    def _first_count(self, trainer: TrainerView) -> int:
        return -LengthConverter(trainer.plan, self).steps(self.start)

    def _tracked_tensors(self, model: nn.Module) -> dict[str, Tensor]:
        trainable = super()._tracked_tensors(model)
        statistics = {
            buffer
            for module in model.modules()
            if is_norm_layer(module)
            for buffer in module.buffers(recurse=False)
            if buffer.is_floating_point() and not nn.parameter.is_lazy(buffer)
        }
        # A parameter that was frozen after training still differs from its average.
        return {
            name: tensor
            for name, tensor in tensors_of(model).items()
            if name in trainable or name in self._shadows or tensor in statistics
            if not nn.parameter.is_lazy(tensor)
        }

    def _weights_for(self, model: nn.Module) -> dict[str, Tensor]:
        own, weights = tensors_of(model), self.weights()
        for name, weight in weights.items():
            if name not in own or own[name].shape != weight.shape:
                raise SettingError(
                    f"The average has {name} of shape {tuple(weight.shape)}, and this model does "
                    "not. Pass the model that was trained, or a copy of it."
                )
        return {name: weight.to(own[name]) for name, weight in weights.items()}


@ForEach
def _move(row: Row, _: Any) -> None:
    """The statistics of a failed update are not finite, and have yet to be rolled back."""
    shadow, weight = row["shadow"], row["weight"]
    moved = shadow.lerp(row["live"].to(shadow.dtype), weight.to(shadow.dtype))
    shadow.copy_(torch.where(weight > 0, moved, shadow))


class EMA(Average):
    """An exponential moving average of the weights, for evaluation, prediction and saving.

    After each update, `average = decay * average + (1 - decay) * weights`. It starts from zero and
    is bias-corrected by `1 - decay**n`, so the initial weights have no part in it. It covers the
    trainable parameters and the running statistics of normalisation layers.

    Args:
        decay: The coefficient of the old average, below 1.
        start: When averaging begins, counted from the start of its first fit: steps (`100`), a
            fraction of that fit (`0.75`) or epochs (`"2 epochs"`).
        in_use: Whether evaluation, prediction and saved weights use the average. With `False` it
            is only maintained.

    Until `start`, the live weights are used. If `start` is a fraction, that fit cannot be resumed
    with more epochs. The average is kept in float32 or wider, with tied weights once. Frozen
    parameters join it when they are unfrozen. `spectral_norm` gets the singular vectors of the
    averaged weight, and other buffers are the model's own.

    An average continues across fits, but starts anew if you replace the model's weights between
    them. It belongs to one model, so each trainer needs its own. To keep several, give all but one
    `in_use=False`.

    >>> import treadle as td
    >>> model, ema = nn.Linear(1, 1, bias=False), EMA(0.5)
    >>> _ = nn.init.zeros_(model.weight)
    >>> trainer = td.Trainer(model, nn.L1Loss(), optimizer="sgd", lr=3, callbacks=[ema])
    >>> _ = trainer.fit((torch.ones(2, 1), torch.full((2,), 9.0)), steps=2, progress=False)
    >>> model.weight.item(), ema.weights()["weight"].item()  # The weight was 3, then 6.
    (6.0, 5.0)
    """

    def __init__(self, decay: float = 0.999, start: Length = 0, *, in_use: bool = True) -> None:
        super().__init__(start, in_use=in_use)
        self.decay = checks.number("decay", decay, high=1.0)
        if self.decay == 1:
            raise SettingError("decay must be below 1, as 0.999 is. For a plain mean, use td.SMA.")

    def _lerp_weight(self, count: Any) -> Any:
        return (1 - self.decay) / (1 - self.decay**count)

    def __repr__(self) -> str:
        return f"EMA({self.decay}, start={self.start!r})"


class SMA(Average):
    """Stochastic weight averaging (SWA): the mean of the weights after each update from `start` on.

    It covers the trainable parameters and the running statistics of normalisation layers. See also
    `recompute_batch_norm`, and Izmailov et al. (2018).

    Args:
        start: When averaging begins, counted from the start of its first fit: steps (`100`), a
            fraction of that fit (`0.75`) or epochs (`"2 epochs"`).
        in_use: Whether evaluation, prediction and saved weights use the average. With `False` it
            is only maintained.

    It has the methods of `EMA`, and follows the same rules.

    >>> import treadle as td
    >>> model, sma = nn.Linear(1, 1, bias=False), SMA(start=1)
    >>> _ = nn.init.zeros_(model.weight)
    >>> trainer = td.Trainer(model, nn.L1Loss(), optimizer="sgd", lr=1, callbacks=[sma])
    >>> _ = trainer.fit((torch.ones(2, 1), torch.full((2,), 9.0)), steps=3, progress=False)
    >>> sma.weights()["weight"].item()  # The weight was 1, 2 and 3.
    2.5
    """

    def _lerp_weight(self, count: Any) -> Any:
        return 1 / count

    def __repr__(self) -> str:
        return f"SMA(start={self.start!r})"
