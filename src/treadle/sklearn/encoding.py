"""Fill the gaps of a table and encode its categories, by the training rows alone."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from treadle.errors import DataError
from treadle.sklearn.scaling import sample_of

# A category needs this many rows, or a hundredth of a smaller table's, but at least two.
LEAST_ROWS = 5
# The most categories of a column: as indices for an embedding, and as one-hot columns.
MOST_INDICES, MOST_ONE_HOT = 10_000, 100


class Encoding:
    """Makes a matrix of what `Columns` has read: numbers, indicators of gaps, then categories.

    A gap becomes its column's median. Rare and unseen categories are all alike, so a column of
    identifiers or free text has nothing left, and is dropped.

    Args:
        table: The training rows: a DataFrame, or an array of numbers.
        one_hot: Whether categories become columns of 0 and 1, and not indices from -1 (unseen).
        weights: The weight of each row in the medians. Whether a category is rare goes by rows.

    Attributes:
        categories: The frequent categories of each column that has some, by its label.

    >>> table = pd.DataFrame({0: [1, np.nan, 3], 1: pd.Categorical(["a", "a", "b"])})
    >>> Encoding(table, one_hot=True)(table).tolist()
    [[1.0, 0.0, 1.0], [2.0, 1.0, 1.0], [3.0, 0.0, 0.0]]
    """

    def __init__(self, table: Any, one_hot: bool, weights: NDArray[Any] | None = None) -> None:
        numbers, words = _parts(table)
        least = min(max(len(table) // 100, 2), LEAST_ROWS)
        self.categories = {}
        for label, column in words.items():
            counts = column.value_counts().sort_index().sort_values(ascending=False, kind="stable")
            frequent = counts[counts >= least].index[: MOST_ONE_HOT if one_hot else MOST_INDICES]
            if len(frequent):
                self.categories[label] = sorted(frequent)
        if not self.categories and not numbers.shape[1]:
            raise DataError(
                "X has no numbers, and no category that repeats. For free text, put "
                "scikit-learn's TfidfVectorizer in front."
            )
        self._imputer = self._encoder = None
        if numbers.shape[1]:
            imputer = SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
            sample, weights = sample_of(numbers, weights)
            self._imputer = imputer.set_output(transform="default").fit(sample.astype(np.float64))
            if weights is not None:
                imputer.statistics_ = np.array([_median(column, weights) for column in sample.T])
        if known := list(self.categories.values()):
            encoder = (
                OneHotEncoder(categories=known, handle_unknown="ignore", sparse_output=False)
                if one_hot
                else OrdinalEncoder(
                    categories=known, handle_unknown="use_encoded_value", unknown_value=-1
                )
            )
            self._encoder = encoder.set_output(transform="default").fit(self._kept(words[:1]))

    def __call__(self, table: Any) -> NDArray[Any]:
        numbers, words = _parts(table)
        imputer = self._imputer
        if imputer is not None and (len(imputer.indicator_.features_) or np.isnan(numbers).any()):
            numbers = imputer.transform(numbers.astype(np.float64, copy=False))
        if self._encoder is None:
            return numbers
        return np.hstack([numbers, self._encoder.transform(self._kept(words))])

    def _kept(self, words: pd.DataFrame) -> NDArray[Any]:
        return words[list(self.categories)].to_numpy(object)


def _median(column: NDArray[Any], weights: NDArray[Any]) -> float:
    """Return the weighted median of the values that are present, or 0 if none is."""
    order = column.argsort()[: np.count_nonzero(~np.isnan(column))]  # NaN sorts last.
    if not len(order):
        return 0.0
    ends = weights[order].cumsum()
    middle = [ends.searchsorted(ends[-1] / 2, "left"), ends.searchsorted(ends[-1] / 2, "right")]
    return float(column[order[middle]].mean())


def _parts(table: Any) -> tuple[NDArray[Any], pd.DataFrame]:
    """Return a table's numbers and its categories."""
    if not isinstance(table, pd.DataFrame):
        return table, pd.DataFrame()
    is_category = np.array([dtype == "category" for dtype in table.dtypes], bool)
    return table.loc[:, ~is_category].to_numpy(np.float64), table.loc[:, is_category]
