"""The statistics behind `Standardize`: measure, apply and invert a mean and standard deviation."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.errors import DataError, ModelError
from treadle.metrics.chunks import double
from treadle.nested import leaves, map_leaves

# A standard deviation below this fraction of the mean is only rounding error.
CONSTANT = 1e-14
# Dtypes with more significant digits than float32.
WIDE_TYPES = (torch.float64, torch.int32, torch.int64)


class Scale(nn.Module):
    """The mean and standard deviation of one tensor, with size 1 in each reduced dimension."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)

    def forward(self, values: Tensor) -> Tensor:
        mean, deviation = self._broadcastable(values, "The data")
        return (values.to(torch.promote_types(values.dtype, mean.dtype)) - mean) / deviation

    def undo(self, values: Tensor) -> Tensor:
        """Return scaled values in the data's units."""
        mean, deviation = self._broadcastable(values, "The prediction")
        return values * deviation + mean

    def _broadcastable(self, values: Tensor, label: str) -> tuple[Tensor, Tensor]:
        """Return the statistics in a shape that broadcasts over `values`."""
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
    """A running mean and variance in float64, for each index along `axis`. NaN is skipped."""

    def __init__(self, axis: int | None) -> None:
        self._axis = axis
        self._count: Any = 0
        self._origin: Any = None
        self._mean: Any = 0.0
        self._squares: Any = 0.0

    def add(self, batch: Tensor) -> None:
        """Add a batch, by the parallel algorithm of Chan, Golub and LeVeque."""
        self._dtype = torch.float64 if batch.dtype in WIDE_TYPES else torch.float32
        values = double(batch)
        reduced = [axis for axis in range(values.ndim) if axis != self._axis]
        finite = values.isfinite()
        values = values.where(finite, torch.nan)
        # Shifting by a typical value avoids cancellation when the mean is large.
        typical = values.nanmean(reduced, keepdim=True).nan_to_num()
        if self._origin is not None and typical.shape != self._origin.shape:
            raise DataError(
                f"Training batches differ in their number of features: one has the shape "
                f"{tuple(batch.shape)}. Pass Standardize an axis of fixed size, or axis=None."
            )
        first = self._origin is None
        self._origin = typical if first else self._origin.where(self._count > 0, typical)
        values -= self._origin
        number = finite.sum(reduced, keepdim=True).double()
        mean = values.nansum(reduced, keepdim=True) / number.clamp(min=1)
        squares = values.sub_(mean).square_().nansum(reduced, keepdim=True)
        shift, fraction = mean - self._mean, number / (self._count + number).clamp(min=1)
        self._squares = self._squares + squares + shift.square() * self._count * fraction
        self._mean = self._mean + shift * fraction
        self._count = self._count + number

    def scale(self) -> Scale:
        """Return the result. A constant feature is only centred."""
        mean = self._origin + self._mean
        deviation = (self._squares / self._count.clamp(min=1)).sqrt()
        deviation = deviation.where(deviation > CONSTANT * mean.abs(), 1.0)
        return Scale(mean.to(self._dtype), deviation.to(self._dtype))


def map_named(function: Callable[[str, Tensor], Tensor], value: Any) -> Any:
    """Rebuild `value` with `function(name, tensor)`: a name is a key, or else a position.

    >>> map_named(lambda name, _: name, {"a": torch.ones(1), "b": (torch.ones(1), torch.ones(1))})
    {'a': 'a', 'b': ('b 0', 'b 1')}
    """

    def numbered(item: Any, prefix: str) -> Any:
        positions = itertools.count()
        return map_leaves(lambda tensor: function(f"{prefix}{next(positions)}", tensor), item)

    if not isinstance(value, Mapping):
        return numbered(value, "")
    return {
        key: function(str(key), item) if isinstance(item, Tensor) else numbered(item, f"{key} ")
        for key, item in value.items()
    }


def named(value: Any) -> dict[str, Tensor]:
    """Return the tensors in `value` by the names that `map_named` uses."""
    found: dict[str, Tensor] = {}
    map_named(found.setdefault, value)
    return found


class Scales(nn.Module):
    """The `Scale`s of a batch's inputs, or of its targets, by the names of their tensors."""

    def __init__(self, scales: Mapping[str, Scale]) -> None:
        super().__init__()
        self.names = list(scales)  # A key need not be a valid module name.
        self.scales: Any = nn.ModuleList(scales.values())

    def forward(self, value: Any) -> Any:
        return self._map(value, undo=False)

    def undo(self, value: Any) -> Any:
        """Return targets, or predictions of the same structure, in the data's units."""
        return self._map(value, undo=True)

    def undo_in(self, result: Any, output: Any) -> Any:
        """Unscale the prediction within a model's `result`. `output` selects the prediction."""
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

    def _map(self, value: Any, undo: bool) -> Any:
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
