"""Scale features: by their ranks for the default network, and by their moments for others."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import ndtri
from sklearn.preprocessing import StandardScaler

SAMPLED_VALUES = 2**21
# In ranks, a row weighs at least this share of the heaviest. Less would round to a rank of 0 or 1.
LEAST_SHARE = 1e-6
# A gap this many times the spread of the values before it leads to outliers, such as 99999.
OUTLIER_GAP = 50


class FeatureScale:
    """A center and a scale for each feature, measured on the training rows.

    A feature is standardized, unless it is an indicator or mostly zero. Then it is only divided by
    the typical size of its other values: dividing a rare category by its standard deviation would
    make it dwarf the rest, and centering would make a sparse matrix dense.

    Args:
        features: An array with a row for each sample, or a CSR matrix.
        weights: The weight of each row.
        axis: The axis along which statistics differ. With `None`, they differ along all.

    >>> features = np.array([[10.0, 0], [10, 0], [30, 0], [30, 500]])
    >>> FeatureScale(features, None, None)(features)
    array([[-1.,  0.],
           [-1.,  0.],
           [ 1.,  0.],
           [ 1.,  1.]])
    """

    def __init__(self, features: Any, weights: NDArray[Any] | None, axis: int | None) -> None:
        rows, *shape = features.shape
        weights = np.ones(rows) if weights is None else weights
        if axis is None:
            table = features.reshape(rows, -1)
        else:
            table = np.moveaxis(features, axis, -1).reshape(-1, features.shape[axis])
            weights = np.repeat(weights, len(table) // rows)
            shape = [size if place == axis else 1 for place, size in enumerate(shape, 1)]
        table = table.astype(np.float64, copy=False)
        moments = StandardScaler(with_mean=False).fit(table, sample_weight=weights)
        present = table != 0
        share = present.T @ weights / weights.sum()
        indicator = np.asarray(present.sum(0) == (table == 1).sum(0)).ravel()
        centred = (share > 0.5) & ~indicator
        size = np.sqrt((moments.var_ + moments.mean_**2) / np.where(share > 0, share, 1))
        self.centre = np.where(centred, moments.mean_, 0).reshape(shape)
        self.scale = np.where(centred, moments.scale_, np.where(size > 0, size, 1)).reshape(shape)

    def __call__(self, features: Any) -> Any:
        if not sparse.issparse(features):
            scaled = features - self.centre
            scaled /= self.scale
            return scaled
        ones = sparse.csr_array(np.ones((features.shape[0], 1)))
        scaled = sparse.csr_array(features) - ones @ sparse.csr_array(self.centre[None])
        scaled.data /= self.scale[scaled.indices]
        return scaled


class RankScale:
    """Map each feature to a normal distribution by its ranks, so skew and outliers do no harm.

    Tied values get their middle rank, where scikit-learn's `QuantileTransformer` sends a column's
    zeros to -5.2. A value outside the training range counts as the nearest one inside.

    Args:
        features: A matrix of the training rows.
        numbers: How many of its first columns to scale. The others stay as they are.
        weights: The weight of each row, above zero.

    >>> features = np.array([[0.0], [0], [0], [4], [1e9]])
    >>> RankScale(features, 1)(features).round(2).ravel()
    array([-0.52, -0.52, -0.52,  0.52,  1.28])
    """

    def __init__(
        self, features: NDArray[Any], numbers: int, weights: NDArray[Any] | None = None
    ) -> None:
        table, weights = sample_of(features[:, :numbers], weights)
        # The lightest row counts as one, so whole weights act as repeated rows.
        counts = np.ones(len(table)) if weights is None else weights
        counts = np.maximum(counts, LEAST_SHARE * counts.max())
        counts /= counts.min()
        # Few enough knots that the map is smooth, and does not follow the sample's noise.
        places = np.floor(np.linspace(0, counts.sum() - 1, min(max(len(table) // 30, 10), 1000)))
        self.maps = []
        for column in table.T.astype(np.float64):
            values, which = np.unique(column, return_inverse=True)
            tied = np.bincount(which, counts)
            ends = tied.cumsum()
            quantiles = ends[:-1].searchsorted(places, "right")
            knots = np.unique([*quantiles, len(values) - 1, *_before_outliers(values)])
            self.maps.append((values[knots], ndtri((ends - tied / 2)[knots] / ends[-1])))

    def __call__(self, features: NDArray[Any]) -> NDArray[Any]:
        scaled = features.astype(np.float64)
        for place, (knots, values) in enumerate(self.maps):
            scaled[:, place] = np.interp(scaled[:, place], knots, values)
        return scaled


def _before_outliers(values: NDArray[Any]) -> Iterator[int]:
    """Yield the places in sorted, distinct `values` after which outliers begin, on either side.

    Without a knot there, all values between the nearest knot and an outlier would be scaled alike.
    """
    places = np.arange(len(values))
    for order in (places, places[::-1]):
        outer = order[len(order) // 2 :]
        spread = np.abs(values[outer[:-1]] - values[order[len(order) // 4]])
        yield from outer[:-1][np.abs(np.diff(values[outer])) > OUTLIER_GAP * spread]


def sample_of(
    table: NDArray[Any], weights: NDArray[Any] | None
) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Return enough rows for quantiles, and their weights: the same ones each time."""
    rows = max(SAMPLED_VALUES // max(table.shape[1], 1), 1000)
    if len(table) <= rows:
        return table, weights
    chosen = np.random.default_rng(0).choice(len(table), rows, replace=False)
    return table[chosen], None if weights is None else weights[chosen]
