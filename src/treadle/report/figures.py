"""The report's plots, as data URLs.

Importing this module imports matplotlib.
"""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

from treadle.plots import MOST_LABELS, curves_by_panel, spans_decades
from treadle.report.record import RunRecord
from treadle.report.text import printable

# Paul Tol's palettes, which colour-blind readers can tell apart.
COLORS = (
    "#0077bb", "#ee7733", "#009988", "#cc3311", "#aa4499",
    "#33bbee", "#999933", "#ee3377", "#332288", "#777777",
)  # fmt: skip
MOST_PANELS = 18
MOST_POINTS = 300
MOST_CELLS = 12  # A matrix of more rows or columns shows no numbers.
LARGEST = 1e100  # The ticks of an axis overflow long before its values do.
_TITLES = {"loss": "loss of each update", "lr": "learning rate", "grad_norm": "gradient norm"}
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",  # The browser has the fonts for every script.
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.edgecolor": "#c5cad3",
    "axes.labelcolor": "#4b5563",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceef2",
    "xtick.color": "#6b7280",
    "ytick.color": "#6b7280",
}


@dataclass(frozen=True)
class Picture:
    """An image, as a data URL, with its title."""

    title: str
    source: str


def color(index: int) -> str:
    """Return the colour of the run at this place in the report."""
    return COLORS[index % len(COLORS)]


