"""Store and plot the statistics that `Activations` gathers. No model is needed for that."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoint.files import PathLike
from treadle.errors import SettingError

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

BINS = 40
TOP = 10.0
COLUMNS = ("step", "mean", "std", "dead", "grad_norm", "update_ratio")

Names = str | Sequence[str] | None


class ActivationRecord:
    """Statistics of each layer at each sampled step, and a histogram of its absolute outputs.

    The columns are `step`; the outputs' `mean`, `std` and `dead` (the fraction within 0.25 of
    zero); and the parameters' `grad_norm` and `update_ratio` (update norm over weight norm).

    Each plot takes `layers` (names or patterns; all by default) and a `path` to save to, and
    returns a matplotlib figure.

    >>> record = ActivationRecord()
    >>> record.add("relu", [1, 0.5, 0.25, 0.75, np.nan, np.nan], [3] + [0] * 38 + [1], keep=10)
    >>> ActivationRecord.from_state(record.state_dict()).frame
      layer  step  mean   std  dead  grad_norm  update_ratio
    0  relu     1   0.5  0.25  0.75        NaN           NaN
    """

    def __init__(self) -> None:
        self._rows: dict[str, NDArray[np.float64]] = {}  # The columns, and then the bins.

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Return the record in the `state` of an `Activations`, as a checkpoint holds it."""
        record = cls()
        record._rows = {name: np.array(rows) for name, rows in state["layers"].items()}
        return record

    def state_dict(self) -> dict[str, Any]:
        """Return everything on record."""
        return {"layers": dict(self._rows)}

    def add(self, layer: str, columns: Sequence[float], counts: Sequence[float], keep: int) -> None:
        """Add a `layer`'s `columns` and histogram `counts`. Thin its samples out to `keep`."""
        rows = self._rows.get(layer, np.zeros((0, len(COLUMNS) + BINS)))
        rows = np.vstack([rows[rows[:, 0] < columns[0]], [*columns, *counts]])
        while len(rows) > keep:
            rows = np.delete(rows, 1 + np.argmin(rows[2:, 0] - rows[:-2, 0]), axis=0)
        self._rows[layer] = rows

    @property
    def layers(self) -> list[str]:
        """The names of the layers on record, in the order in which they ran."""
        return list(self._rows)

    def columns(self, layer: str) -> dict[str, NDArray[Any]]:
        """Return one `layer`'s samples, as an array for each column."""
        columns = dict(zip(COLUMNS, self._of(layer).T.copy(), strict=False))
        return columns | {"step": columns["step"].astype(np.int64)}

    def histogram(self, layer: str) -> NDArray[np.int64]:
        """Return one `layer`'s counts, shaped (samples, 40). The last bin is 9.75 and up."""
        return self._of(layer)[:, len(COLUMNS) :].astype(np.int64)

    @property
    def frame(self) -> "DataFrame":
        """A row for each layer and sampled step: `layer` and the columns."""
        import pandas as pd

        frames = [pd.DataFrame({"layer": name} | self.columns(name)) for name in self._rows]
        if not frames:
            return pd.DataFrame(columns=["layer", *COLUMNS])
        return pd.concat(frames, ignore_index=True)

    def plot(self, path: PathLike | None = None, *, layers: Names = None) -> "Figure":
        """Draw each layer's mean and standard deviation."""
        return self._lines(("mean", "std"), path, layers)

    def plot_dead(self, path: PathLike | None = None, *, layers: Names = None) -> "Figure":
        """Draw the fraction of each layer's outputs that lie within 0.25 of zero."""
        return self._lines(("dead",), path, layers)

    def plot_gradients(self, path: PathLike | None = None, *, layers: Names = None) -> "Figure":
        """Draw each layer's gradient norm, and the size of its update beside its weights."""
        return self._lines(("grad_norm", "update_ratio"), path, layers)

    def plot_histograms(self, path: PathLike | None = None, *, layers: Names = None) -> "Figure":
        """Draw each layer's histogram over time as an image; of many layers, 12 evenly spread."""
        from treadle.diagnose.figures import plot_histograms

        names = self._named(layers)
        images = {name: (self.columns(name)["step"], self.histogram(name)) for name in names}
        return plot_histograms(images, TOP, path)

    def __repr__(self) -> str:
        samples = max(map(len, self._rows.values()), default=0)
        return f"ActivationRecord(layers={len(self._rows)}, samples={samples})"

    def _lines(self, keys: tuple[str, ...], path: PathLike | None, layers: Names) -> "Figure":
        from treadle.diagnose.figures import plot_layers

        return plot_layers({name: self.columns(name) for name in self._named(layers)}, keys, path)

    def _named(self, layers: Names) -> list[str]:
        patterns = ["*"] if layers is None else [layers] if isinstance(layers, str) else layers
        found = [n for n in self._rows if n in patterns or any(fnmatchcase(n, p) for p in patterns)]
        if not found:
            raise self._missing(layers)
        return found

    def _of(self, layer: str) -> NDArray[np.float64]:
        if layer not in self._rows:
            raise self._missing(layer)
        return self._rows[layer]

    def _missing(self, layers: Names) -> SettingError:
        if not self._rows:
            return SettingError("No activations are on record. Pass the callback to a fit first.")
        return SettingError(f"{layers!r} is not on record. Choose from {self.layers!r:.400}.")
