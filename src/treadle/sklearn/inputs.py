"""Validate features, targets and weights, with errors that name the column and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils.validation import check_array, validate_data

from treadle.errors import DataError


@contextmanager
def as_data_errors() -> Iterator[None]:
    """Re-raise scikit-learn's `ValueError`s as `DataError`s, with the same message."""
    try:
        yield
    except DataError:
        raise
    except ValueError as error:
        raise DataError(str(error)) from error


def checked_features(estimator: Any, X: Any, reset: bool) -> Any:
    """Return `X` as a finite array or CSR matrix. Its columns must match, unless `reset`."""
    if isinstance(X, (list, tuple)):  # Integers stay integers, for an embedding.
        with as_data_errors():
            X = np.asarray(X)
    _refuse_text(X)
    with as_data_errors():
        features = validate_data(
            estimator, X, reset=reset, accept_sparse="csr", allow_nd=True, ensure_all_finite=False,
            dtype=[np.float64, np.float32, np.int64, np.int32, np.int16, np.uint8],
        )  # fmt: skip
    is_sparse = sparse.issparse(features)
    finite = np.isfinite(features.data if is_sparse else features)
    if not finite.all():
        column = features.indices[finite.argmin()] if is_sparse else np.argwhere(~finite)[0, 1]
        raise DataError(
            f"Column {_column_name(X, column)!r} of X contains NaN or infinity. Impute it "
            "first, with scikit-learn's SimpleImputer in a Pipeline."
        )
    return features


def checked_target(estimator: Any, y: Any, rows: int, dtype: Any) -> NDArray[Any]:
    """Return `y` as an array with no missing values."""
    if y is None:
        name = type(estimator).__name__
        raise DataError(f"{name} requires y to be passed, but the target y is None.")
    with as_data_errors():
        dense = y.toarray() if sparse.issparse(y) else y
        target = check_array(dense, ensure_2d=False, allow_nd=True, dtype=dtype, input_name="y")
    if len(target) != rows:
        raise DataError(f"X has {rows} rows, but y has {len(target)}. Pass one target for each.")
    if target.dtype == object and any(label is None for label in target.flat):
        raise DataError("y holds None. Drop the rows that have no label.")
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


def _refuse_text(X: Any) -> None:
    if hasattr(X, "iloc") and X.ndim == 2:
        others = [place for place, dtype in enumerate(X.dtypes) if dtype.kind not in "biufc"]
        columns = {place: X.iloc[:, place] for place in others}
    else:
        with as_data_errors():
            table = np.asarray(X)
        plain = table.ndim != 2 or table.dtype.kind not in "OSUMm"
        columns = {} if plain else dict(enumerate(table.T))
    for place, column in columns.items():
        dated = column.dtype.kind in "Mm"
        for value in column:
            if dated or (isinstance(value, (str, bytes)) and not _is_number(value)):
                raise DataError(
                    f"Column {_column_name(X, place)!r} of X holds {str(value)!r:.40}, which is "
                    "not a number. Encode it first, with scikit-learn's OneHotEncoder or another "
                    "transformer in a ColumnTransformer."
                )


def _is_number(text: str | bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _column_name(X: Any, place: int) -> Any:
    return list(X.columns)[place] if hasattr(X, "columns") else int(place)
