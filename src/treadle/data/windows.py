"""Sliding windows over a time series, and their chronological split."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from treadle.data.arrays import Reader, open_reader, pandas_types
from treadle.data.columns import column_names, columns_of
from treadle.errors import DataError, SettingError

# The results of pandas' `infer_dtype` that may be dates.
DATE_KINDS = ("string", "date", "datetime")


Columns = str | int | Sequence[str | int] | None


class Windows:
    """Sliding windows: each `length` rows are an input, and the next `horizon` rows its target.

    Inputs have the shape `(batch, length, columns)` and targets `(batch, horizon, columns)`. A
    1-D series has no column axis. The data is not copied. It also works as a map-style Dataset.

    Args:
        data: An array, tensor, DataFrame or Series, with a row for each time, oldest first.
        length: Rows in an input.
        horizon: Rows in a target. With 0 there are inputs only.
        stride: Rows from one window to the next.
        inputs: The columns of an input, by name in a DataFrame and else by number. By default all.
        target: The columns of a target. By default all.
        time: The column that holds the time, which is checked and left out. By default a column
            or an index of dates, if there is one.

    Attributes:
        starts: The first row of each window.

    >>> train, valid = Windows(np.arange(10), 3, 2).split(7)
    >>> train[-1], valid[0]
    ((tensor([2, 3, 4]), tensor([5, 6])), (tensor([4, 5, 6]), tensor([7, 8])))
    """

    def __init__(
        self,
        data: Any,
        length: int,
        horizon: int = 0,
        *,
        stride: int = 1,
        inputs: Columns = None,
        target: Columns = None,
        time: str | None = None,
    ) -> None:
        self.length = _check_count("length", length)
        self.horizon = _check_count("horizon", horizon, least=0)
        self.stride = _check_count("stride", stride)
        if target is not None and not horizon:
            raise SettingError(f"target={target!r} needs a horizon: the rows to forecast.")
        data, self._times = _separate_times(data, time)
        self._inputs = _Series(data, inputs, "inputs")
        self._target = _Series(data, target, "target") if horizon else None
        self.columns, self.described = self._inputs.columns, self._inputs.described
        self._cover(0, self._inputs.rows)

    def split(self, *boundaries: Any) -> tuple[Self, ...]:
        """Split the series chronologically.

        Each target lies wholly in its own part, while inputs may look back into earlier parts.
        Without a horizon the inputs are the training signal, so they stay in their own part.

        Args:
            boundaries: Where each later part begins: a row index, a fraction of the rows or a date.

        Returns:
            Consecutive `Windows`, one more than there are boundaries.

        >>> [len(part) for part in Windows(np.arange(100), 10, 5).split(0.6, 0.8)]
        [46, 16, 16]
        """
        if not boundaries:
            raise SettingError("split needs the place where each later part begins, such as 0.8.")
        edges = [self._first, *map(self._row_at, boundaries), self._end]
        if any(first >= end for first, end in pairwise(edges)):
            raise SettingError(
                f"The boundaries {list(boundaries)} fall at the rows {edges[1:-1]}, but must rise, "
                f"between {self._first} and {self._end}. Each is where a part begins: for parts of "
                "70%, 10% and 20%, pass 0.7, 0.8."
            )
        return tuple(copy.copy(self)._cover(first, end) for first, end in pairwise(edges))

    def readers(self) -> Reader | tuple[Reader, Reader]:
        """Return the readers from which batches of inputs, and of any targets, are gathered."""
        return self._readers

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, number: int) -> Tensor | tuple[Tensor, ...]:
        index = torch.tensor([range(len(self))[number]], device="cpu")
        if isinstance(self._readers, Reader):
            return self._readers.take(index)[0]
        return tuple(reader.take(index)[0] for reader in self._readers)

    def _cover(self, first: int, end: int) -> Self:
        """Restrict the windows to those that belong to the rows from `first` up to `end`."""
        span = self.length + self.horizon
        earliest = max(first - self.length, 0) if self.horizon else first
        self._first, self._end = first, end
        self.starts = range(earliest, end - span + 1, self.stride)
        if not self.starts:
            raise DataError(
                f"The rows from {first} to {end} hold no window of length={self.length} and "
                f"horizon={self.horizon}. Pass more rows, or shorter windows."
            )
        inputs = self._inputs.windows(self.starts, 0, self.length)
        self._readers: Reader | tuple[Reader, Reader] = inputs
        if self._target is not None:
            self._readers = inputs, self._target.windows(self.starts, self.length, self.horizon)
        return self

    def _row_at(self, boundary: Any) -> int:
        if isinstance(boundary, Integral):
            return int(boundary)
        if isinstance(boundary, Real):
            return self._first + round(float(boundary) * (self._end - self._first))
        try:
            return int((self._times < boundary).sum())
        except (TypeError, ValueError) as error:
            raise SettingError(
                f"The boundary {boundary!r} is no row number or fraction, nor a date that can be "
                "compared with the data's. A date needs a DataFrame with a column or index of them."
            ) from error


class _Series:
    """The chosen columns of the data."""

    def __init__(self, data: Any, chosen: Columns, name: str) -> None:
        self._name = name
        self._picked: Any = None
        is_frame = isinstance(data, pandas_types()) and data.ndim == 2
        shape = open_reader(data, "data").shape if chosen is None or not is_frame else data.shape
        if chosen is not None:
            names = [chosen] if isinstance(chosen, str | int) else list(chosen)
            known = list(data.columns) if is_frame else range(shape[1] if len(shape) > 1 else 0)
            names = [known[-1] if each == -1 and known else each for each in names]
            if not names or any(each not in known for each in names):
                raise DataError(f"{name}={chosen!r} must be among the columns {list(known)!r:.300}")
            if is_frame:
                data = type(data)({each: data[each] for each in names}, copy=False)
            else:
                self._picked = names
        self._data = data
        self._reader = open_reader(data, "data")
        self.rows = shape[0]
        self.columns = columns_of(data) if self._picked is None else {}
        self.described = [column_names(data)] if is_frame else []

    def windows(self, starts: range, offset: int, size: int) -> Reader:
        """Return a reader of the `size` rows that come `offset` after each of `starts`."""
        first, end = starts[0] + offset, starts[-1] + offset + size
        gather = self._gatherer(size)

        def take(index: Tensor) -> Tensor:
            windows = gather(first + index * starts.step)
            return windows if self._picked is None else windows[:, :, self._picked].contiguous()

        sample = take(torch.zeros(1, dtype=torch.int64, device="cpu"))

        def rows(index: Tensor) -> Tensor:
            values = self._reader.take(first + index)
            return values if self._picked is None else values[:, self._picked]

        basis = Reader(self._name, (end - first, *sample.shape[2:]), rows)
        return Reader(self._name, (len(starts), *sample.shape[1:]), take, basis)

    def _gatherer(self, size: int) -> Any:
        """Return a function from start rows to windows. It uses a strided view where possible."""
        data = self._data
        if isinstance(data, Tensor) and data.layout == torch.strided:
            return open_reader(data.unfold(0, size, 1).movedim(-1, 1), "data").take
        if type(data) in (np.ndarray, np.memmap) and data.dtype != object:
            view = np.lib.stride_tricks.sliding_window_view(data, size, axis=0)
            return open_reader(np.moveaxis(view, -1, 1), "data").take
        steps, reader = torch.arange(size, device="cpu"), self._reader
        return lambda first: reader.take((first[:, None] + steps).flatten()).unflatten(
            0, (-1, size)
        )


def _separate_times(data: Any, column: str | None) -> tuple[Any, Any]:
    """Return `data` without its time column, and its times as an index or `None`."""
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
    """Return a column or index as an index of dates, or `None` if it holds something else."""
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


def _check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SettingError(f"{name}={value!r} must be a whole number, {least} or more.")
    return int(value)
