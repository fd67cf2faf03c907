"""`History`: the losses and metrics of each update and each epoch."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle.errors import DataError

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

_STEP_COLUMNS = ("step", "loss", "lr", "grad_norm")
_EMPTY_EPOCH_COLUMNS = ("epoch", "step", "lr", "train_loss", "seconds")
_COUNT_COLUMNS = ("epoch", "step", "skipped")


class History:
    """The record of a training run: a row for each update, and a row for each epoch.

    `fit` returns it. Read `steps` and `epochs`, which are DataFrames, or call `plot()`.

    Attributes:
        rows: The epoch rows as plain dicts. With `valid_every` a row is that many updates.
        throughput_rows: For each of `rows`, its speed and peak memory.
        best_step: The step that `mark_best` named, or `None`.

    `epochs` also has `skipped` and `best` where they apply, and with `valid_every` an `epoch` may
    repeat. In `steps`, a log is NaN where an update lacks it, and one named like a built-in column
    is `logged_<name>`. `plot` averages long runs down to 1,000 points.

    >>> history = History()
    >>> history.add_step(1, loss=0.5, lr=0.01, grad_norm=2.0)
    >>> history.add_step(2, loss=0.25, lr=0.01, grad_norm=1.0, logs={"kl": 0.1})
    >>> history.steps
       step  loss    lr  grad_norm   kl
    0     1  0.50  0.01        2.0  NaN
    1     2  0.25  0.01        1.0  0.1
    """

    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []
        self.throughput_rows: list[dict[str, float]] = []
        self.best_step: int | None = None
        # Typed arrays take 8 bytes a number, and give the garbage collector nothing to visit.
        self._step = array("q")
        self._loss = array("d")
        self._lr = array("d")
        self._grad_norm = array("d")
        # A log's column ends at its latest value; whoever reads or extends it fills the gap.
        self._logs: dict[str, array[float]] = {}

    def add_step(
        self,
        step: int,
        loss: float,
        lr: float,
        grad_norm: float,
        logs: Mapping[str, float] | None = None,
    ) -> None:
        """Record one update. A log named like a built-in column goes under `logged_<name>`."""
        if logs:
            for name, value in logs.items():
                self._log(f"logged_{name}" if name in _STEP_COLUMNS else name).append(value)
        self._step.append(step)
        self._loss.append(loss)
        self._lr.append(lr)
        self._grad_norm.append(grad_norm)

    def add_epoch(
        self, row: dict[str, float], throughput: Mapping[str, float] | None = None
    ) -> None:
        """Record one epoch. Rows need not all have the same keys."""
        self.rows.append(dict(row))
        self.throughput_rows.append(dict(throughput or {}))

    @property
    def step_count(self) -> int:
        """The number of updates on record."""
        return len(self._step)

    def step_columns(self, start: int = 0) -> dict[str, NDArray[Any]]:
        """Copy the updates from row `start` on, as an array for each column."""
        for name in self._logs:
            self._log(name)
        return {
            name: np.frombuffer(column[start:], column.typecode)
            for name, column in self._columns().items()
        }

    def extend_steps(self, columns: Mapping[str, ArrayLike]) -> None:
        """Append updates in the form that `step_columns` returns."""
        arrays = {
            name: np.asarray(values, np.int64 if name == "step" else np.float64)
            for name, values in columns.items()
        }
        lengths = {name: values.size for name, values in arrays.items()}
        if not lengths.keys() >= set(_STEP_COLUMNS) or len(set(lengths.values())) > 1:
            raise DataError(
                f"A history needs the columns {', '.join(_STEP_COLUMNS)}, all of one length, "
                f"but got {lengths}. Pass what `step_columns` returned."
            )
        for name in arrays:
            if name not in _STEP_COLUMNS:
                self._log(name)
        own = self._columns()
        for name, values in arrays.items():
            own[name].frombytes(values.tobytes())

    def mark_best(self, step: int) -> None:
        """Mark the epoch that ended at `step` in the `best` column of `epochs`."""
        self.best_step = step

    def truncate(self, step: int) -> None:
        """Drop everything after `step`."""
        count = bisect_right(self._step, step)
        for column in self._columns().values():
            del column[count:]
        self._logs = {name: log for name, log in self._logs.items() if not np.isnan(log).all()}
        self.rows[:] = [row for row in self.rows if row["step"] <= step]
        del self.throughput_rows[len(self.rows) :]
        if self.best_step is not None and self.best_step > step:
            self.best_step = None

    @property
    def steps(self) -> "DataFrame":
        """A row for each update: `step`, `loss`, `lr`, `grad_norm` and the task's logs."""
        import pandas as pd

        return pd.DataFrame(self.step_columns(), copy=False)

    @property
    def epochs(self) -> "DataFrame":
        """A row for each epoch: `epoch`, `step`, `lr`, losses, metrics and `seconds`."""
        import pandas as pd

        names = epoch_columns(self.rows) or list(_EMPTY_EPOCH_COLUMNS)
        frame = pd.DataFrame(self.rows, columns=names, dtype="float64")
        counts = [name for name in _COUNT_COLUMNS if name in names]
        frame[counts] = frame[counts].fillna(0).astype("int64")
        if self.best_step is not None:
            # An epoch whose updates were all skipped ends at the same step as the one before it.
            frame["best"] = (frame["step"] == self.best_step) & ~frame["step"].duplicated()
        return frame

    @property
    def throughput(self) -> "DataFrame":
        """A row for each epoch: `epoch`, `step`, the speed and, on a GPU, `peak_memory_mb`.

        The speed is `samples_per_second`, or `tokens_per_second` for a task that counts tokens.

        It covers all ranks, and times loading and updates, without validation, callbacks, compiling
        or a fit's first update. The memory is the most that any rank has allocated so far.
        """
        import pandas as pd

        pairs = zip(self.rows, self.throughput_rows, strict=False)
        rows = [{"epoch": row["epoch"], "step": row["step"], **speed} for row, speed in pairs]
        return pd.DataFrame(rows, columns=epoch_columns(rows) or ["epoch", "step"])

    def plot(self, path: str | PathLike[str] | None = None) -> "Figure":
        """Return a figure of the losses, metrics and learning rate, also saved to any `path`."""
        from treadle.plots import plot_history

        return plot_history(self.step_columns(), self.rows, self.best_step, path)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of everything on record."""
        return {
            "steps": self.step_columns(),
            "rows": [dict(row) for row in self.rows],
            "throughput": [dict(row) for row in self.throughput_rows],
            "best_step": self.best_step,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace the record with one that `state_dict` returned."""
        self.truncate(-1)
        self.extend_steps(state["steps"])
        self.rows[:] = [dict(row) for row in state["rows"]]
        self.throughput_rows[:] = map(dict, state.get("throughput") or [{}] * len(self.rows))
        self.best_step = state["best_step"]

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An estimator pickled by 0.2.0 has no throughput.
        vars(self).update({"throughput_rows": [{} for _ in state["rows"]]} | state)

    def __repr__(self) -> str:
        summary = f"History(steps={self.step_count}, rows={len(self.rows)})"
        if not self.rows:
            return summary
        return f"{summary}\n{self.epochs.to_string(index=False, max_rows=20)}"

    def _repr_html_(self) -> str:
        return self.epochs.to_html(index=False, max_rows=20, escape=True)

    def _columns(self) -> "dict[str, array[Any]]":
        built_in = (self._step, self._loss, self._lr, self._grad_norm)
        return {**dict(zip(_STEP_COLUMNS, built_in, strict=True)), **self._logs}

    def _log(self, name: str) -> "array[float]":
        """Return a log's column, with NaN for the updates that did not have it."""
        if (column := self._logs.get(name)) is None:
            column = self._logs[name] = array("d")
        if missing := len(self._step) - len(column):
            column.extend(array("d", [math.nan]) * missing)
        return column


def epoch_columns(rows: list[dict[str, float]]) -> list[str]:
    """List the keys of epoch rows in the order of their first appearance, with `seconds` last."""
    names = dict.fromkeys(name for row in rows for name in row)
    return sorted(names, key=lambda name: name == "seconds")
