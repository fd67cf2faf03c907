"""Validate features, targets and weights, with errors that name the column and the remedy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date, timedelta
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils.validation import check_array, validate_data

from treadle.errors import DataError
from treadle.sklearn.columns import Columns, as_frame

# What an array of objects may hold that scikit-learn cannot convert to floats.
NOT_FLOATS = (str, date, timedelta, type(pd.NA))


@contextmanager
def as_data_errors() -> Iterator[None]:
    """Re-raise scikit-learn's `ValueError`s as `DataError`s, with the same message."""
    try:
        yield
    except DataError:
        raise
    except ValueError as error:
        raise DataError(str(error)) from error


def as_table(X: Any, names: list[Any] | None) -> Any:
    """Return a DataFrame or rows with text as a pandas DataFrame, in the order of `names`.

    Anything else stays as it is, but for a list, which becomes an array.
    """
    frame = as_frame(X)
    if frame is not None:
        if names is None or list(frame.columns) == names or not set(names) <= set(frame.columns):
            return frame
        # Beside integer labels, which are mostly just positions, another column is a mistake.
        named = all(isinstance(name, str) for name in names)
        return frame[names] if named or len(names) == frame.shape[1] else frame
    if isinstance(X, (list, tuple)):  # Integers stay integers, for an embedding.
        with as_data_errors():
            X = np.asarray(X)
    if isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "OSUMm":
        plain = X.dtype == object and not any(isinstance(value, NOT_FLOATS) for value in X.flat)
        return X if plain else pd.DataFrame(X)
    return X


def checked_features(estimator: Any, X: Any, columns: Columns | None, reset: bool) -> Any:
    """Return a table as an array or a CSR matrix, or as a DataFrame if it has categories.

    Its columns must match, unless `reset`. Only a dense matrix may hold NaN.
    """
    options: dict[str, Any] = {
        "accept_sparse": "csr", "allow_nd": True, "ensure_all_finite": False,
        "dtype": [np.float64, np.float32, np.int64, np.int32, np.int16, np.uint8],
    }  # fmt: skip
    if columns is None or sparse.issparse(X) or np.ndim(X) != 2:
        with as_data_errors():
            features = validate_data(estimator, X, reset=reset, **options)
        is_table = features.ndim == 2 and not sparse.issparse(features)
        refuse(np.isinf if is_table else not_finite, features, getattr(X, "columns", None))
        if columns is None or set(columns.kinds) == {"number"}:
            return features
        raise DataError("The first fit had a table with categories or dates. Pass such a table.")
    with as_data_errors():
        validate_data(estimator, X, reset=reset, skip_check_array=True)
        table = columns(pd.DataFrame(X))
        numbers = table.select_dtypes(exclude="category")
        features = np.empty((len(X), 0))
        if numbers.shape[1] or not X.shape[1] or not len(X):
            features = check_array(numbers.set_axis(range(numbers.shape[1]), axis=1), **options)
    refuse(np.isinf, features, [columns.names[int(place)] for place in numbers.columns])
    return features if numbers.shape == table.shape else table


def not_finite(values: NDArray[Any]) -> NDArray[Any]:
    """Return where `values` are NaN or infinite."""
    return ~np.isfinite(values)


def refuse(is_wrong: Callable[[Any], Any], features: Any, names: Any) -> None:
    """Raise for the first column of an array or a CSR matrix that has a wrong value."""
    is_sparse = sparse.issparse(features)
    values = features.data if is_sparse else features
    if (wrong := is_wrong(values)).any():
        place = int(features.indices[wrong.argmax()] if is_sparse else np.argwhere(wrong)[0, 1])
        remedy = (
            "NaN. Impute it first, with scikit-learn's SimpleImputer in a Pipeline."
            if np.isnan(values[wrong][0])
            else "infinity. Replace that with a number, or in a table with NaN."
        )
        raise DataError(f"Column {place if names is None else names[place]!r} of X has {remedy}")


def checked_target(estimator: Any, y: Any, rows: int, dtype: Any) -> NDArray[Any]:
    """Return `y` as an array with no missing values."""
    if y is None:
        name = type(estimator).__name__
        raise DataError(f"{name} requires y to be passed, but the target y is None.")
    if np.asarray(y).dtype == object and not sparse.issparse(y) and pd.isna(np.asarray(y)).any():
        raise DataError("y holds None or NaN. Drop the rows that have no label.")
    with as_data_errors():
        # Given a nullable Series itself, check_array makes floats of its integers or booleans.
        nullable = isinstance(y, pd.Series) and y.dtype.kind in "biu"
        dense = y.toarray() if sparse.issparse(y) else y.to_numpy() if nullable else y
        target = check_array(dense, ensure_2d=False, allow_nd=True, dtype=dtype, input_name="y")
    if len(target) != rows:
        raise DataError(f"X has {rows} rows, but y has {len(target)}. Pass one target for each.")
    return target


def checked_weights(sample_weight: Any, rows: int) -> NDArray[Any]:
    """Return a weight for each row. A scalar applies to all of them."""
    with as_data_errors():
        weights = np.asarray(1 if sample_weight is None else sample_weight, np.float64)
    if weights.shape not in ((), (rows,)):
        raise DataError(f"sample_weight has shape {weights.shape}. Pass one weight a row: {rows}.")
    if not np.isfinite(weights).all() or (weights < 0).any():
        raise DataError("sample_weight holds a negative value, NaN or infinity. Pass 0 or more.")
    return np.broadcast_to(weights, rows)
