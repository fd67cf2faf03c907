"""A mean and a deviation for each tensor: measuring them, applying them and undoing them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.errors import DataError, ModelError
from treadle.metrics.pieces import double
from treadle.nested import leaves, map_leaves

# A deviation below this share of the mean is only rounding.
CONSTANT = 1e-14
# Types with more digits than float32 holds.
WIDE_TYPES = (torch.float64, torch.int32, torch.int64)


class Scale(nn.Module):
    """The statistics of one tensor, with an axis of length one wherever they are shared."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)

    def forward(self, values: Tensor) -> Tensor:
        mean, deviation = self._against(values, "The data")
        return (values.to(torch.promote_types(values.dtype, mean.dtype)) - mean) / deviation

    def undo(self, values: Tensor) -> Tensor:
        """Bring scaled values back to the data's units."""
        mean, deviation = self._against(values, "The prediction")
        return values * deviation + mean

    def _against(self, values: Tensor, label: str) -> tuple[Tensor, Tensor]:
        """Give the statistics in a shape that broadcasts over `values` as it was measured."""
        shape = self.mean.shape
        if self.mean.numel() == 1:
            return self.mean.reshape([1] * values.ndim), self.deviation.reshape([1] * values.ndim)
        fits = values.ndim == len(shape) and all(
            size == 1 or size == values.shape[axis] for axis, size in enumerate(shape)
        )
        if not fits:
            wanted = ", ".join("any" if size == 1 else str(size) for size in shape)
            raise DataError(
                f"{label} has shape {tuple(values.shape)}, but Standardize was fitted on "
                f"({wanted}). Keep to that shape, or scale all values alike with axis=None."
            )
        return self.mean, self.deviation


class Moments:
    """Adds up a mean and a variance in float64, for each place along `axis`. Skips NaN."""

    def __init__(self, axis: int | None) -> None:
        self._axis = axis
        self._count: Any = 0
        self._origin: Any = None
        self._mean: Any = 0.0
        self._squares: Any = 0.0

    def add(self, batch: Tensor) -> None:
        """Merge a batch in, by the rule of Chan, Golub and LeVeque."""
        self._dtype = torch.float64 if batch.dtype in WIDE_TYPES else torch.float32
        values = double(batch)
        shared = [axis for axis in range(values.ndim) if axis != self._axis]
        finite = values.isfinite()
        values = values.where(finite, torch.nan)
        # Sums about a typical value keep the digits of a large offset.
        typical = values.nanmean(shared, keepdim=True).nan_to_num()
        if self._origin is not None and typical.shape != self._origin.shape:
            raise DataError(
                f"Training batches differ in their number of features: one has the shape "
                f"{tuple(batch.shape)}. Give Standardize an axis of fixed size, or axis=None."
            )
        first = self._origin is None
        self._origin = typical if first else self._origin.where(self._count > 0, typical)
        values -= self._origin
        number = finite.sum(shared, keepdim=True).double()
        mean = values.nansum(shared, keepdim=True) / number.clamp(min=1)
        squares = values.sub_(mean).square_().nansum(shared, keepdim=True)
        shift, share = mean - self._mean, number / (self._count + number).clamp(min=1)
        self._squares = self._squares + squares + shift.square() * self._count * share
        self._mean = self._mean + shift * share
        self._count = self._count + number

    def scale(self) -> Scale:
        """Give the result. What is constant is only centred."""
        mean = self._origin + self._mean
        deviation = (self._squares / self._count.clamp(min=1)).sqrt()
        deviation = deviation.where(deviation > CONSTANT * mean.abs(), 1.0)
        return Scale(mean.to(self._dtype), deviation.to(self._dtype))


def map_named(function: Callable[[str, Tensor], Tensor], value: Any) -> Any:
    """Rebuild `value` with `function(name, tensor)`: a name is a key, or else a position.

    >>> map_named(lambda name, _: name, {"a": torch.ones(1), "b": (torch.ones(1), torch.ones(1))})
    {'a': 'a', 'b': ('b 0', 'b 1')}
    """
    if not isinstance(value, Mapping):
        return _map_numbered(function, value, "")
    return {
        key: function(str(key), item)
        if isinstance(item, Tensor)
        else _map_numbered(function, item, f"{key} ")
        for key, item in value.items()
    }


def _map_numbered(function: Callable[[str, Tensor], Tensor], value: Any, prefix: str) -> Any:
    names: list[str] = []

    def visit(tensor: Tensor) -> Tensor:
        names.append(f"{prefix}{len(names)}")
        return function(names[-1], tensor)

    return map_leaves(visit, value)


def named(value: Any) -> dict[str, Tensor]:
    """Give the tensors in `value` by the names that `map_named` uses."""
    found: dict[str, Tensor] = {}
    map_named(found.setdefault, value)
    return found


class Scales(nn.Module):
    """The scales of a batch's inputs, or of its targets, by the names of their tensors."""

    def __init__(self, scales: Mapping[str, Scale]) -> None:
        super().__init__()
        self.names = list(scales)  # A key need not be fit to be a module's name.
        self.scales: Any = nn.ModuleList(scales.values())

    def forward(self, value: Any) -> Any:
        return self._each(value, undo=False)

    def undo(self, value: Any) -> Any:
        """Bring targets, or predictions in their form, back to the data's units."""
        return self._each(value, undo=True)

    def undo_in(self, result: Any, output: Any) -> Any:
        """Undo the part of a model's `result` that is its prediction, as `output` names it."""
        if not self.names:
            return result
        part = result
        if output is not None:
            part = output(result) if callable(output) else result[output]
        elif isinstance(result, Mapping) and "logits" in result:
            part = result["logits"]
        scaled, undone = named(part), named(self.undo(part))
        if any(all(scaled[name] is not own for own in leaves(result)) for name in self.names):
            raise ModelError(
                "Standardize cannot undo a prediction that `output` computes from the model's "
                "result. Compute it in the model."
            )

        def replace(tensor: Tensor) -> Tensor:
            return next((undone[name] for name in self.names if scaled[name] is tensor), tensor)

        return map_leaves(replace, result)

    def _each(self, value: Any, undo: bool) -> Any:
        if not self.names:
            return value
        found = list(named(value))
        if any(name not in found for name in self.names):
            raise DataError(
                f"Standardize was fitted on the tensors {self.names} (by key or position), but "
                f"found {found}. Keep data and predictions in the form of the training data."
            )

        def change(name: str, tensor: Tensor) -> Tensor:
            if name not in self.names:
                return tensor
            scale = self.scales[self.names.index(name)]
            return scale.undo(tensor) if undo else scale(tensor)

        return map_named(change, value)
