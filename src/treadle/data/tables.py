"""Read rows of NumPy arrays and pandas tables as numbers. Reject text and misaligned indexes."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import combinations
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.errors import DataError

# Takes row indices and returns a new array.
Read = Callable[[NDArray[Any]], NDArray[Any]]

NUMERIC_KINDS = "biufc"
MISSING_TYPE_NAMES = ("NoneType", "NAType")
NO_ROWS = np.empty(0, dtype=np.int64)


def numpy_reader(array: NDArray[Any], label: str) -> Read:
    """Return a function that reads rows of `array`. `label` names it in errors."""
    if array.dtype == object:
        return _object_reader(np.asarray(array), label)
    if array.dtype.kind not in NUMERIC_KINDS:
        raise _not_numbers(label, array.flat[0] if array.size else array.dtype)
    if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
        if array.dtype.kind != "f":
            raise _missing_integers(label, int(np.ma.count_masked(array)))
        return lambda index: np.ma.filled(array[index], np.nan)
    plain = np.asarray(array)
    # `take` is faster, but copies a non-contiguous array whole.
    if plain.flags.c_contiguous and plain.flags.aligned:
        return lambda index: plain.take(index, axis=0)
    return lambda index: plain[index]


def pandas_reader(frame: Any, name: str) -> Read:
    """Return a function that reads rows of a Series or DataFrame, in its columns' common dtype."""
    if frame.ndim == 1:
        column = "" if frame.name is None else f" (column {frame.name!r})"
        return _column_reader(frame, f"`{name}`{column}")
    if frame.shape[1] == 0:
        raise DataError(f"`{name}` is a DataFrame with no columns. Select at least one.")
    if _is_one_block(frame):
        return numpy_reader(frame.to_numpy(), f"`{name}`")
    readers = [
        _column_reader(column, f"Column {title!r} of `{name}`") for title, column in frame.items()
    ]
    dtypes = {read(NO_ROWS).dtype for read in readers}
    dtype = np.result_type(*dtypes)
    if all(each.kind in "biu" for each in dtypes) and dtype.kind == "f":
        dtype = np.dtype(np.int64)  # NumPy promotes uint64 with int64 to float64.

    def read_columns(index: NDArray[Any]) -> NDArray[Any]:
        columns = np.empty((len(readers), len(index)), dtype)
        for place, read in enumerate(readers):
            columns[place] = read(index)
        return columns.T

    return read_columns


def check_row_labels(tables: Sequence[tuple[str, Any]]) -> None:
    """Raise if pandas tables would pair their rows differently by position and by label."""
    for (first_name, first), (name, table) in combinations(tables, 2):
        labels, others = first.index, table.index
        if labels.nlevels != others.nlevels or labels.equals(others):
            continue
        shared = labels.isin(others)
        if shared.all() and others.isin(labels).all():
            how = "the same index labels in a different order"
        elif shared.any() and not (_is_unlabelled(labels) or _is_unlabelled(others)):
            how = "index labels that match only in part"
        else:
            continue
        row = int(np.argmax(np.asarray(labels, object) != np.asarray(others, object)))
        raise DataError(
            f"`{first_name}` and `{name}` have {how}: row {row} is {labels[row]} in one and "
            f"{others[row]} in the other. To pair rows by label, use x.align(y, join='inner', "
            "axis=0); to pair them by position, use y.to_numpy()."
        )


def _is_unlabelled(index: Any) -> bool:
    """Return whether an index is the default 0, 1, 2, ..."""
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def _is_one_block(frame: Any) -> bool:
    """Return whether `to_numpy` returns a numeric view and not a copy, by trying one row."""
    head = frame.iloc[:1]
    values = head.to_numpy()
    return (
        all(isinstance(dtype, np.dtype) for dtype in set(frame.dtypes))
        and values.dtype.kind in NUMERIC_KINDS
        and np.may_share_memory(values, head.iloc[:, 0].to_numpy())
    )


def _column_reader(column: Any, label: str) -> Read:
    if isinstance(column.dtype, np.dtype):
        return numpy_reader(column.to_numpy(), label)
    # Categorical, then nullable or Arrow, then sparse: each names its values' type differently.
    dtype = column.dtype.categories.dtype if column.dtype == "category" else column.dtype
    dtype = dtype.subtype if hasattr(dtype, "fill_value") else getattr(dtype, "numpy_dtype", dtype)
    if not isinstance(dtype, np.dtype) or dtype.kind not in NUMERIC_KINDS:
        return _object_reader(column.to_numpy(dtype=object), label)
    values = column.array
    if dtype.kind == "f":
        return lambda index: values.take(index).to_numpy(dtype=dtype, na_value=np.nan)
    if column.hasnans:
        raise _missing_integers(label, int(column.isna().sum()))
    return lambda index: values.take(index).to_numpy(dtype=dtype)


def _object_reader(array: NDArray[Any], label: str) -> Read:
    types = set(map(type, array.flat))
    missing = {kind for kind in types if kind.__name__ in MISSING_TYPE_NAMES}
    present = types - missing
    if others := {kind for kind in present if not issubclass(kind, (Real, Decimal, np.bool_))}:
        raise _not_numbers(label, next(item for item in array.flat if type(item) in others))

    dtype: type = np.float64
    if present and all(issubclass(kind, (Integral, np.bool_)) for kind in present):
        if missing:
            raise _missing_integers(label, sum(type(item) in missing for item in array.flat))
        dtype = np.bool_ if present <= {bool, np.bool_} else np.int64
    if not missing:
        return lambda index: array[index].astype(dtype)
    fill = np.vectorize(lambda item: np.nan if type(item) in missing else item, otypes=[dtype])
    return lambda index: fill(array[index])


def _not_numbers(label: str, value: Any) -> DataError:
    if isinstance(value, (list, tuple)) or np.ndim(value):
        remedy = "Stack its items into one array, with np.stack."
    else:
        remedy = "Encode it as numbers (pd.get_dummies, pd.factorize), or drop it."
    shown = repr(str(value)) if isinstance(value, (str, np.generic)) else repr(value)
    return DataError(f"{label} holds {shown:.60} ({type(value).__name__}), not a number. {remedy}")


def _missing_integers(label: str, count: int) -> DataError:
    return DataError(
        f"{label} holds integers or booleans, with {count} missing. Fill them in, drop those "
        "rows, or convert it to floats to get NaN."
    )
