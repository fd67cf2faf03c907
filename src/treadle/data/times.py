"""Find the time in a table, and check that the rows follow it."""

from typing import Any

from treadle.data.arrays import pandas_types
from treadle.errors import DataError

# What pandas calls the objects that may be dates.
DATE_KINDS = ("string", "date", "datetime")


def _separate_times(data: Any, column: str | None) -> tuple[Any, Any]:
    """Give `data` without its time column, and its times as an index: `None` if it has none."""
    titles = list(data.columns) if isinstance(data, pandas_types()) and data.ndim == 2 else []
    if column is not None and column not in titles:
        raise DataError(f"time={column!r} must be among a DataFrame's columns {titles!r:.300}.")
    if not isinstance(data, pandas_types()):
        return data, None
    import pandas as pd

    if column is None:
        dated = [title for title in titles if _dates(data[title].iloc[:1]) is not None]
        if len(dated) > 1:
            raise DataError(
                f"The columns {dated} all hold dates. Name the one that orders the rows with "
                "time=..., and drop the others."
            )
        column = dated[0] if dated else None
    if column is None:
        times, label = _dates(data.index), "The index"
    else:
        values, label = data[column], f"Column {column!r}"
        times = pd.Index(values) if values.dtype.kind in "iuf" else _dates(values)
        if times is None:
            raise DataError(
                f"{label} cannot be read as ISO dates; it begins with {values.iloc[0]!r}. Convert "
                "it with pd.to_datetime and its format."
            )
        data = pd.DataFrame({title: data[title] for title in titles if title != column}, copy=False)
    if times is not None:
        _check_order(times, label)
    return data, times


def _dates(values: Any) -> Any:
    """Give a column or an index as an index of dates, if that is what it holds."""
    import pandas as pd

    if isinstance(values.dtype, pd.PeriodDtype):
        return pd.PeriodIndex(values).to_timestamp()
    if values.dtype.kind in "Mm":
        return pd.Index(values)
    if values.dtype.kind not in "OU" or pd.api.types.infer_dtype(values) not in DATE_KINDS:
        return None
    try:
        return pd.DatetimeIndex(pd.to_datetime(values, format="ISO8601"))
    except (TypeError, ValueError):
        return None


def _check_order(times: Any, label: str) -> None:
    rising = times[1:] > times[:-1]  # A missing time is never later.
    if not rising.all():
        row = int(rising.argmin()) + 1
        raise DataError(
            f"{label} must rise from row to row, but row {row} has {times[row]} after "
            f"{times[row - 1]}. Sort the rows by time, drop repeated and missing times, and pass "
            "one series at a time."
        )