def curves(runs: Sequence[RunRecord]) -> tuple[list[Picture], list[str]]:
    """Return a plot of each loss, metric and log, and the names for which there is no room."""
    updates = [run.history.step_columns() for run in runs]
    lines = curves_by_panel([row for run in runs for row in run.history.rows])
    columns = dict.fromkeys(
        name for table in updates for name in table if name != "step" and len(table[name])
    )
    # A log that is never validated has a finer curve among the columns.
    scores = [
        n for n in lines if n == "loss" or [*lines[n].values()] != ["train"] or n not in columns
    ]
    room = MOST_PANELS - min(len(columns), MOST_PANELS // 2)
    logs = list(columns)[: MOST_PANELS - len(scores[:room])]
    with _styled({"text.parse_math": False}):  # A user's "$" is a dollar sign.
        pictures = [_score_panel(runs, name, lines[name]) for name in scores[:room]]
        pictures += [_update_panel(updates, name) for name in logs]
    return pictures, scores[room:] + list(columns)[len(logs) :]


def matrix_pictures(run: RunRecord) -> list[Picture]:
    """Draw each matrix that a metric gave, such as a confusion matrix."""
    pictures = []
    with _styled({"text.parse_math": False, "axes.grid": False}):
        for title, matrix in run.matrices.items():
            figure = Figure(figsize=(4.4, 3.8), layout="constrained")
            panel = figure.add_subplot()
            image = panel.imshow(matrix, cmap="Blues", aspect="auto")
            figure.colorbar(image)
            if "confusion" in title:
                panel.set(xlabel="predicted class", ylabel="true class")
            for axis in (panel.xaxis, panel.yaxis):
                axis.set_major_locator(MaxNLocator(MOST_CELLS, integer=True))
            for at, value in np.ndenumerate(matrix) if max(matrix.shape) <= MOST_CELLS else ():
                shade = "white" if value > 0.6 * matrix.max() + 0.4 * matrix.min() else "black"
                text = f"{value:.0f}" if float(value).is_integer() else f"{value:.2g}"
                panel.text(at[1], at[0], text, color=shade, ha="center", va="center", size=7)
            pictures.append(Picture(title, _embed(figure, "svg", "image/svg+xml")))
    return pictures


def activation_pictures(run: RunRecord) -> list[Picture]:
    """Draw what each `td.Activations` of the run recorded."""
    pictures = []
    with _styled({"text.parse_math": True}):  # These plots escape names themselves.
        for record in run.measurements.activations:
            plots = {
                "mean and standard deviation of each layer's outputs": record.plot,
                "outputs near zero": record.plot_dead,
                "gradients and updates": record.plot_gradients,
                "distribution of the outputs over time": record.plot_histograms,
            }
            pictures += [
                Picture(title, _embed(plot(), "png", "image/png"))
                for title, plot in plots.items()
                if record.layers
            ]
    return pictures


@contextmanager
def _styled(style: dict[str, Any]) -> Iterator[None]:
    """Use the report's style, whatever the user's own matplotlib settings are."""
    with matplotlib.style.context(["default", _STYLE | style]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _score_panel(runs: Sequence[RunRecord], name: str, lines: dict[str, str]) -> Picture:
    figure, panel = _panel(name)
    alone = len(runs) == 1
    others = [label for label in lines.values() if label != "train"]
    for index, run in enumerate(runs):
        for key, label in lines.items():
            place = 0 if label == "train" else 1 + others.index(label)
            shade = color(place if alone else index)
            rows = [row for row in run.history.rows if key in row]
            steps, values = (np.array([row[k] for row in rows], float) for k in ("step", key))
            _draw(panel, steps, values, shade, "-" if alone else ("--", "-", ":", "-.")[place % 4])
            panel.lines[-1].set_label(f" {printable(label)}" if index == 0 else "")
            if place and run.best and abs(run.best.get(key, np.nan)) < LARGEST:
                panel.plot(run.best["step"], run.best[key], "o", ms=7, mfc="white", c=shade, mew=2)
    if set(others) - {"valid"} and len(lines) <= MOST_LABELS:
        panel.legend(frameon=False)
    return _finish(figure, panel, name, name == "loss")


def _update_panel(updates: Sequence[dict[str, NDArray[Any]]], name: str) -> Picture:
    title = _TITLES.get(name, name)
    figure, panel = _panel(title)
    for index, table in enumerate(updates):
        if name in table:
            _draw(panel, table["step"], table[name], color(index), "-", width=1.1)
    return _finish(figure, panel, title, name != "lr")


def _panel(label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.4, 2.9))
    panel = figure.add_axes((0.17, 0.16, 0.8, 0.78))  # A layout engine would double the time.
    panel.set(xlabel="step", ylabel=printable(label))
    panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure, panel


def _draw(
    panel: Axes,
    steps: NDArray[Any],
    values: NDArray[Any],
    shade: str,
    style: str,
    width: float = 1.6,
) -> None:
    """Draw a line. A long one is the median of each window, in a band that keeps every spike."""
    drawable = np.abs(values) < LARGEST  # NaN is not.
    steps, values = steps[drawable], values[drawable]
    if len(values) > MOST_POINTS:
        windows = np.array_split(values, min(MOST_POINTS, len(values) // 2))
        steps = steps[np.cumsum([len(window) for window in windows]) - 1]
        low, values, high = (np.array([*map(f, windows)]) for f in (np.min, np.median, np.max))
        panel.fill_between(steps, low, high, color=shade, alpha=0.18, linewidth=0)
    marker = "." if len(values) <= 30 else ""
    panel.plot(steps, values, style, color=shade, linewidth=width, marker=marker, markersize=5)


def _finish(figure: Figure, panel: Axes, title: str, may_be_logarithmic: bool) -> Picture:
    low, high = panel.dataLim.intervaly
    if may_be_logarithmic and spans_decades(panel):
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:g}")  # The usual labels are mathematical text.
        panel.minorticks_off()
    elif may_be_logarithmic and high > 1e4 * max(abs(low), 1):
        panel.set_yscale("symlog")
        panel.yaxis.set_major_formatter("{x:g}")
    return Picture(title, _embed(figure, "svg", "image/svg+xml"))


def _embed(figure: Figure, kind: str, media_type: str) -> str:
    image = io.BytesIO()
    figure.savefig(image, format=kind)
    return f"data:{media_type};base64,{base64.b64encode(image.getvalue()).decode()}"
