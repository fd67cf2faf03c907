"""Histograms of logged tensors, merged across batches in bounded memory."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MAX_BINS = 128


class Histogram(NamedTuple):
    """Log a tensor as a histogram, even if it has one element. Larger tensors need no wrapper.

    Args:
        values: A tensor of any shape.

    >>> logs = {"errors": Histogram(torch.tensor([0.5]))}
    """

    values: Tensor


class PooledHistogram:
    """The distribution of many values, in at most 128 bins of one width. Loggers receive it.

    The width is a power of two and the edges are its multiples. When new values widen the range,
    adjacent bins merge, and every count stays exact.

    Attributes:
        counts: The number of values in each bin.
        minimum, maximum, sum, sum_of_squares: Those of the finite values.
        non_finite: The number of NaN and infinite values, which are in no bin.

    >>> pooled = PooledHistogram.of(torch.tensor([0.0, 100.0]))
    >>> pooled.merge(PooledHistogram.of(torch.tensor([0.5, torch.nan])))
    >>> pooled.edges[:3], pooled.counts[:2], pooled.non_finite
    (array([0., 1., 2.]), array([2, 0]), 1)
    """

    def __init__(self) -> None:
        self.counts: NDArray[np.int64] = np.zeros(0, np.int64)
        self.minimum, self.maximum = math.inf, -math.inf
        self.sum = self.sum_of_squares = 0.0
        self.non_finite = 0
        self._width = 0.0
        self._first = 0  # The lowest edge, in widths.

    @classmethod
    def of(cls, values: Any) -> Self:
        """Return the histogram of the elements of `values`, a tensor or an array."""
        given = torch.as_tensor(values).detach().cpu().double().numpy().ravel()
        finite = given[np.isfinite(given)]
        pooled = cls()
        pooled.non_finite = given.size - finite.size
        if finite.size:
            pooled._cover(float(finite.min()), float(finite.max()))
            pooled.counts += np.bincount(pooled._bins(finite))
            pooled.sum, pooled.sum_of_squares = float(finite.sum()), float(finite @ finite)
        return pooled

    @property
    def edges(self) -> NDArray[np.float64]:
        """The bins' edges, one more than `counts`. A bin holds its lower edge."""
        return (self._first + np.arange(len(self.counts) + 1, dtype=np.float64)) * self._width

    @property
    def count(self) -> int:
        """The number of finite values."""
        return int(self.counts.sum())

    def merge(self, other: "PooledHistogram") -> None:
        """Add the counts of `other` in place, widening the bins if needed."""
        self.non_finite += other.non_finite
        self.sum += other.sum
        self.sum_of_squares += other.sum_of_squares
        if other.counts.size:
            histograms = [(each.edges[:-1], each.counts) for each in (self, other)]
            self._width = max(self._width, other._width)
            self._cover(min(self.minimum, other.minimum), max(self.maximum, other.maximum))
            for edges, counts in histograms:
                np.add.at(self.counts, self._bins(edges), counts)

    def _cover(self, low: float, high: float) -> None:
        """Make empty bins from `low` to `high`, no narrower than the present ones."""
        self.minimum, self.maximum = low, high
        bins = MAX_BINS - 1  # The ends may each fall inside a bin.
        # Even equal values need a width, and one that their own rounding does not swallow.
        least = max(high / bins - low / bins, max(-low, high) * 2.0**-30, 2.0**-100)
        self._width = max(self._width, 2.0 ** math.ceil(math.log2(least)))
        self._first = int(low // self._width)
        self.counts = np.zeros(int(high // self._width) - self._first + 1, np.int64)

    def _bins(self, values: NDArray[np.float64]) -> NDArray[np.int64]:
        return (values // self._width).astype(np.int64) - self._first

    def state_dict(self) -> dict[str, Any]:
        """Return the counts, the bins and the summary statistics."""
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Return the histogram whose `state_dict` was `state`."""
        pooled = cls()
        vars(pooled).update(state, counts=np.array(state["counts"]))
        return pooled

    def __repr__(self) -> str:
        return f"PooledHistogram({self.count} values from {self.minimum:g} to {self.maximum:g})"
