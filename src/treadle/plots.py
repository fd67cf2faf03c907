"""Matplotlib figures that need no display and do not touch pyplot's state.

Importing this module imports matplotlib, so import it where a plot is asked for.
"""

import io
import math
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

_MOST_POINTS = 1000
_COLORS = {"train": "C0", "valid": "C1"}


class NotebookFigure(Figure):
    """A figure that shows in a notebook although pyplot has not set up its inline backend."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def panels(count: int) -> tuple[Figure, list[Axes]]:
    """Make a figure with `count` panels, at most three to a row."""
    height = math.ceil(count / 3)
    width = math.ceil(count / height)
    figure = NotebookFigure(figsize=(4.4 * width, 3.2 * height), layout="constrained")
    axes = [figure.add_subplot(height, width, index + 1) for index in range(count)]
    for panel in axes:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save(figure: Figure, path: str | PathLike[str] | None) -> Figure:
    """Write `figure` to `path` if there is one, making its folder, and return the figure."""
    if path is not None:
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file, dpi=120)
    return figure


def plot_history(
    steps: Mapping[str, NDArray[Any]],
    rows: Sequence[Mapping[str, float]],
    best_step: int | None,
    path: str | PathLike[str] | None,
) -> Figure:
    """Draw the loss, each metric and the learning rate against the step, in a panel each."""
    keys = (key.partition("_") for row in rows for key in row)
    names = list(dict.fromkeys(["loss", *(name for stage, _, name in keys if stage in _COLORS)]))
    figure, axes = panels(len(names) + 1)

    step, loss = _downsample(steps["step"]), _downsample(steps["loss"])
    axes[0].plot(step, loss, color=_COLORS["train"], alpha=0.3, linewidth=1, label="updates")
    for panel, name in zip(axes, names, strict=False):
        for stage, color in _COLORS.items():
            key = f"{stage}_{name}"
            if points := [(row["step"], row[key]) for row in rows if key in row]:
                marker = "." if len(points) <= 50 else ""
                panel.plot(*zip(*points, strict=True), color=color, marker=marker, label=stage)
        if best_step is not None:
            panel.axvline(best_step, color="0.4", linestyle=":", label="best")
        panel.set_ylabel(name, parse_math=False)
        panel.legend(frameon=False)
    if spans_decades(axes[0]):
        axes[0].set_yscale("log")

    axes[-1].plot(step, _downsample(steps["lr"]), color="C2")
    axes[-1].set_ylabel("learning rate")
    for panel in axes:
        panel.set_xlabel("step")
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if panel is not axes[0]:
            panel.sharex(axes[0])
    return save(figure, path)


def _downsample(values: NDArray[Any]) -> NDArray[Any]:
    """Average neighbouring values until they are few enough to draw quickly."""
    window = max(math.ceil(len(values) / _MOST_POINTS), 1)
    finite = pd.Series(values).where(np.isfinite(values))  # A window with none is a gap.
    return np.asarray(finite.groupby(np.arange(len(values)) // window).mean())


def spans_decades(panel: Axes) -> bool:
    """Return whether a linear axis would flatten the end of the curves."""
    low, high = panel.dataLim.intervaly
    return bool(0 < 30 * low < high)
