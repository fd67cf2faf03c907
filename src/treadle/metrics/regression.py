"""MAE, MSE, RMSE, max error, R2 and correlations, accumulated in float64."""

import math
from typing import Any

import torch
from torch import Tensor

from treadle.errors import DataError
from treadle.metrics.accumulator import Accumulator, require_tensors
from treadle.metrics.chunks import PredictionBuffer, align, double


def columns(prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return both as float64 `(M, outputs)`, where the outputs are the last axis."""
    require_tensors(prediction, target)
    shape = max(prediction.shape, target.shape, key=len)
    outputs = shape[-1] if len(shape) > 1 else 1
    prediction, target = align(prediction, target)
    if prediction.shape != target.shape:
        raise DataError(
            f"A regression metric cannot compare a prediction of shape {tuple(prediction.shape)} "
            f"with a target of shape {tuple(target.shape)}. Give them the same shape, or use a "
            "classification metric."
        )
    return double(prediction).reshape(-1, outputs), double(target).reshape(-1, outputs)


class ErrorSums(Accumulator):
    """The number of errors, their sum, the sum of their squares, and the largest."""

    def add(self, prediction: Any, target: Any) -> None:
        errors = torch.sub(*columns(prediction, target)).abs_()
        state = self.state
        largest = errors.max().cpu()
        self.state = {
            "count": state.get("count", 0) + errors.numel(),
            "absolute": state.get("absolute", 0) + errors.sum().cpu(),
            "squared": state.get("squared", 0) + errors.square_().sum().cpu(),
            "largest": torch.maximum(state.get("largest", largest), largest),
        }

    def mae(self) -> Tensor:
        return self.state["absolute"] / self.state["count"]

    def mse(self) -> Tensor:
        return self.state["squared"] / self.state["count"]

    def rmse(self) -> Tensor:
        return self.mse().sqrt()

    def max_error(self) -> Tensor:
        return self.state["largest"]


class Moments(Accumulator):
    """For each output: the means of prediction and target, and products of their deviations.

    Sums of raw squares would cancel for values far from zero, so chunks are centred and then
    merged by the pairwise update of Chan, Golub and LeVeque.
    """

    def add(self, prediction: Any, target: Any) -> None:
        values = torch.stack(columns(prediction, target))
        # Measured from the first row, the mean of a constant column has no rounding error.
        means = values[:, 0] + (values - values[:, :1]).mean(1)
        latest = {
            "count": values.shape[1],
            "means": means.cpu(),
            "products": _products(values - means[:, None]).sum(1).cpu(),
            "squared": (values[0] - values[1]).square().sum(0).cpu(),
        }
        self.state = _merge(self.state, latest) if self.state else latest

    def r2(self) -> Tensor:
        if self.state["count"] < 2:
            return torch.tensor(math.nan)
        squared, spread = self.state["squared"], self.state["products"][1]
        # As in scikit-learn, a constant target scores 1 if it is hit and 0 if not.
        unexplained = torch.where(spread == 0, (squared > 0).double(), squared / spread)
        return 1 - torch.where(squared.isfinite(), unexplained, squared).mean()

    def pearson(self) -> Tensor:
        first, second, covariance = self.state["products"]
        return (covariance / (first.sqrt() * second.sqrt())).clamp(-1, 1).mean()


def _products(pair: Tensor) -> Tensor:
    first, second = pair
    return torch.stack([first * first, second * second, first * second])


def _merge(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    if one["means"].shape != other["means"].shape:
        # A varying number of columns means sequence positions, not outputs.
        one, other = _pool(one), _pool(other)
    count = one["count"] + other["count"]
    shift, weight = other["means"] - one["means"], other["count"] / count
    return {
        "count": count,
        "means": one["means"] + shift * weight,
        "products": one["products"] + other["products"] + _products(shift) * one["count"] * weight,
        "squared": one["squared"] + other["squared"],
    }


def _pool(moments: dict[str, Any]) -> dict[str, Any]:
    """Return the moments of all columns pooled into one."""
    means = moments["means"].mean(1, keepdim=True)
    products = moments["products"] + _products(moments["means"] - means) * moments["count"]
    return {
        "count": moments["count"] * len(moments["squared"]),
        "means": means,
        "products": products.sum(1, keepdim=True),
        "squared": moments["squared"].sum(0, keepdim=True),
    }


def whole_columns(buffer: PredictionBuffer) -> tuple[Tensor, Tensor]:
    """Return a whole set's predictions and targets as float64 `(M, outputs)`."""
    parts = [torch.stack(columns(*chunk)) for chunk in buffer.chunks]
    if len({part.shape[2] for part in parts}) > 1:
        parts = [part.reshape(2, -1, 1) for part in parts]
    prediction, target = torch.cat(parts, 1)
    return prediction, target


def spearman(buffer: PredictionBuffer) -> Tensor:
    """Return Spearman's rank correlation, averaged over the outputs."""
    pair = whole_columns(buffer)
    if any(values.isnan().any() for values in pair):
        return torch.tensor(math.nan)
    moments = Moments(buffer.spec)
    moments.add(*(torch.stack([ranks(column) for column in values.T], 1) for values in pair))
    return moments.pearson()


def ranks(values: Tensor) -> Tensor:
    """Return ranks from 1. Ties get their average rank.

    >>> ranks(torch.tensor([7, 3, 7])).tolist()
    [2.5, 1.0, 2.5]
    """
    _, group, sizes = values.unique(return_inverse=True, return_counts=True)
    return (sizes.cumsum(0) - (sizes.double() - 1) / 2)[group]
